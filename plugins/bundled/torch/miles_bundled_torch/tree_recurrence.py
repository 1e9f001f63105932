"""A recurrent layer over a prefix tree: each distinct prompt once, and then the replies in batches from its state."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from miles_bundled_torch.packing import RecurrentLayer
from miles_bundled_torch.recurrence import State


class TreeRecurrence:
    def __init__(self, paths: list[list[int]], prompt_lengths: list[int], tensor: Callable[[Any], Tensor]) -> None:
        # A state cannot be taken from the middle of a batch's row, so prompts share one only if equally long.
        by_length: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for path, length in zip(paths, prompt_lengths, strict=True):
            by_length[length][path[length - 1]] = path[:length]
        rows = {last: row for row, last in enumerate(last for prompts in by_length.values() for last in prompts)}
        self.prompt_rows = [rows[path[length - 1]] for path, length in zip(paths, prompt_lengths, strict=True)]
        """For each sequence, this is the row of its prompt in the states."""
        batches = [list(prompts.values()) for prompts in by_length.values()]
        self._prompts = list(map(tensor, batches))

        replies = zip(paths, prompt_lengths, self.prompt_rows, strict=True)
        self._replies: list[tuple[Tensor, Tensor]] = []
        for batch in _of_like_length([(path[length:], row) for path, length, row in replies if path[length:]]):
            # One token alone would take the layer's path for decoding, which has no gradient.
            width = max(2, len(batch[0][0]))
            batches.append([nodes + [-1] * (width - len(nodes)) for nodes, _ in batch])
            self._replies.append((tensor(batches[-1]).clamp(min=0), tensor([row for _, row in batch])))
        places = {node: place for place, node in enumerate(node for batch in batches for row in batch for node in row)}
        self._places = tensor([places[node] for node in range(max(places) + 1)])

    def __call__(self, layer: RecurrentLayer, hidden: Tensor) -> tuple[Tensor, State]:
        """Return each node's output, and the state after each prompt."""

        def run(nodes: Tensor, state: State) -> tuple[Tensor, State]:
            return layer.run(hidden.index_select(0, nodes.flatten()).view(*nodes.shape, -1), state)

        results = [run(nodes, {}) for nodes in self._prompts]
        state = {key: torch.cat([own[key] for _, own in results]) for key in results[0][1]}
        for nodes, rows in self._replies:
            results.append(run(nodes, {key: own.index_select(0, rows) for key, own in state.items()}))
        return torch.cat([output.flatten(0, 1) for output, _ in results]).index_select(0, self._places), state


def _of_like_length(replies: list[tuple[list[int], int]]) -> list[list[tuple[list[int], int]]]:
    """Make batches, longest first, in which padding is at most a third of the work or is little anyway."""
    batches: list[list[tuple[list[int], int]]] = []
    for reply in sorted(replies, key=lambda reply: -len(reply[0])):
        if not batches or len(batches[-1][0][0]) > max(64, 1.5 * len(reply[0])):
            batches.append([])
        batches[-1].append(reply)
    return batches
