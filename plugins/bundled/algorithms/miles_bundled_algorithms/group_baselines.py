"""Advantages that compare an episode with the others of its group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import ClassVar

from loguru import logger

from miles_core import RunContext, TrainingSequence, setting


@dataclass(frozen=True)
class GrpoSettings:
    """The advantages `grpo` and `gspo`: (reward - group mean) / (group standard deviation + 1e-6)."""

    section: ClassVar[str] = "grpo"
    normalize: bool = setting(
        True, "Without this, the advantage is the reward.", flag="--disable-rewards-normalization"
    )
    divide_by_std: bool = setting(True, "Divide by the standard deviation.", flag="--disable-grpo-std-normalization")


def group_rewards(sequences: Sequence[TrainingSequence]) -> dict[int, list[float]]:
    rewards: dict[int, dict[object, float]] = defaultdict(dict)
    for sequence in sequences:
        rewards[sequence.group][sequence.episode] = sequence.reward
    return {group: list(of_episodes.values()) for group, of_episodes in rewards.items()}


def centred(sequences: Sequence[TrainingSequence]) -> list[float]:
    # `statistics` computes exactly, so equal rewards leave no rounding residue to be blown up.
    centres = {group: mean(rewards) for group, rewards in group_rewards(sequences).items()}
    return [sequence.reward - centres[sequence.group] for sequence in sequences]


def warn_of_lone_episodes(context: RunContext) -> None:
    config = context.config
    if config.rollout.n_samples == 1 and not config.debug.rollout_only and config.providers["reward"] != ("none",):
        logger.warning(
            "With --n-samples-per-prompt 1 every advantage of {} is 0, so rewards teach nothing.",
            config.providers["advantage"][0],
        )


class GroupRelative:
    def __init__(self, settings: GrpoSettings, context: RunContext) -> None:
        self._settings = settings
        if settings.normalize:
            warn_of_lone_episodes(context)

    def __call__(self, sequences: Sequence[TrainingSequence]) -> list[float]:
        if not self._settings.normalize:
            return [sequence.reward for sequence in sequences]
        scales = {
            group: stdev(rewards) + 1e-6 if self._settings.divide_by_std and len(rewards) > 1 else 1.0
            for group, rewards in group_rewards(sequences).items()
        }
        return [value / scales[s.group] for s, value in zip(sequences, centred(sequences), strict=True)]


class LeaveOneOut:
    def __init__(self, settings: None, context: RunContext) -> None:
        warn_of_lone_episodes(context)

    def __call__(self, sequences: Sequence[TrainingSequence]) -> list[float]:
        scales = {group: len(r) / max(1, len(r) - 1) for group, r in group_rewards(sequences).items()}
        return [value * scales[s.group] for s, value in zip(sequences, centred(sequences), strict=True)]
