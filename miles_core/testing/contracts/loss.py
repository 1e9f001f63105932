"""The contracts of advantages, corrections, objectives and loss terms."""

from __future__ import annotations

import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from miles_core.driver.context import Context
from miles_core.plugins.parts import Part
from miles_core.specs.loss import TokenLoss
from miles_core.testing.builders import make_sequence
from miles_core.testing.contracts.base import CalledContract, check
from miles_core.training.loss import (
    ReducedObjective,
    check_inputs,
    inputs_of,
    per_token,
    with_shaped_advantages,
    with_shaped_rewards,
)
from miles_core.training.roles import CORE_INPUTS
from miles_core.types.sequences import TrainingSequence

if TYPE_CHECKING:
    from torch import Tensor

_OTHER_LOGPROBS = ("rollout_logprobs", "old_logprobs", "ref_logprobs", "teacher_logprobs")


def _sequence(seed: int, masked: int = 0, drift: float = 0.3, **fields: Any) -> TrainingSequence:
    """Its trained tokens depend on the seed alone. `masked` observations follow the first and the last of them."""
    chance = random.Random(seed)
    logprobs = [chance.uniform(-4, -0.4) for _ in range(2 + seed % 5)]
    values = {name: [min(0, p + chance.uniform(-drift, drift)) for p in logprobs] for name in _OTHER_LOGPROBS}
    values |= {name: [chance.uniform(0.5, 1.5) for _ in logprobs] for name in ("entropy", "values", "importance")}
    values["advantages"] = [(-1.3, 0.7)[seed % 2]] * len(logprobs)

    def spread(trained: list[Any]) -> list[Any]:
        return [trained[0], *[0] * masked, *trained[1:], *[0] * masked]

    tensors: dict[str, Any] = {name: spread(trained) for name, trained in values.items()}
    return make_sequence(spread(logprobs), mask=spread([1] * len(logprobs)), **(tensors | fields))


def _copied(sequence: TrainingSequence) -> dict[str, Any]:
    return {name: tensor.tolist() for name, tensor in sequence.tensors.items()}


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.allclose(second, rtol=1e-4, atol=1e-6)


class _LossContract(CalledContract):
    def completed(self, sequence: TrainingSequence) -> TrainingSequence:
        """Override it to add what another kind of model gives a loss. Gradients must reach `logprobs`."""
        return sequence

    def _as_in_a_run(self, part: Any, sequence: TrainingSequence) -> TrainingSequence:
        """Take away the tensors that it would not be given. Other roles' inputs look like log-probs."""
        inputs = inputs_of(self._labelled(part))
        vars(sequence).update(dict.fromkeys(inputs - vars(sequence).keys(), sequence.rollout_logprobs * 1.5))
        absent = CORE_INPUTS.union(["ref_logprobs", "teacher_logprobs", "values"]) - inputs
        absent |= set() if isinstance(self, _SummandContract) else {"logprobs", "importance"}
        absent |= set() if isinstance(self, _SummandContract | ShapingContract) else {"advantages"}
        for name in absent:
            delattr(sequence, name)
        return self.completed(sequence)

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[tuple[Any, Context]]:
        async with super()._opened() as (part, context):
            check_inputs([self._labelled(part)], context.parts)
            yield part, context

    def _labelled(self, part: Any) -> Part[Any]:
        return Part(part, self.slot, f"The {self.slot}")


