"""The contract of the source, episode, engine and trainer that come with another kind of model."""

from __future__ import annotations

import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miles_core.config.request import Given, Request
from miles_core.driver.assembly import Assembly
from miles_core.plugins.discovery import PluginSet
from miles_core.plugins.parts import Part
from miles_core.plugins.plan import Plan
from miles_core.specs.providers import SLOTS
from miles_core.specs.weights import Weights
from miles_core.testing.contracts.base import Contract, check
from miles_core.types.episodes import Group

if TYPE_CHECKING:
    from torch import Tensor

_STEPS = 3


def _copied(tensors: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors}


async def _weights_of(run: Assembly) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    async def transport(weights: Weights, engine: object) -> list[str]:
        found.update(await weights.send(_copied))
        return weights.names

    await run.controller.update_weights(Part(transport, "copy", "The suite"), run.parts.one("engine"))
    return found


async def _collect(run: Assembly) -> list[Group]:
    run.rollouts.version = run.controller.version
    groups = list(await run.schedules[0].value.collect(run.rollouts, run.controller.version + 1))
    run.rollouts.hand_over(groups)
    return groups


async def _train(run: Assembly, groups: list[Group]) -> dict[str, float]:
    metrics = await run.controller.train(groups, _STEPS)
    await run.publisher.publish()
    return metrics


def _largest_gap(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    return max(float((weight - second[name]).abs().max()) for name, weight in first.items())


class OtherModelContract(Contract):
    """With no transformers model to compare with, the engine and the trainer are held to each other.

    `settings` are all those of a small on-policy run whose rewards differ. The suite adds no model and no prompts.
    """

    tolerance: float = 1e-5
    """This is the largest gap allowed in a log-prob, and a hundredth of that allowed in an update, by its size."""

    @asynccontextmanager
    async def _started(self, changes: Mapping[str, Any] | None = None) -> AsyncIterator[Assembly]:
        request = Request()
        for settings in (self.settings, {"train.steps": _STEPS}, changes or {}):
            request.add(settings)
        request.plugins += map(Given, [self.plugins] if isinstance(self.plugins, str) else self.plugins)
        async with Assembly.built(Plan.make(request, PluginSet(request.plugins), tuple(SLOTS))) as run:
            await run.start()
            await run.publish_first()
            yield run

    @check
    async def test_the_engine_samples_from_the_trainers_weights(self) -> None:
        """Their log-probs agree at the start, and after each update."""
        async with self._started() as run:
            start = await _weights_of(run)
            for version in range(_STEPS):
                gap = (await _train(run, await _collect(run))).get("train/train_rollout_logprob_max_diff")
                assert gap is not None, f"No position has the version {version}, which the engine holds."
                assert gap <= self.tolerance, f"At version {version}, engine and trainer are {gap:.2g} apart."
            assert _largest_gap(start, await _weights_of(run)), "No weight changed. Do the rewards differ?"

    @check
    async def test_seeds_tell_siblings_apart(self) -> None:
        """A group's episodes differ, and if it is `repeatable` another run gives the same ones."""
        found = []
        for _ in range(2):
            async with self._started() as run:
                episodes = (await _collect(run))[0].episodes
            found.append([tuple(p for segment in own.segments for p in segment.logprobs) for own in episodes])
        assert len(set(found[0])) == len(found[0]), "Episodes with different seeds are the same."
        assert found[0] == found[1] or not self.repeatable, "The same seeds gave other episodes."

    @check
    async def test_the_gradient_does_not_depend_on_the_batching(self) -> None:
        """One unclipped SGD step shows the gradient, whose scale Adam would hide."""
        ends, groups = [], None
        for size in (1, 3):
            settings = {"optim.optimizer": "sgd", "optim.lr": 1, "optim.clip_grad": 0, "train.micro_batch_size": size}
            async with self._started(settings | {"train.updates_per_step": 1}) as run:
                start, groups = await _weights_of(run), groups or await _collect(run)
                await _train(run, groups)
                ends.append(await _weights_of(run))
        gap, update = _largest_gap(*ends), _largest_gap(start, ends[0])
        assert gap < 100 * self.tolerance * update, f"Micro-batches change an update of {update:.2g} by {gap:.2g}."

    @check
    async def test_goes_on_from_its_checkpoint(self) -> None:
        """The trainer restores its optimizer's state, and reaches the same weights."""
        with tempfile.TemporaryDirectory() as folder:
            async with self._started() as run:
                await _train(run, await _collect(run))
                await run.controller.save(Path(folder))
                await _train(run, groups := await _collect(run))
                unbroken = await _weights_of(run)
            async with self._started() as run:
                await run.controller.load(Path(folder), version=1)
                await _train(run, groups)
                gap = _largest_gap(unbroken, await _weights_of(run))
        assert gap <= (0 if self.repeatable else self.tolerance), f"After a resume, a weight is off by {gap:.2g}."
