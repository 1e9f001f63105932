"""Advantages from a reward per token: REINFORCE++ and PPO. Only trained tokens are time steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, ClassVar

from miles_bundled_algorithms.episodes import Trajectory, by_episode, token_mean
from miles_bundled_algorithms.group_baselines import centred, warn_of_lone_episodes
from miles_bundled_algorithms.kl import KlSettings, kl_estimate
from miles_core import RunContext, TrainingSequence, capabilities, setting

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class DiscountSettings:
    """The advantages `reinforce_plus_plus` and `ppo`."""

    section: ClassVar[str] = "discount"
    gamma: float = setting(1.0, "The discount per token.", flag="--gamma", minimum=0, maximum=1)
    lambd: float = setting(
        1.0,
        "GAE's lambda. Lower values trust the critic more.",
        flag="--lambd",
        minimum=0,
        maximum=1,
        only_if=("--advantage-estimator is ppo", lambda config: config.providers["advantage"] == ("ppo",)),
    )


def _discounted(terms: Tensor, factor: float) -> Tensor:
    """The sum from each token to the end."""
    sums = accumulate(reversed(terms.tolist()), lambda later, term: term + factor * later)
    return terms.new_tensor(list(sums)).flip(0)


class TokenRewards:
    def __init__(self, context: RunContext) -> None:
        self._kl = context.config.section(KlSettings)
        self._divergence: float | None = None
        self.inputs = {"old_logprobs", "ref_logprobs"} if self._kl.coef else set()

    def _divergences(self, sequence: TrainingSequence) -> Tensor:
        if not self._kl.coef:
            return sequence.mask.double() * 0
        return kl_estimate(sequence.old_logprobs.double() - sequence.ref_logprobs.double(), self._kl.estimator)

    def _rewards(self, trajectory: Trajectory) -> Tensor:
        rewards = trajectory.trained("penalties")
        rewards[-1:] += trajectory.reward
        return rewards

    def _advantages(self, trajectory: Trajectory) -> Tensor:
        raise NotImplementedError

    def __call__(self, sequences: Sequence[TrainingSequence]) -> list[Tensor]:
        divergences = list(map(self._divergences, sequences))
        if self._kl.coef:
            self._divergence = token_mean(sequences, divergences)
        pairs = zip(sequences, divergences, strict=True)
        return by_episode(
            [sequence.replace(penalties=-self._kl.coef * own) for sequence, own in pairs], self._advantages
        )

    def step_metrics(self) -> dict[str, float]:
        return {} if self._divergence is None else {"train/reward_kl": self._divergence}


class ReinforcePlusPlus(TokenRewards):
    def __init__(self, settings: DiscountSettings, context: RunContext) -> None:
        super().__init__(context)
        self._gamma = settings.gamma

    def _advantages(self, trajectory: Trajectory) -> Tensor:
        return _discounted(self._rewards(trajectory), self._gamma)


class ReinforcePlusPlusBaseline(TokenRewards):
    def __init__(self, settings: None, context: RunContext) -> None:
        super().__init__(context)
        warn_of_lone_episodes(context)

    def __call__(self, sequences: Sequence[TrainingSequence]) -> list[Tensor]:
        return super().__call__([s.replace(reward=r) for s, r in zip(sequences, centred(sequences), strict=True)])

    def _advantages(self, trajectory: Trajectory) -> Tensor:
        return trajectory.reward + trajectory.trained("penalties")


class GeneralisedAdvantage(TokenRewards, capabilities.GivingReturns):
    def __init__(self, settings: DiscountSettings, context: RunContext) -> None:
        super().__init__(context)
        self._settings = settings
        self.inputs.add("values")
        self._latest: dict[TrainingSequence, Tensor] = {}

    def __call__(self, sequences: Sequence[TrainingSequence]) -> list[Tensor]:
        advantages = super().__call__(sequences)
        self._latest = dict(zip(sequences, advantages, strict=True))
        return advantages

    def _advantages(self, trajectory: Trajectory) -> Tensor:
        gamma, values = self._settings.gamma, trajectory.trained("values")
        surprises = self._rewards(trajectory) - values
        surprises[:-1] += gamma * values[1:]
        return _discounted(surprises, gamma * self._settings.lambd)

    def returns(self, sequences: Sequence[TrainingSequence]) -> list[Tensor]:
        if self._latest.keys() != set(sequences):
            self(sequences)
        advantages, self._latest = self._latest, {}
        return [(advantages[own] + own.values).where(own.mask, 0) for own in sequences]
