"""The attention of one new token in each sequence to its pages, in plain operations that any device has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from miles_bundled_torch.attention import as_mask, attend, hidden_keys
from miles_bundled_torch.family import Attention
from miles_bundled_torch.kv_cache import SCRATCH, PagePool, Past
from miles_bundled_torch.prefix_tree import common_length
from miles_core import Numerics

# The bytes of keys that are copied out for one call. On a CPU the copy should stay in its cache.
GATHERED_BYTES = {"cpu": 1 << 22, "cuda": 1 << 28}
# Bundles share a call while they have this share of the pages of its largest.
_ALIKE = 0.85
_EVERYONE, _NOBODY = -1, -2


class Rows(NamedTuple):
    """These tensors describe the sequences of a decode pass. A recorded pass reads nothing else of them."""

    tokens: Tensor
    positions: Tensor
    shifts: Tensor
    states: Tensor
    table: Tensor
    """It is [sequence, page], padded with the scratch page."""

    @classmethod
    def of(cls, pasts: Sequence[Past], tokens: Sequence[int], count: int, width: int) -> "Rows":
        """Make them on the host, padded to that many sequences and pages."""
        padding = [0] * (count - len(pasts))
        columns = tokens, *([getattr(past, name) for past in pasts] for name in ("length", "shift", "state"))
        table = [past.pages + [SCRATCH] * (width - len(past.pages)) for past in pasts]
        token_ids, positions, shifts, states = torch.tensor([[*column, *padding] for column in columns])
        return cls(token_ids, positions, shifts, states, torch.tensor(table + [[SCRATCH] * width] * len(padding)))


class Reader:
    """A reader serves the layers of one pass. This one copies out every row's whole table, so its shapes are fixed."""

    def __init__(self, rows: Rows, pasts: Sequence[Past], pool: PagePool, numerics: Numerics | None = None) -> None:
        self._rows, self._pasts, self._pool, self._numerics = rows, pasts, pool, numerics
        self._plans: dict[int | None, Any] = {}
        """It holds what the layers of each window share."""

    @property
    def tokens_read(self) -> int:
        """A layer that sees the most has read this many positions."""
        return self._rows.table.numel() * self._pool.page_size

    def __call__(self, attention: Attention, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Map [sequence, head, width] to the same, given the layer's planes."""
        table, outputs = self._rows.table, []
        size = max(1, GATHERED_BYTES[query.device.type] // (table.shape[1] * keys[0].nbytes))
        known = torch.arange(table.shape[1] * keys.shape[1], device=query.device)
        for own, pages, positions in zip(*(t.split(size) for t in (query, table, self._rows.positions)), strict=True):
            seen = own[:, :, None], _gathered(keys, pages), _gathered(values, pages)
            if self._numerics:
                outputs.append(self._numerics.attention(*seen, positions[:, None], attention.scale))
            else:
                mask = as_mask(hidden_keys(positions, known, attention.window), query.dtype)
                outputs.append(attend(attention, *seen, mask[:, None, None]))
        return torch.cat(outputs)[:, :, 0]


def _gathered(plane: Tensor, pages: Tensor) -> Tensor:
    """Return [sequence, head, position, width]."""
    return plane.index_select(0, pages.flatten()).view(len(pages), -1, *plane.shape[2:]).transpose(1, 2)


@dataclass
class _Bundle:
    """These sequences attend together to all their pages, under a mask, so that shared ones are read once."""

    members: list[int]
    pages: list[tuple[int, int, int]]
    """Each comes with its first position, and the member that sees it."""


class BundledReader(Reader):
    """It plans each pass on the host, and reads only the pages in use and in the window."""

    @property
    def tokens_read(self) -> int:
        plans = (sum(pages.numel() for _, pages, _ in calls) for calls, _ in self._plans.values())
        return max(plans, default=0) * self._pool.page_size

    def __call__(self, attention: Attention, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if attention.window not in self._plans:
            self._plans[attention.window] = self._plan(attention.window, query.dtype)
        (calls, places), outputs = self._plans[attention.window], []
        for members, pages, mask in calls:
            own = query.index_select(0, members.flatten()).view(*members.shape, *query.shape[1:]).transpose(1, 2)
            output = attend(attention, own, _gathered(keys, pages), _gathered(values, pages), mask)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, places)

    def _plan(self, window: int | None, dtype: torch.dtype) -> tuple[list[tuple[Tensor, Tensor, Tensor]], Tensor]:
        """Return each call's sequences, pages and mask, and each sequence's place among the calls' outputs."""
        calls, order, tensor = [], list[int](), self._rows.positions.new_tensor
        within = torch.arange(self._pool.page_size, device=self._rows.positions.device)
        for call in _calls(self._pasts, self._pool, window):
            most, width = max(len(own.members) for own in call), len(call[0].pages)
            order += [row for own in call for row in own.members + [_NOBODY] * (most - len(own.members))]
            members = tensor(order[-most * len(call) :]).view(-1, most).clamp_(min=0)
            padded = [own.pages + [(SCRATCH, 0, _NOBODY)] * (width - len(own.pages)) for own in call]
            pages, firsts, owners = tensor(padded).unbind(2)
            known = (firsts[:, None, :, None] + within).flatten(2)
            is_foreign = (owners[:, None] != members[:, :, None]) & (owners[:, None] != _EVERYONE)
            is_hidden = hidden_keys(self._rows.positions[members], known, window)
            is_hidden |= is_foreign.repeat_interleave(len(within), 2)
            calls.append((members, pages.contiguous(), as_mask(is_hidden, dtype)[:, None]))
        places = {row: place for place, row in enumerate(order)}
        return calls, tensor([places[row] for row in range(len(self._pasts))])


def _bundles(pasts: Sequence[Past], size: int, window: int | None) -> Iterator[_Bundle]:
    by_start: dict[tuple[int, int], list[int]] = {}
    for row, past in enumerate(pasts):
        first = max(0, past.length - window + 1) // size if window else 0
        by_start.setdefault((first, past.pages[first]), []).append(row)

    def pages(row: int, start: int, stop: int | None, owner: int) -> list[tuple[int, int, int]]:
        return [(page, place * size, owner) for place, page in enumerate(pasts[row].pages[start:stop], start)]

    for (first, _), rows in by_start.items():
        shared = min((common_length(pasts[rows[0]].pages, pasts[row].pages) for row in rows[1:]), default=first)
        apart = sum(len(pasts[row].pages) - first for row in rows)
        # Each member computes on the pages of the others too, which pays only while most is shared.
        if 2 * (len(rows) - 1) * (shared - first) >= apart:
            own = [page for row in rows for page in pages(row, shared, None, row)]
            yield _Bundle(rows, pages(rows[0], first, shared, _EVERYONE) + own)
        else:
            yield from (_Bundle([row], pages(row, first, None, _EVERYONE)) for row in rows)


def _calls(pasts: Sequence[Past], pool: PagePool, window: int | None) -> list[list[_Bundle]]:
    """Divide the bundles among calls, each with its largest first."""
    plane = next(iter(pool.planes.values()), None)
    most_pages = GATHERED_BYTES["cpu"] // plane[0].nbytes if plane is not None else 0
    calls: list[list[_Bundle]] = []
    for own in sorted(_bundles(pasts, pool.page_size, window), key=lambda own: (len(own.members) > 1, -len(own.pages))):
        width = len(calls[-1][0].pages) if calls else 0
        if _ALIKE * width <= len(own.pages) <= width and width * (len(calls[-1]) + 1) <= most_pages:
            calls[-1].append(own)
        else:
            calls.append([own])
    return calls
