"""Dividing a step into optimizer updates."""

from itertools import groupby

from miles_core.config.schema import LossSettings
from miles_core.types.sequences import TrainingSequence


def split_into_updates(
    sequences: list[TrainingSequence], count: int, settings: LossSettings
) -> list[list[TrainingSequence]]:
    """Return whole episodes in near-equal parts, each sequence with its share of its part's loss.

    The shares are fixed here, before any batching, so that the gradient cannot depend on it.
    """
    episodes = [list(segments) for _, segments in groupby(sequences, key=lambda sequence: sequence.episode)]
    updates = []
    for index in range(count):
        part = episodes[index * len(episodes) // count : (index + 1) * len(episodes) // count]
        lengths = [settings.fixed_length or sum(int(sequence.mask.sum()) for sequence in segments) for segments in part]
        total = sum(lengths)
        updates.append(
            [
                sequence.replace(share=1 / max(1, total if settings.per_token else length * len(part)))
                for segments, length in zip(part, lengths, strict=True)
                for sequence in segments
            ]
        )
    return updates
