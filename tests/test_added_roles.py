"""A plugin declares a loss input or a model of its own."""

import re
from dataclasses import dataclass

import pytest
import torch
from gradients import TEMPERATURE
from runs import plugin, plugin_with
from safetensors.torch import load_file, save_file
from tiny_models import make_model

from miles_core import InputError, ModelSource, PluginError, Provider, Role, RolePlan, TokenLoss, setting
from miles_core.testing import RoleContract
from miles_core.testing.tiny import load_plain, plain_logprobs


@dataclass(frozen=True)
class AmateurSettings:
    load: str = setting("", "A weak model.", kind="input_path")


class Amateur(Role):
    provides = ("amateur_logprobs",)

    def __init__(self, settings, context):
        self._path = settings.load

    def plan(self, inputs):
        return RolePlan(features={"frozen_models": "--amateur-load"}, model=ModelSource(self._path, "--amateur-load"))

    def start(self, trainer):
        trainer.add_frozen("amateur_logprobs", self._path)


AMATEUR = plugin_with(
    miles_model=lambda: Provider("amateur", Amateur, slot="role", settings=AmateurSettings, default=True)
)


class Places(Role):
    """Each position gets a row of two numbers, with NaN where it is masked."""

    provides = "places"

    def score(self, trainer, sequences, name):
        places = [torch.arange(len(own.mask)).float().where(own.mask, torch.nan) for own in sequences]
        return [torch.stack([own, -own], 1) for own in places]


def reading(name, seen):
    def loss(sequence):
        seen.append((sequence, getattr(sequence, name)))
        return TokenLoss(-sequence.advantages * sequence.logprobs)

    loss.inputs = (name,)
    return plugin("objective", loss, name="reader")


def test_a_role_adds_a_frozen_model_that_is_checked_like_the_bundled_ones(train, tmp_path):
    folder, seen = make_model(tmp_path / "amateur", "qwen3", seed=3, max_position_embeddings=20), []
    plugins, given = (AMATEUR, reading("amateur_logprobs", seen)), {"amateur.load": folder, "train.steps": 1}
    run = train(given, *plugins)
    assert max(sequence.length for sequence, _ in seen) == 20
    for sequence, logprobs in seen:
        expected = plain_logprobs(load_plain(folder), sequence.prompt_ids, sequence.response_ids, TEMPERATURE)
        torch.testing.assert_close(logprobs, expected.detach(), atol=1e-4, rtol=0)
    make_model(folder, "qwen3", seed=4, max_position_embeddings=20)
    with pytest.raises(InputError, match=r"had another amateur: .*\(--amateur-load\)"):
        train(given | {"run.load": run.folder, "train.steps": 2}, *plugins)


def test_a_trainer_that_cannot_hold_it_is_refused(train, model):
    with pytest.raises(InputError, match=r"'megatron'.* cannot serve --amateur-load. The trainers torch and fsdp can"):
        train({"amateur.load": model}, "megatron", AMATEUR)


def test_an_input_may_have_rows_and_is_zero_where_masked(train):
    async def observing(episode, policy):
        await policy.generate(episode, max_tokens=1)
        policy.observe(episode, [70])
        await policy.generate(episode, max_tokens=1)

    seen = []
    train(None, plugin("role", Places()), plugin("episode", observing), reading("places", seen))
    assert {str(places.tolist()) for _, places in seen} == {str([[0.0, -0.0], [0.0, 0.0], [2.0, -2.0]])}


def test_a_role_that_learns_does_so_once_a_step_and_keeps_its_state(train):
    class Counting(Role):
        updates = 0

        def plan(self, inputs):
            return RolePlan()

        def learn(self, trainer, step):
            self.updates += len(step.batches)
            return {"counting/updates": self.updates, "counting/step": step.step}

        def state_dict(self):
            return self.updates

        def load_state_dict(self, state):
            self.updates = state

    counting = plugin_with(miles_model=lambda: Provider("counting", lambda *_: Counting(), slot="role", default=True))
    first = train({"train.updates_per_step": 2}, counting)
    run = train({"train.updates_per_step": 2, "train.steps": 3, "run.load": first.folder}, counting)
    assert (run.column("counting/updates"), run.column("counting/step")) == ([2, 4, 6], [1, 2, 3])


@pytest.mark.parametrize(
    ("members", "name", "error", "problem"),
    [
        ({"provides": ("reward",)}, "entropy", InputError, "input 'reward', which every sequence has"),
        (
            {"score": lambda _, __, all, ___: [own.mask / 0 for own in all]},
            "places",
            PluginError,
            "places are not finite",
        ),
        ({}, "place", InputError, "unknown input 'place'. Did you mean places?"),
        ({"plan": lambda *_: None}, "places", InputError, "is idle in this run"),
        ({"score": lambda _, __, all, ___: [torch.zeros(99)] * len(all)}, "places", PluginError, "a row for each"),
        ({"score": lambda *_: 1 / 0}, "places", PluginError, "role 'mine' of plugin mine_role_plugin, failed: Zero"),
    ],
)
def test_a_faulty_role_is_named(train, members, name, error, problem):
    with pytest.raises(error, match=re.escape(problem)):
        train(None, plugin("role", type("Faulty", (Places,), members)()), reading(name, []))


def test_a_role_takes_an_input_over_from_a_bundled_one_but_not_from_another_plugin(train):
    class Remote(Role):
        provides = ("teacher_logprobs",)

        def score(self, trainer, sequences, name):
            return [sequence.rollout_logprobs - 0.25 for sequence in sequences]

    remote = plugin_with(miles_model=lambda: Provider("remote", Remote, slot="role", default=True))
    assert train({"opd.enabled": True}, remote).column("train/opd_reverse_kl") == pytest.approx([0.25] * 2, abs=1e-4)
    with pytest.raises(InputError, match="input 'teacher_logprobs', as does the role 'remote'"):
        train({"opd.enabled": True}, remote, plugin("role", Remote()))


def test_a_role_keeps_tensors_of_its_own_in_checkpoints(train):
    class Summing(Role):
        def plan(self, inputs):
            return RolePlan()

        def start(self, trainer):
            self.total = torch.zeros(())

        def learn(self, trainer, step):
            self.total += step.step
            return {"summing/total": self.total}

        def state_dict(self):
            return {"is_started": self.total is not None}

        def load_state_dict(self, state): ...

        def save(self, folder):
            save_file({"total": self.total}, folder / "own.safetensors")

        def load(self, folder):
            self.total = load_file(folder / "own.safetensors")["total"].clone()

    summing = plugin_with(miles_model=lambda: Provider("summing", Summing, slot="role", default=True))
    run = train({"train.steps": 3, "run.load": train(None, summing).folder}, summing)
    assert run.column("summing/total") == [1, 3, 6]


class TestAnInputThatNeedsNoModel(RoleContract):
    plugins = (plugin("role", Places()),)
