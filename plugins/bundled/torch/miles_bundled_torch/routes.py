"""What any trainer needs for routing replay: the sequences' recorded routes, and the metrics of a step's routing."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from miles_bundled_torch.settings import ROUTES
from miles_core import TrainingSequence


def route_shape(sequences: list[TrainingSequence]) -> tuple[int, ...] | None:
    """Return (layers, experts per token), or None if no sequence has routes."""
    return next((own.records[ROUTES][0].values.shape[1:] for own in sequences if own.records.get(ROUTES)), None)


def routes_of(sequence: TrainingSequence, row_shape: tuple[int, ...]) -> Tensor:
    """Return a row for each position but the last, which is -1 where the engine has not computed it."""
    routes = numpy.full((sequence.length - 1, *row_shape), -1, numpy.int16)
    for piece in sequence.records.get(ROUTES, ()):
        routes[piece.start : piece.stop] = piece.values[: max(0, len(routes) - piece.start)]
    return torch.from_numpy(routes)


class RoutingTally:
    """Give it every position of every sequence, shared or not, so that its metrics do not depend on the batching."""

    def __init__(self) -> None:
        self._counts: dict[int, Tensor] = {}
        """For each layer, it holds the tokens of each expert, then the changed routes, and then all routes."""

    def add(self, layer: int, experts: int, used: Tensor, own: Tensor) -> None:
        """`used` and `own` are [tokens, experts per token]: the choice in effect, and the one without replay."""
        load = used.new_zeros(experts).scatter_add_(0, used.flatten(), torch.ones_like(used).flatten())
        # Some routers do not sort their choices.
        changed = (used.sort().values != own.sort().values).any(-1).sum()
        counts = torch.cat([load, changed[None], load.new_full((1,), len(used))])
        self._counts[layer] = counts + self._counts.get(layer, 0)

    def metrics(self, from_all_ranks: Callable[[Any], list[Any]], is_replaying: bool) -> dict[str, float]:
        """Every rank must call it."""
        summed: dict[int, Tensor] = {}
        for counts in from_all_ranks({layer: own.tolist() for layer, own in self._counts.items()}):
            summed |= {layer: torch.tensor(own) + summed.get(layer, 0) for layer, own in counts.items()}
        if not summed:
            return {}
        rows = torch.stack([summed[layer] for layer in sorted(summed)]).double()
        load, (changed, total) = rows[:, :-2], rows[:, -2:].sum(0)
        metrics = {
            "expert_load_max": (load.amax(1) / load.mean(1)).mean(),
            "experts_idle_ratio": (load == 0).double().mean(),
        }
        metrics |= {"routes_differ_ratio": changed / total} if is_replaying else {}
        return {name: float(value) for name, value in metrics.items()} if total else {}
