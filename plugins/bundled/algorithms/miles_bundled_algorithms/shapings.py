"""What goes with any advantage: a penalty on length, distillation, and whitening."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from miles_bundled_algorithms.episodes import token_mean, trajectories
from miles_core import InputError, RunContext, TrainingSequence, setting

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class OverlongSettings:
    """The shaping `overlong`: DAPO's penalty, which rises evenly over the last tokens of --rollout-max-response-len."""

    buffer_len: int | None = setting(None, "Over how many tokens.", minimum=1)
    penalty: float = setting(1.0, "What it takes from the reward at the cap.", minimum=0)


class OverlongPenalty:
    def __init__(self, settings: OverlongSettings, context: RunContext) -> None:
        self._cap, self._buffer = context.config.rollout.max_response_len, settings.buffer_len or 0
        if not 0 < self._buffer <= self._cap:
            raise InputError(f"--overlong-buffer-len must be from 1 to --rollout-max-response-len, {self._cap}.")
        self._largest, self._mean = settings.penalty, 0.0

    def rewards(self, sequences: Sequence[TrainingSequence]) -> list[float]:
        penalties = {
            episode: self._largest * min(1, max(0, 1 - (self._cap - len(trajectory)) / self._buffer))
            for episode, trajectory in trajectories(sequences).items()
        }
        self._mean = fmean(penalties.values())
        return [sequence.reward - penalties[sequence.episode] for sequence in sequences]

    def step_metrics(self) -> dict[str, float]:
        return {"train/overlong_penalty": self._mean}


@dataclass(frozen=True)
class DistillationSettings:
    """The shaping `opd`: on-policy distillation, which takes each token's reverse KL from its advantage."""

    enabled: bool = setting(False, "Distil from --teacher-load. No reward is needed.", flag="--use-opd")
    kl_coef: float = setting(1.0, "The weight of (old log-prob - teacher's log-prob).", minimum=0)


class Distillation:
    inputs = ("old_logprobs", "teacher_logprobs")

    def __init__(self, settings: DistillationSettings, context: RunContext) -> None:
        self._coef, self._mean = settings.kl_coef, 0.0

    def advantages(self, sequences: Sequence[TrainingSequence]) -> list[Tensor]:
        divergences = [sequence.old_logprobs - sequence.teacher_logprobs for sequence in sequences]
        self._mean = token_mean(sequences, divergences)
        return [s.advantages - self._coef * divergence for s, divergence in zip(sequences, divergences, strict=True)]

    def step_metrics(self) -> dict[str, float]:
        return {"train/opd_reverse_kl": self._mean}


@dataclass(frozen=True)
class WhiteningSettings:
    """The shaping `whiten`: (advantage - mean) / sqrt(variance + 1e-8), over all trained tokens of the step."""

    enabled: bool = setting(False, "Whiten the advantages of each step. REINFORCE++ does by default.", flag="--normalize-advantages")


class Whitening:
    def advantages(self, sequences: Sequence[TrainingSequence]) -> list[Tensor]:
        import torch

        trained = torch.cat([sequence.advantages[sequence.mask] for sequence in sequences]).double()
        if len(trained) < 2:
            return [torch.zeros_like(sequence.advantages) for sequence in sequences]
        variance, centre = torch.var_mean(trained)
        return [(sequence.advantages.double() - centre) / (variance + 1e-8).sqrt() for sequence in sequences]
