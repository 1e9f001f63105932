"""Micro-batches: sequences end to end, of which each context-parallel rank holds a part."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from miles_bundled_torch.routes import routes_of
from torch import Tensor

from miles_core import TrainingSequence, balanced


def _length(sequence: TrainingSequence) -> int:
    """The last token predicts nothing."""
    return len(sequence.prompt_ids) + len(sequence.response_ids) - 1


def micro_batches(
    sequences: list[TrainingSequence], replica: int, replicas: int, max_tokens: int, max_sequences: int | None
) -> list[list[int]]:
    """This replica's indices. All get as many micro-batches, if empty ones, since they exchange experts' tokens."""
    plans = []
    for part in balanced(sequences, replicas):
        batches: list[list[int]] = []
        sizes: list[int] = []
        for index in sorted(part, key=lambda index: -_length(sequences[index])):
            length = _length(sequences[index])
            fitting = (i for i, size in enumerate(sizes) if size + length <= max_tokens)
            place = next((i for i in fitting if len(batches[i]) != max_sequences), len(batches))
            if place == len(batches):
                batches.append([])
                sizes.append(0)
            batches[place].append(index)
            sizes[place] += length
        plans.append(batches)
    return plans[replica] + [[]] * (max(1, *map(len, plans)) - len(plans[replica]))


def context_positions(length: int, rank: int, ranks: int) -> Tensor:
    """A rank has an early piece of each sequence and a late one, so that all attend to as much."""
    if ranks == 1:
        return torch.arange(length)
    return torch.arange(length).view(2 * ranks, -1)[[rank, -1 - rank]].flatten()


@dataclass(frozen=True)
class Packed:
    tokens: Tensor
    """These are this rank's."""
    is_real: Tensor
    """It marks the tokens that are no padding."""
    routes: Tensor | None
    edges: list[int]
    """These are the edges of the whole sequences, with their padding."""
    rows: Tensor
    """These entries of `tokens` predict a trained token."""
    targets: Tensor
    places: Tensor
    """These are the places of the predicted tokens among those of all the responses."""


def pack(
    sequences: list[TrainingSequence],
    rank: int,
    ranks: int,
    tensor_ranks: int,
    route_shape: tuple[int, ...] | None = None,
) -> Packed:
    """Padding goes at a sequence's end, where no real token attends to it."""
    unit = 1 if ranks == 1 else 2 * ranks
    lengths = [length + -length % unit for length in map(_length, sequences)] or [unit]
    lengths[-1] += -sum(lengths) % (unit * tensor_ranks)
    edges = list(accumulate(lengths, initial=0))
    tokens, targets, places = torch.zeros(3, edges[-1], dtype=torch.int64)
    (is_trained, is_real), done = torch.zeros(2, edges[-1], dtype=torch.bool), 0
    routes = None if route_shape is None else torch.full((edges[-1], *route_shape), -1, dtype=torch.int16)
    for start, sequence in zip(edges, sequences, strict=False):
        end, count = start + _length(sequence), len(sequence.response_ids)
        tokens[start:end] = torch.tensor((sequence.prompt_ids + sequence.response_ids)[:-1])
        is_real[start:end] = True
        if routes is not None:
            routes[start:end] = routes_of(sequence, routes.shape[1:])
        predicting = slice(end - count, end)
        targets[predicting], is_trained[predicting] = torch.tensor(sequence.response_ids), sequence.mask
        places[predicting] = torch.arange(done, done := done + count)
    own = torch.cat([start + context_positions(n, rank, ranks) for start, n in zip(edges, lengths, strict=False)])
    rows = is_trained[own].nonzero()[:, 0]
    routes = None if routes is None else routes[own]
    return Packed(tokens[own], is_real[own], routes, edges, rows, targets[own][rows], places[own][rows])
