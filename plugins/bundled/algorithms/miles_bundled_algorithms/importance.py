"""Corrections for tokens that were sampled from other weights, or other arithmetic, than the trainer's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from miles_bundled_algorithms.episodes import Trajectory, by_episode, token_mean, trajectories
from miles_bundled_algorithms.kl import LARGEST_LOG_RATIO
from miles_core import InputError, RunContext, TrainingSequence, setting

if TYPE_CHECKING:
    from torch import Tensor

_LEVELS = ("token", "sequence", "geometric")
_LEVEL = "The ratio is each token's own, or the product or the geometric mean of its episode's."


def _ratios(trajectory: Trajectory, level: str) -> Tensor:
    log_ratios = trajectory.trained("old_logprobs") - trajectory.trained("rollout_logprobs")
    if level != "token":
        log_ratios = (log_ratios.sum() if level == "sequence" else log_ratios.mean()).expand_as(log_ratios)
    return log_ratios.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()


def _token_means(sequences: Sequence[TrainingSequence], **columns: list[Tensor]) -> dict[str, float]:
    if not any(sequence.mask.any() for sequence in sequences):
        return {}
    return {f"train/{name}": token_mean(sequences, column) for name, column in columns.items()}


@dataclass(frozen=True)
class TisSettings:
    """The correction `tis`: the loss is weighted by the ratio exp(old log-prob - sampled log-prob), within bounds."""

    enabled: bool = setting(False, "Use truncated importance sampling. Off-policy runs do by default.", flag="--use-tis")
    level: str = setting("token", _LEVEL, choices=_LEVELS)
    mode: str | None = setting(
        None,
        "truncate caps the ratio, clip also raises it, and mask gives 0 outside the bounds. "
        "Unset: clip with --tis-clip-low, or else truncate.",
        choices=("truncate", "clip", "mask"),
    )
    clip: float = setting(2.0, "The upper bound.", above=0)
    clip_low: float | None = setting(None, "The lower bound. Unset: 1 over the upper.", minimum=0)
    normalize: bool = setting(False, "Scale the step's weights to a mean of 1.")

    def __post_init__(self) -> None:
        if self.mode == "truncate" and self.clip_low:
            raise InputError("--tis-mode truncate has no lower bound. Leave out --tis-clip-low, or use clip.")
        if self.low > self.clip:
            raise InputError(f"The lower bound {self.low:g} (--tis-clip-low) is above --tis-clip {self.clip}.")

    @property
    def low(self) -> float:
        if self.clip_low is not None:
            return self.clip_low
        return 1 / self.clip if self.mode in ("clip", "mask") else 0.0


class ImportanceWeights:
    inputs = ("old_logprobs",)

    def __init__(self, settings: TisSettings, context: RunContext) -> None:
        self._settings, self.by_sequence = settings, settings.level == "token" and not settings.normalize
        self._metrics: dict[str, float] = {}

    def __call__(self, sequences: Sequence[TrainingSequence]) -> list[Tensor]:
        settings = self._settings
        ratios = by_episode(sequences, lambda trajectory: _ratios(trajectory, settings.level))
        outside = [(ratio < settings.low) | (ratio > settings.clip) for ratio in ratios]
        self._metrics = _token_means(
            sequences, tis=ratios, tis_abs=[(ratio - 1).abs() for ratio in ratios], tis_clipfrac=outside
        )
        weights = [
            ratio.masked_fill(out, 0) if settings.mode == "mask" else ratio.clamp(settings.low, settings.clip)
            for ratio, out in zip(ratios, outside, strict=True)
        ]
        scale = self._mean_weight(sequences, weights) if settings.normalize else 1.0
        return [weight / (scale or 1.0) for weight in weights]

    def _mean_weight(self, sequences: Sequence[TrainingSequence], weights: list[Tensor]) -> float:
        """Average over tokens, or over episodes where each has one weight."""
        weighted = [s.replace(importance=weight) for s, weight in zip(sequences, weights, strict=True)]
        count = None if self._settings.level == "token" else 1
        units = [trajectory.trained("importance")[:count] for trajectory in trajectories(weighted).values()]
        return sum(float(unit.sum()) for unit in units) / max(1, sum(map(len, units)))

    def step_metrics(self) -> dict[str, float]:
        return self._metrics


@dataclass(frozen=True)
class RejectionSettings:
    """The correction `rejection`: tokens whose ratio is out of bounds get a weight of 0, and the rest 1."""

    enabled: bool = setting(False, "Leave out what differs too much between engine and trainer.", flag="--use-rejection")
    level: str = setting("token", _LEVEL, choices=_LEVELS)
    high: float | None = setting(None, "The upper bound. Unset: none.", above=0)
    low: float | None = setting(None, "The lower bound. Unset: 1 over the upper.", minimum=0)
    veto: float | None = setting(None, "Reject a whole episode if one token's own ratio is below this.", above=0)


class Rejection:
    inputs = ("old_logprobs",)

    def __init__(self, settings: RejectionSettings, context: RunContext) -> None:
        if settings.high is settings.low is settings.veto is None:
            raise InputError("--use-rejection needs --rejection-high, --rejection-low or --rejection-veto.")
        self._settings, self._high = settings, settings.high or math.inf
        self.by_sequence = settings.level == "token" and settings.veto is None
        self._low = 1 / self._high if settings.low is None else settings.low
        if self._low > self._high:
            raise InputError(f"The lower bound {self._low:g} (--rejection-low) is above --rejection-high {self._high}.")
        self._metrics: dict[str, float] = {}

    def __call__(self, sequences: Sequence[TrainingSequence]) -> list[Tensor]:
        kept = by_episode(sequences, self._kept)
        self._metrics = _token_means(sequences, rejected_ratio=[~tokens for tokens in kept])
        return kept

    def _kept(self, trajectory: Trajectory) -> Tensor:
        ratios = _ratios(trajectory, self._settings.level)
        own = (trajectory.trained("old_logprobs") - trajectory.trained("rollout_logprobs")).exp()
        return (self._low <= ratios) & (ratios <= self._high) & (own >= (self._settings.veto or 0)).all()

    def step_metrics(self) -> dict[str, float]:
        return self._metrics