class _WholeStepContract(_LossContract):
    def _step(self, part: Any, turn: int = 0, masked: int = 0) -> list[TrainingSequence]:
        rewards: list[list[float]] = [[1, 0, 0, 0.25 * turn], [0.9] * 7, [2], [-3, 5.5, 1e4]]
        members = [(group, index, reward) for group, each in enumerate(rewards) for index, reward in enumerate(each)]
        return [
            self._as_in_a_run(
                part, _sequence(turn + seed, masked * (seed % 2), group=group, index=index, reward=reward)
            )
            for seed, (group, index, reward) in enumerate(members)
        ]

    def _results_of(self, part: Any, step: list[TrainingSequence]) -> list[Tensor]:
        return per_token(self._labelled(part), step)

    async def _trained(self, masked: int = 0, order: list[int] | None = None) -> list[Tensor]:
        """Return a new part's results at the trained tokens."""
        async with self._opened() as (part, _):
            step = self._step(part, masked=masked)
            step = [step[place] for place in order] if order else step
            return [r[s.mask] for s, r in zip(step, self._results_of(part, step), strict=True)]

    async def _call(self, part: Any, context: Context, turn: int) -> Any:
        return [result.tolist() for result in self._results_of(part, self._step(part, turn))]

    @check
    async def test_is_finite_and_changes_no_sequence(self) -> None:
        """That holds for equal rewards, a group of one and a huge reward too.

        It reads only the inputs that it declares.
        """
        async with self._opened() as (part, _):
            step = self._step(part)
            before = list(map(_copied, step))
            self._results_of(part, step)
        assert list(map(_copied, step)) == before, "It changed a sequence's tensors in place."

    @check
    async def test_does_not_depend_on_the_order(self) -> None:
        """Groups are known by their ids, not by their places."""
        in_order = await self._trained()
        order = random.Random(0).sample(range(len(in_order)), len(in_order))
        for place, result in zip(order, await self._trained(order=order), strict=True):
            assert _alike(result, in_order[place]), "Shuffling the step changed a result. Go by sequence.group."

    @check
    async def test_ignores_masked_tokens(self) -> None:
        """Observations in a sequence change nothing for its trained tokens."""
        for plain, observed in zip(await self._trained(), await self._trained(masked=3), strict=True):
            assert _alike(plain, observed), "Adding masked tokens changed a result. Count only sequence.mask."


class AdvantageContract(_WholeStepContract):
    slot = "advantage"

    async def _means(self, members: Sequence[tuple[int, int, float, int]]) -> list[float]:
        """Return the mean advantage of each sequence, given as group, index, reward and length."""
        async with self._opened() as (part, _):
            step = [make_sequence([-1.0] * n, group=group, index=i, reward=reward) for group, i, reward, n in members]
            results = per_token(self._labelled(part), [self._as_in_a_run(part, sequence) for sequence in step])
        return [float(result.mean()) for result in results]

    @check
    async def test_favours_the_better_episode(self) -> None:
        """The two differ only in their rewards."""
        better, worse = await self._means([(0, 0, 0.8, 4), (0, 1, 0.1, 4)])
        assert better > worse, f"It gave {better:.3g} to the better episode and {worse:.3g} to the worse."

    @check
    async def test_makes_no_signal_of_rounding(self) -> None:
        """Seven rewards of 0.9, whose float32 mean is inexact, fare like seven of 0.90625, whose mean is exact."""
        inexact, exact = [
            (await self._means([*((0, i, reward, 3) for i in range(7)), (1, 0, 0, 3), (1, 1, 1, 3)]))[0]
            for reward in (0.9, 0.90625)
        ]
        assert abs(inexact - exact) < 0.02, f"Equal rewards gave {inexact:.3g}, from rounding. Compute in float64."

    @check
    async def test_counts_an_episode_once(self) -> None:
        """Cutting one into two segments changes nothing for the others."""
        others = [(0, 1, 0.0, 3), (0, 2, 0.25, 3)]
        whole, cut = await self._means([*others, (0, 0, 1, 4)]), await self._means([*others, *[(0, 0, 1, 2)] * 2])
        assert abs(whole[0] - cut[0]) < 1e-4, "An episode in two segments counted twice. Go by sequence.episode."


class ShapingContract(_WholeStepContract):
    slot = "shaping"

    def _results_of(self, part: Any, step: list[TrainingSequence]) -> list[Tensor]:
        """Return its rewards and its advantages, summed."""
        step = with_shaped_advantages(self._labelled(part), with_shaped_rewards(self._labelled(part), step))
        return [sequence.advantages + sequence.reward for sequence in step]


