"""A prefix tree's attention as plain sequences, each key at its own position, which is how numerics take it."""

import torch
from torch import Tensor

from miles_bundled_torch.models import CausalModel

# Keys that are gathered for one call.
_MOST_KEYS = 16384


class Branches:
    def __init__(self, paths: list[list[int]], model: CausalModel) -> None:
        assert model.numerics is not None
        self._attention = model.numerics.attention
        # Nodes are numbered depth first, so each sequence in that order adds the nodes from `done` on.
        branches, done = [], 0
        for path in sorted(paths):
            if path[-1] >= done:
                branches.append((path, path[-1] + 1 - done))
                done = path[-1] + 1
        calls: list[list[tuple[list[int], int]]] = []
        for branch in sorted(branches, key=lambda branch: -branch[1]):
            joined = [*calls[-1], branch] if calls else []
            mostly_padding = joined and joined[0][1] > max(16, 2 * branch[1])
            if joined and not mostly_padding and len(joined) * max(len(path) for path, _ in joined) <= _MOST_KEYS:
                calls[-1] = joined
            else:
                calls.append([branch])

        self._calls, places, row = [], [0] * done, 0
        for call in calls:
            width, length = call[0][1], max(len(path) for path, _ in call)
            keys = model.tensor([path + path[-1:] * (length - len(path)) for path, _ in call])
            positions = model.tensor([[min(len(p) - new + i, len(p) - 1) for i in range(width)] for p, new in call])
            self._calls.append((keys.gather(1, positions), keys, positions))
            for path, new in call:
                places[path[-new] : path[-1] + 1] = range(row, row + new)
                row += width
        self._places = model.tensor(places)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        def rows(states: Tensor, nodes: Tensor) -> Tensor:
            return states[0].index_select(1, nodes.flatten()).view(states.shape[1], *nodes.shape, -1).transpose(0, 1)

        outputs = [
            self._attention(rows(query, queries), rows(key, keys), rows(value, keys), positions, scale)
            for queries, keys, positions in self._calls
        ]
        return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs]).index_select(0, self._places)[
            None
        ]
