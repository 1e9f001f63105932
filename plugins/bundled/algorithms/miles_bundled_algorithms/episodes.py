"""Going between a step's sequences and the trained tokens of its episodes, across segments and observations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from miles_core import TrainingSequence

if TYPE_CHECKING:
    from torch import Tensor


class Trajectory:
    """This is the segments of one episode, in order."""

    def __init__(self, segments: list[TrainingSequence]) -> None:
        self.segments = sorted(segments, key=lambda sequence: sequence.segment)
        self.reward = segments[0].reward

    def __len__(self) -> int:
        return sum(int(sequence.mask.sum()) for sequence in self.segments)

    def trained(self, name: str) -> Tensor:
        """Return that tensor at its trained tokens, in float64."""
        import torch

        return torch.cat([getattr(sequence, name)[sequence.mask] for sequence in self.segments]).double()


def trajectories(sequences: Sequence[TrainingSequence]) -> dict[object, Trajectory]:
    segments: dict[object, list[TrainingSequence]] = defaultdict(list)
    for sequence in sequences:
        segments[sequence.episode].append(sequence)
    return {episode: Trajectory(own) for episode, own in segments.items()}


def by_episode(sequences: Sequence[TrainingSequence], function: Callable[[Trajectory], Tensor]) -> list[Tensor]:
    """Return a tensor per sequence, from a function that gives a value for each trained token of an episode."""
    results = {}
    for trajectory in trajectories(sequences).values():
        counts = [int(sequence.mask.sum()) for sequence in trajectory.segments]
        for sequence, values in zip(trajectory.segments, function(trajectory).split(counts), strict=True):
            results[id(sequence)] = values.new_zeros(len(sequence.mask)).masked_scatter(sequence.mask, values)
    return [results[id(sequence)] for sequence in sequences]


def token_mean(sequences: Sequence[TrainingSequence], column: Sequence[Tensor]) -> float:
    """Return the mean of a tensor per sequence over the step's trained tokens, or 0 if there are none."""
    total = sum(float(values[s.mask].sum()) for s, values in zip(sequences, column, strict=True))
    return total / max(1, sum(int(sequence.mask.sum()) for sequence in sequences))
