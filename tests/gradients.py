"""One rollout, and what any trainer makes of it."""

import asyncio
import json
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from runs import episode_of, segment_of
from safetensors.torch import load_file
from tiny_models import make_uneven_model

from miles_core import Group
from miles_core.driver.assembly import Assembly
from miles_core.testing import ScriptedEngine
from miles_core.testing.bench import Bench, stand_ins
from miles_core.testing.tiny import load_plain

TEMPERATURE = 0.8
# One unclipped SGD step of rate 1 subtracts the gradient itself. Adam would hide an error of scale.
BARE_GRADIENT = {"optim.optimizer": "sgd", "optim.lr": 1.0, "optim.clip_grad": 0}
ALL_TERMS = {
    "policy_loss.entropy_coef": 0.05,
    "kl.use_loss": True,
    "kl.loss_coef": 0.1,
    "kl.estimator": "k2",
}


def make_adapter(model, folder, **changes):
    """Returns peft's own model with it. Unlike a new one, it changes the model."""
    import peft

    fields = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "lora_dropout": 0.3} | changes
    torch.manual_seed(0)
    adapted = peft.get_peft_model(load_plain(model), peft.LoraConfig(**fields)).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    adapted.save_pretrained(folder)
    return adapted


def _frozen_roles(folder):
    reference, teacher = (make_uneven_model(folder / f"role-{seed}", "qwen3", seed=seed) for seed in (1, 2))
    roles = {"ref.load": reference, "teacher.load": teacher, "teacher.cpu_offload": True, "opd.enabled": True}
    return roles | {"loss.advantage": "reinforce_plus_plus", "kl.coef": 0.1}


_AVERAGE = {"ema.enabled": True, "ema.decay_ramp": 0.3}
_PUBLISHED = _AVERAGE | {"ema.rollout_weights": "ema"}
_PPO = {"loss.advantage": "ppo", "discount.lambd": 0.9, "critic.lr": 3e-3}
# Settings that together use every role, given a folder for their models.
ROLES = {
    "frozen and average": lambda folder: _frozen_roles(folder) | _PUBLISHED,
    "critic and average reference": lambda folder: _PPO | _AVERAGE | ALL_TERMS | {"ref.mode": "ema"},
    "adapters": lambda folder: _PPO | _PUBLISHED | ALL_TERMS | {"lora.rank": 3},
}


def awkward_groups():
    """Shared and equal responses, one that is a prefix of another, observations, segments, and pad and EOS inside."""
    short, long = [1, 4, 2, 5], [1, 4, 2, 5, 0, 30, 31, 32, 33]
    layout = {
        0: [
            (0.9, [segment_of(short, [7, 2])]),
            (0.1, [segment_of(short, [7, 8, 9, 10, 11, 12, 13, 14, 2])]),
            (-0.4, [segment_of(short, [7, 8, 9])]),
            (0.3, [segment_of(short, [7, 8, 9])]),
        ],
        1: [
            (2.0, [segment_of(long, [40, 41, 42, 43, 44, 45, 46], [1, 1, 0, 0, 1, 1, 0])]),
            (0.5, [segment_of(long, [50]), segment_of([1, 60], [61, 62, 63])]),
            (1.0, [segment_of([9], [0])]),
            (0.0, [segment_of(long, [70, 71], [0, 0])]),
        ],
    }
    groups = []
    for id, members in layout.items():
        episodes = [episode_of(reward=r, group=id, index=i, segments=s) for i, (r, s) in enumerate(members)]
        groups.append(Group(id, episodes[0].prompt, episodes))
    return groups


def weights_in(folder):
    return {name: weight.clone() for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}


@asynccontextmanager
async def started(plugins, settings):
    """A run's trainer, with an engine that keeps what it is sent."""
    plugin, choices = stand_ins(engine=(engine := ScriptedEngine()))
    async with Assembly.built(Bench([*plugins, plugin], choices, settings).plan) as run:
        await run.start()
        yield run, engine


@dataclass
class Trained:
    metrics: list
    published: dict
    exported: dict
    average: dict
    publishes_average: bool


def trained(plugins, settings, steps, load=None, save=None):
    """`steps` holds the groups of each, or what makes them from the run's context."""

    async def main():
        async with started(plugins, settings) as (run, engine):
            if load is not None:
                await run.controller.load(load, version=1)
            metrics = []
            for groups in steps:
                await run.offloader.make_room_for_trainer()
                logged = await run.controller.train(groups(run.context) if callable(groups) else groups, total_steps=9)
                metrics.append({name: value for name, value in logged.items() if not name.startswith("perf/")})
                await run.publisher.publish()
            await run.publisher.publish()
            if save is not None:
                save.mkdir()
                await run.controller.save(save)
            with tempfile.TemporaryDirectory() as folder:
                await run.exporter.export_all(Path(folder))
                assert json.loads(Path(folder, "config.json").read_text())["dtype"] == "float32"
                exported, average = weights_in(Path(folder)), weights_in(Path(folder, "ema"))
                return Trained(metrics, engine.weights, exported, average, run.config.ema.is_published)

    return asyncio.run(main())


def assert_same_steps(found, expected, model, tolerance=1e-4):
    """Each tensor's change, relative to its largest, and every metric."""
    start = weights_in(Path(model))
    assert found.exported.keys() == found.published.keys() == start.keys()
    for own, other in ((found.exported, expected.exported), (found.average, expected.average)):
        for name, weight in other.items():
            # A float32 weight cannot show a change below its own resolution.
            allowed = tolerance * (weight - start[name]).abs().max() + 2**-22 * weight.abs().max()
            assert (own[name] - weight).abs().max() <= allowed, name
    for name, weight in (found.average if found.publishes_average else found.exported).items():
        assert torch.equal(found.published[name], weight.to(found.published[name].dtype)), name
    for own, other in zip(found.metrics, expected.metrics, strict=True):
        assert other["train/grad_norm"] > 0.01
        assert {name: own[name] for name in other} == pytest.approx(other, rel=tolerance, abs=tolerance / 10)


def one_short_group():
    """Too little for every rank to have some."""
    group = awkward_groups()[1]
    return [Group(group.id, group.prompt, [group.episodes[0], group.episodes[3]])]


def nothing_to_train():
    group = awkward_groups()[1]
    return [Group(group.id, group.prompt, group.episodes[3:])]
