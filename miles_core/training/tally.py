"""Putting together what the ranks of a trainer computed."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from miles_core.types.sequences import TrainingSequence

if TYPE_CHECKING:
    from torch import Tensor


class Tally:
    """A trainer collects in this one rank's results of a pass over the sequences."""

    def __init__(self, sequences: list[TrainingSequence]) -> None:
        self._lengths = [len(sequence.mask) for sequence in sequences]
        self._scores: dict[int, Tensor] = {}
        self._terms: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, index: int, scores: Tensor, metrics: Mapping[str, Tensor] | None = None) -> None:
        """Add the results of one sequence, which no other rank may add."""
        self._scores[index] = scores.detach()
        for name, value in (metrics or {}).items():
            self._terms[name].append(value)

    def finish(self, from_all_ranks: Callable[[Any], list[Any]]) -> tuple[list[Tensor], dict[str, float]]:
        """Return every sequence's scores, on the CPU and zero if no rank had it, and the sums of the metrics."""
        import torch

        scores = {index: values.to("cpu", copy=True) for index, values in self._scores.items()}
        terms = {name: torch.stack(values).double().sum().item() for name, values in self._terms.items()}
        everyone = from_all_ranks((scores, terms))
        found, sums = ChainMap(*(own for own, _ in everyone)), {"loss": 0.0}
        for _, own in everyone:
            sums |= {name: sums.get(name, 0.0) + value for name, value in own.items()}
        return [found[i] if i in found else torch.zeros(length) for i, length in enumerate(self._lengths)], sums
