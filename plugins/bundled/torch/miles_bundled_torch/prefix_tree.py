"""Sequences packed so that each distinct prefix is computed once."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from miles_bundled_torch.attention import attend_both_ways, is_fusable
from miles_bundled_torch.branches import Branches
from miles_bundled_torch.family import Attention
from miles_bundled_torch.models import CausalModel
from miles_bundled_torch.packing import Mixing, RecurrentLayer
from miles_bundled_torch.tree_attention import BlockAttention, Branch, TreeAttention
from miles_bundled_torch.tree_recurrence import TreeRecurrence

Keys = Sequence[Any]
"""Two sequences share nodes as far as these are equal. They must sort."""


def common_length(first: Keys, second: Keys) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _in_order(sequences: Sequence[Keys]) -> list[int]:
    """Return indices in lexical order, which puts each sequence next to those that it shares most with."""
    return sorted(range(len(sequences)), key=lambda index: tuple(sequences[index]))


class PrefixTree(Mixing):
    """It has a node per distinct prefix, in depth-first order, so a node's descendants follow it without a gap.

    Recurrent layers compute the first `prompt_lengths` of each sequence once for all that have the same, and by default
    all of it is prompt.
    """

    def __init__(self, sequences: Sequence[Keys], model: CausalModel, prompt_lengths: list[int] | None = None) -> None:
        self.paths: list[list[int]] = [[] for _ in sequences]
        """It holds the nodes of each sequence."""
        self.spans: list[tuple[int, int, int]] = []
        """For each sequence that adds nodes, it holds the index, and the positions at which those start and stop."""
        self._ends, self._branches = list[int](), list[Branch]()
        path: list[int] = []
        previous: Keys = ()
        for index in _in_order(sequences):
            sequence = sequences[index]
            shared, first = common_length(previous, sequence), len(self._ends)
            for node in path[shared:]:
                self._ends[node] = first
            self._ends += [0] * (len(sequence) - shared)
            path = self.paths[index] = path[:shared] + list(range(first, len(self._ends)))
            previous = sequence
            if shared < len(sequence):
                self.spans.append((index, shared, len(sequence)))
                self._branches.append((path, shared))
        for node in path:
            self._ends[node] = len(self._ends)

        self.positions = model.tensor([at for _, start, stop in self.spans for at in range(start, stop)])
        self._model, self._longest = model, max(map(len, sequences))
        self._prompt_lengths = prompt_lengths or list(map(len, sequences))
        self._in_blocks: dict[int | None, BlockAttention] = {}
        self._images: list[tuple[Tensor, Tensor]] = []
        """For each run of nodes that attends both ways, it holds those, and all that they see."""

    def hidden_states(self, sequences: Sequence[Sequence[int]], mixing: Mixing | None = None) -> Tensor:
        """Run the model on the nodes, given each sequence's prefix key."""
        model, spans = self._model, [(sequences[index], start, stop) for index, start, stop in self.spans]
        # A sequence that ends inside an image sorts first, so the whole image replaces its part.
        runs = {
            self.paths[index][block.start]: (self.paths[index], block)
            for index, _, _ in self.spans
            for block in model.sight.blocks(sequences[index])
        }
        self._images = [
            (model.tensor(path[b.start : b.stop]), model.tensor(path[: b.stop])) for path, b in runs.values()
        ]
        return model.run_spans(spans, self.positions, mixing or self)

    @cached_property
    def _plain(self) -> TreeAttention:
        return TreeAttention(self._branches, self._ends, self._model)

    @cached_property
    def _exact(self) -> Branches:
        return Branches(self.paths, self._model)

    @cached_property
    def recurrence(self) -> TreeRecurrence:
        return TreeRecurrence(self.paths, self._prompt_lengths, self._model.tensor)

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        return self.recurrence(layer, hidden)[0]

    def attend(self, layer: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = self._attend_causally(attention, query, key, value)
        if not self._images:
            return output
        across = [
            attend_both_ways(attention, query.index_select(2, own), *(t.index_select(2, seen) for t in (key, value)))
            for own, seen in self._images
        ]
        return output.index_copy(1, torch.cat([own for own, _ in self._images]), torch.cat(across, 2).transpose(1, 2))

    def _attend_causally(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        window = attention.window if attention.window and attention.window < self._longest else None
        if window is not None or not is_fusable(attention) or not self._model.has_causal_kernel:
            if window not in self._in_blocks:
                self._in_blocks[window] = BlockAttention(
                    self._branches, self._ends, self.positions, window, self._model
                )
            return self._in_blocks[window](attention, query, key, value)
        if self._model.numerics is None:
            return self._plain(attention, query, key, value)
        with torch.no_grad():
            exact = self._exact.attend(query, key, value, attention.scale)
        if not (torch.is_grad_enabled() and query.requires_grad):
            return exact
        # The numerics' values, with the gradient of torch's own kernel.
        own = self._plain(attention, query, key, value)
        return exact + (own - own.detach())


def pack(
    sequences: Sequence[Keys], groups: Sequence[object], max_nodes: int, max_sequences: int | None
) -> list[list[int]]:
    """Divide the sequences' indices among trees of at most that size. A group stays together if it fits in one."""
    order = _in_order(sequences)
    added = {b: len(sequences[b]) - common_length(sequences[a], sequences[b]) for a, b in pairwise(order)}
    batches: list[list[int]] = []
    nodes = 0

    def fits(nodes: int, count: int) -> bool:
        return nodes <= max_nodes and count <= (max_sequences or count)

    for _, members in groupby(order, key=groups.__getitem__):
        group = list(members)
        rest = sum(added[index] for index in group[1:])
        for unit in [group] if fits(len(sequences[group[0]]) + rest, len(group)) else [[index] for index in group]:
            cost = sum(added.get(index, 0) for index in unit)
            if not batches or not fits(nodes + cost, len(batches[-1]) + len(unit)):
                batches.append([])
                nodes = len(sequences[unit[0]]) - added.get(unit[0], 0)
            batches[-1] += unit
            nodes += cost
    return batches
