"""Sequences packed so that each distinct prefix is computed once."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
from torch import Tensor

from miles_bundled_torch.branches import Branches
from miles_bundled_torch.models import CausalModel
from miles_bundled_torch.tree_attention import Branch, TreeAttention


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _in_order(sequences: Sequence[Sequence[int]]) -> list[int]:
    """Return indices in lexical order, which puts each sequence next to those that it shares most with."""
    return sorted(range(len(sequences)), key=lambda index: tuple(sequences[index]))


class PrefixTree:
    """It has a node per distinct prefix, in depth-first order, so a node's descendants follow it without a gap."""

    def __init__(self, sequences: Sequence[Sequence[int]], model: CausalModel) -> None:
        self.paths: list[list[int]] = [[] for _ in sequences]
        """It holds the nodes of each sequence."""
        self.spans: list[tuple[int, int]] = []
        """For each sequence that adds nodes, it holds the positions at which those start and stop."""
        tokens: list[int] = []
        positions: list[int] = []
        subtree_ends: list[int] = []
        branches: list[Branch] = []
        path: list[int] = []
        previous: Sequence[int] = ()
        for index in _in_order(sequences):
            sequence = sequences[index]
            shared, first = common_length(previous, sequence), len(tokens)
            for node in path[shared:]:
                subtree_ends[node] = first
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            subtree_ends += [0] * (len(sequence) - shared)
            path = self.paths[index] = path[:shared] + list(range(first, len(tokens)))
            previous = sequence
            if shared < len(sequence):
                self.spans.append((shared, len(sequence)))
                branches.append((path, shared))
        for node in path:
            subtree_ends[node] = len(tokens)

        self.inputs, self.positions = model.inputs(tokens), model.tensor(positions)
        self._branches = Branches(self.paths, model) if model.numerics else None
        self._attention = TreeAttention(branches, subtree_ends, model)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._branches is None:
            return self._attention(query, key, value, scale)
        with torch.no_grad():
            exact = self._branches.attend(query, key, value, scale)
        if not (torch.is_grad_enabled() and query.requires_grad):
            return exact
        # The numerics' values, with the gradient of torch's own kernel.
        own = self._attention(query, key, value, scale)
        return exact + (own - own.detach())


def pack(
    sequences: Sequence[Sequence[int]], families: Sequence[object], max_nodes: int, max_sequences: int | None
) -> list[list[int]]:
    """Divide the sequences' indices among trees of at most that size. A family stays together if it fits in one."""
    order = _in_order(sequences)
    added = {b: len(sequences[b]) - common_length(sequences[a], sequences[b]) for a, b in pairwise(order)}
    batches: list[list[int]] = []
    nodes = 0

    def fits(nodes: int, count: int) -> bool:
        return nodes <= max_nodes and count <= (max_sequences or count)

    for _, members in groupby(order, key=families.__getitem__):
        family = list(members)
        rest = sum(added[index] for index in family[1:])
        for unit in [family] if fits(len(sequences[family[0]]) + rest, len(family)) else [[index] for index in family]:
            cost = sum(added.get(index, 0) for index in unit)
            if not batches or not fits(nodes + cost, len(batches[-1]) + len(unit)):
                batches.append([])
                nodes = len(sequences[unit[0]]) - added.get(unit[0], 0)
            batches[-1] += unit
            nodes += cost
    return batches
