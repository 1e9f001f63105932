"""The metrics and the state of providers, wherever and whenever they are built."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
from miles_bundled_torch.trainer import TorchTrainer
from runs import plugin_with

from miles_core import Provider, Slot, TokenLoss, setting

MEASURED_LOSS = """
from miles_core import Provider, TokenLoss, hookimpl

class Measured:
    def __init__(self, settings, context):
        self.calls = 0

    def __call__(self, sequence):
        self.calls += 1
        return TokenLoss(-sequence.advantages * sequence.logprobs)

    def step_metrics(self):
        calls, self.calls = self.calls, 0
        return {"mine/calls": calls, "mine/share": 1 / calls}

@hookimpl
def miles_loss():
    return Provider("measured", Measured, slot="objective", default=True)
"""


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.integration)])
def test_the_metrics_of_an_objective_arrive_as_a_mean_over_the_ranks(train, tmp_path, ranks):
    (tmp_path / "measured.py").write_text(MEASURED_LOSS)
    apart = {"train.backend": "fsdp", "train.ranks_per_node": 2} if ranks > 1 else {}
    run = train(apart, "measured.py", *(["warm_ranks"] if apart else []))
    assert run.column("mine/calls") == [8 / ranks] * 2


def test_so_do_those_of_a_trainer(train, monkeypatch):
    monkeypatch.setattr(TorchTrainer, "step_metrics", lambda self: {"mine/tokens": self._actor.work.tokens}, False)
    run = train({"run.save_interval": 99, "train.steps": 3})
    assert run.column("mine/tokens") == run.column("perf/train_computed_tokens")


@dataclass(frozen=True)
class Choice:
    section: ClassVar[str] = "choice"
    counter: str | None = setting(None, "The provider of the counter.")


class Counter:
    def __init__(self, settings, context):
        self.count = 0

    def __call__(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def counting_in(slot, seen):
    """A provider that first asks for a counter when it is called, and only for groups of steps 1 and 3."""

    def build(settings, context):
        def count(group):
            if group in (0, 4):
                seen.append(context.built("counter")[0]())

        def objective(sequence):
            count(sequence.group)
            return TokenLoss(-sequence.advantages * sequence.logprobs)

        return objective if slot == "objective" else lambda episode: count(episode.group) or episode.index

    hook = "miles_loss" if slot == "objective" else "miles_reward"
    owner = plugin_with(
        miles_counter=lambda: Provider("counter", Counter, default=True),
        **{hook: lambda: Provider("mine", build, slot=slot, settings=Choice, default=True)},
    )
    owner.MILES_SLOTS = {"counter": Slot("miles_counter", "choice.counter", ("__call__",))}
    return owner


@pytest.mark.parametrize("slot", ["reward", "objective"])
def test_the_state_of_a_provider_that_is_built_late_outlasts_a_checkpoint_without_it(train, tmp_path, slot):
    seen = []
    for steps in (1, 2, 3):
        train(
            {"run.save": tmp_path / "run", "run.load": tmp_path / "run", "train.steps": steps}, counting_in(slot, seen)
        )
    assert seen == list(range(1, 9))
