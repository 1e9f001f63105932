"""The KV cache: one pool of pages for keys and values, and of rows for the states of recurrent layers."""

import heapq
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

# FlashAttention takes pages of a multiple of 256 tokens.
PAGE_SIZE = {"cpu": 8, "cuda": 256}
SCRATCH = 0
"""Padding reads and writes this page and this state row, which no sequence is given."""


@dataclass(eq=False)
class Past:
    """It is what one sequence remembers: its first `length` positions fill its pages in order."""

    pages: list[int]
    state: int
    length: int = 0
    shift: int = 0
    """The next token's rotary position exceeds its index by this. An image can make it negative."""


@dataclass(frozen=True)
class Layout:
    """A plane is anything with a row per position: a layer's keys, its values, or the routes."""

    planes: dict[Hashable, Tensor]
    """It holds one position's [head, width] of each."""
    states: dict[Hashable, Tensor]

    @property
    def token_bytes(self) -> int:
        return sum(own.nbytes for own in self.planes.values())

    @property
    def state_bytes(self) -> int:
        return sum(own.nbytes for own in self.states.values())


class _Numbers:
    """It hands out the lowest that is free, so that on a CPU the rest of the pool is never touched."""

    def __init__(self, count: int) -> None:
        self.free, self._next, self._returned = count, SCRATCH + 1, list[int]()

    def take(self) -> int:
        assert self.free > 0
        self.free -= 1
        if self._returned:
            return heapq.heappop(self._returned)
        self._next += 1
        return self._next - 1

    def give_back(self, number: int) -> None:
        self.free += 1
        heapq.heappush(self._returned, number)


class PagePool:
    """It is allocated once and never grows. A full page can belong to several sequences."""

    def __init__(self, layout: Layout, pages: int, states: int, device: torch.device) -> None:
        self.page_size, self.page_count, self._device = PAGE_SIZE[device.type], pages, device
        self._pages, self._rows, self._owners = _Numbers(pages), _Numbers(states), Counter[int]()
        self._unwiped = [SCRATCH]
        # Planes of one shape and type share a tensor, so that a page is copied in a few operations.
        alike: dict[tuple[torch.Size, torch.dtype], list[Hashable]] = {}
        for name, own in layout.planes.items():
            alike.setdefault((own.shape, own.dtype), []).append(name)
        self._groups = [
            torch.empty(len(names), pages + 1, self.page_size, *shape, dtype=dtype, device=device)
            for (shape, dtype), names in alike.items()
        ]
        pairs = zip(alike.values(), self._groups, strict=True)
        self.planes = {name: group[place] for names, group in pairs for place, name in enumerate(names)}
        """Each is [page, position, head, width]."""
        self.rows = {name: plane.flatten(0, 1) for name, plane in self.planes.items()}
        """These are the same, by `places`."""
        self.states = {name: own.new_empty(states + 1, *own.shape) for name, own in layout.states.items()}
        for own in self.states.values():
            own[SCRATCH].zero_()

    @property
    def nbytes(self) -> int:
        return sum(own.nbytes for own in (*self._groups, *self.states.values()))

    def has(self, pages: int, states: int = 0) -> bool:
        return pages <= self._pages.free and states <= self._rows.free

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def new(self, length: int, start: Past | None = None, known: int = 0) -> Past:
        """Make room for that many positions, sharing the pages that the first `known` of `start` fill."""
        past = Past(start.pages[: known // self.page_size] if start else [], self._rows.take())
        self._owners.update(past.pages)
        self.grow(past, length)
        return past

    def grow(self, past: Past, length: int) -> None:
        while len(past.pages) * self.page_size < length:
            past.pages.append(page := self._pages.take())
            self._owners[page] = 1
            self._unwiped.append(page)

    def release(self, past: Past) -> None:
        self._rows.give_back(past.state)
        for page in past.pages:
            self._owners[page] -= 1
            if not self._owners[page]:
                self._pages.give_back(page)

    def wipe_new_pages(self) -> None:
        """Call it before any use of the planes, since a masked position must still be finite."""
        if self._unwiped:
            pages, self._unwiped = self._tensor(self._unwiped), []
            for group in self._groups:
                group.index_fill_(1, pages, 0)

    def branch(self, start: Past, past: Past) -> None:
        """Give a past that was made on `start` the rest of it: its last page, if that is not full, and its state."""
        self.wipe_new_pages()
        (last, used), past.length = divmod(start.length, self.page_size), start.length
        past.shift = start.shift
        for group in self._groups if used else ():
            group[:, past.pages[last], :used] = group[:, start.pages[last], :used]
        for own in self.states.values():
            own[past.state] = own[start.state]

    def places(self, past: Past, start: int, stop: int) -> Tensor:
        """Return where these positions are in `rows`."""
        positions = torch.arange(start, stop, device=self._device)
        return self._tensor(past.pages)[positions // self.page_size] * self.page_size + positions % self.page_size

    def _tensor(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self._device)
