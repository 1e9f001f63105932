"""The recorded routes of training sequences, and what is logged of a step's routing."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from miles_bundled_torch.replay import ROUTES
from miles_core import TrainingSequence


def routes_of(sequence: TrainingSequence, row_shape: tuple[int, ...]) -> Tensor:
    """Return a row for each position but the last, which is -1 where the engine has not computed it."""
    routes = numpy.full((sequence.length - 1, *row_shape), -1, numpy.int16)
    for piece in sequence.records.get(ROUTES, ()):
        routes[piece.start : piece.stop] = piece.values[: max(0, len(routes) - piece.start)]
    return torch.from_numpy(routes)


def with_routes(keys: list[int], routes: Tensor) -> list[tuple[int, int]]:
    """Pair each key with a hash of its routes, since a prefix is shared only if it took the same experts."""
    rows = routes.sort().values.flatten(1).long()
    factors = torch.randint(1 << 62, rows.shape[1:], generator=torch.Generator().manual_seed(0)) | 1
    return list(zip(keys, (rows * factors).sum(1).tolist(), strict=True))


class RoutingTally:
    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, *counts: Tensor) -> None:
        self._sums = [a + b for a, b in zip(self._sums, counts, strict=True)] if self._sums else list(counts)

    def metrics(self, from_all_ranks: Callable[[Any], list[Any]], is_replaying: bool) -> dict[str, float]:
        everyone = [own for own in from_all_ranks([own.cpu() for own in self._sums]) if own]
        if not everyone:
            return {}
        load, (changed, total) = (torch.stack(own).sum(0).double() for own in zip(*everyone, strict=True))
        metrics = {
            "expert_load_max": (load.amax(1) / load.mean(1)).mean(),
            "experts_idle_ratio": (load == 0).double().mean(),
        }
        metrics |= {"routes_differ_ratio": changed / total} if is_replaying else {}
        return {name: float(value) for name, value in metrics.items()}