class CorrectionContract(_WholeStepContract):
    slot = "correction"

    @check
    async def test_is_never_negative(self) -> None:
        """A negative weight would turn the gradient around."""
        assert all(weights.min() >= 0 for weights in await self._trained()), "It gave a negative weight."


class _SummandContract(_LossContract):
    def _reduced(self, part: Any) -> ReducedObjective:
        return ReducedObjective(self._labelled(part))

    def _loss_and_gradient(self, part: Any, sequence: TrainingSequence) -> Tensor:
        """Return the loss, and then its gradients at the trained tokens: by log-prob, and by entropy."""
        import torch

        computed = sequence.logprobs, sequence.entropy
        loss, metrics = self._reduced(part)(self._as_in_a_run(part, sequence))
        assert all(value.isfinite() for value in metrics.values()), f"Its loss or a metric is not finite: {metrics}"
        gradients = torch.autograd.grad(loss, computed, materialize_grads=True)
        return torch.cat([loss.detach()[None], *(gradient[sequence.mask] for gradient in gradients)])

    async def _call(self, part: Any, context: Context, turn: int) -> Any:
        return self._loss_and_gradient(part, _sequence(turn)).tolist()

    @check
    async def test_has_finite_gradients(self) -> None:
        """That holds for a certain token, no advantage, and a policy far from the old one too."""
        cases = [_sequence(seed, drift=drift, reward=seed - 1) for seed in range(4) for drift in (0, 0.3, 30)]
        cases += [make_sequence([0.0, -40.0], advantages=advantage) for advantage in (1, 0, -1)]
        cases += [make_sequence([-1.0]), _sequence(0, masked=2)]
        async with self._opened() as (part, _):
            results = [self._loss_and_gradient(part, sequence) for sequence in cases]
        assert all(result.isfinite().all() for result in results), "Its gradient is not finite."
        # A loss term may only measure.
        assert self.slot == "loss_term" or any(own[1:].any() for own in results), "Its gradient is always zero."

    @check
    async def test_ignores_masked_tokens(self) -> None:
        """Observations in a sequence change neither its loss nor its gradient."""
        for seed in range(4):
            results = []
            for masked in (0, 3):
                async with self._opened() as (part, _):
                    results.append(self._loss_and_gradient(part, _sequence(seed, masked, reward=0.6)))
            assert _alike(*results), "Adding masked tokens changed the loss or its gradient. Count only sequence.mask."

    @check
    async def test_is_a_pure_function(self) -> None:
        """What it saw before changes nothing, or the gradient would depend on batching and ranks."""
        async with self._opened() as (part, _):
            first, _, again = (self._loss_and_gradient(part, _sequence(seed, reward=seed)) for seed in (1, 2, 1))
        assert _alike(first, again), "The same sequence gave another loss after a different one."


class ObjectiveContract(_SummandContract):
    slot = "objective"

    @check
    async def test_does_not_favour_the_worse_response(self) -> None:
        """The loss is minimised, so a higher advantage must not raise its slope in the log-prob."""
        async with self._opened() as (part, _):
            good, bad = (self._loss_and_gradient(part, make_sequence([-1.0], advantages=a, reward=a)) for a in (1, -1))
        assert good[1] <= bad[1], "It would make better responses less likely. Is a minus sign missing?"

    @check
    async def test_applies_the_importance_that_it_declares(self) -> None:
        """Or a correction would do nothing."""
        async with self._opened() as (part, _):
            whole, half = (self._loss_and_gradient(part, _sequence(1, reward=1, importance=w)) for w in (1, 0.5))
        assert "importance" not in inputs_of(self._labelled(part)) or not _alike(whole, half), "It ignores importance."


class LossTermContract(_SummandContract):
    slot = "loss_term"

    def _reduced(self, part: Any) -> ReducedObjective:
        nothing = Part(lambda sequence: TokenLoss(0 * sequence.logprobs), "nothing", "The objective")
        return ReducedObjective(nothing, terms=[self._labelled(part)])
