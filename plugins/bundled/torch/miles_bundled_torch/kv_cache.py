"""What the running sequences remember: each attention layer's keys and values, and each recurrent layer's state."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

_CACHE_GROWTH = 64


@dataclass
class Past:
    """It is what one sequence remembers, apart from any slot."""

    length: int
    planes: list[Tensor]
    """Each is [plane, head, position, width], as the layout orders them."""
    states: dict[Hashable, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.planes, *self.states.values()))


class Layout:
    """A plane is anything with a row per position: a layer's keys, its values, or the routes.

    Planes of one shape and type share a tensor, so that a sequence is copied in a few operations.
    """

    def __init__(self, planes: dict[Hashable, Tensor]) -> None:
        """Each example is [head, position, width]."""
        by_shape: dict[tuple[int, int, torch.dtype], list[Hashable]] = {}
        for name, plane in planes.items():
            by_shape.setdefault((plane.shape[0], plane.shape[2], plane.dtype), []).append(name)
        self._groups = list(by_shape.values())
        self.places = {name: (i, j) for i, names in enumerate(self._groups) for j, name in enumerate(names)}

    def stacked(self, planes: dict[Hashable, Tensor]) -> list[Tensor]:
        return [torch.stack([planes[name] for name in names]) for names in self._groups]


class KvCache:
    """It keeps sequences in numbered slots. `remove` moves the last one into the gap."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.planes: list[Tensor] = []
        """Each is [slot, plane, head, position, width]."""
        self.states: dict[Hashable, Tensor] = {}
        self.capacity = 0, 0
        """It has room for this many slots and positions."""

    def add(self, past: Past) -> None:
        for own, plane in zip(self.planes, past.planes, strict=True):
            own[len(self.lengths), :, :, : past.length] = plane
        for name, state in past.states.items():
            self.states[name][len(self.lengths)] = state
        self.lengths.append(past.length)

    def view(self, slot: int) -> Past:
        length = self.lengths[slot]
        planes = [own[slot, :, :, :length] for own in self.planes]
        return Past(length, planes, {name: own[slot] for name, own in self.states.items()})

    def copy(self, slot: int) -> Past:
        past = self.view(slot)
        return Past(past.length, [own.clone() for own in past.planes], {k: v.clone() for k, v in past.states.items()})

    def remove(self, slot: int) -> None:
        last, later = self.view(len(self.lengths) - 1), self.lengths[slot + 1 : -1]
        is_last, self.lengths = slot == len(self.lengths) - 1, self.lengths[:slot]
        if not is_last:
            self.add(last)
            self.lengths += later

    def needs(self, slots: int, length: int) -> tuple[int, int] | None:
        """Return the size to grow to, if any. It grows as needed, as most responses end long before their cap."""
        if slots <= self.capacity[0] and length <= self.capacity[1]:
            return None
        length = max([length, *self.lengths])
        return slots, length + max(_CACHE_GROWTH, length // 8)

    def resize(self, slots: int, length: int, like: Past) -> None:
        count, used, planes = len(self.lengths), max(self.lengths, default=0), self.planes
        # Zeros, since a masked position must still be finite.
        self.planes = [own.new_zeros(slots, *own.shape[:2], length, own.shape[3]) for own in like.planes]
        for new, old in zip(self.planes, planes, strict=False):
            new[:count, :, :, :used] = old[:count, :, :, :used]
        if slots != self.capacity[0]:
            states, self.states = self.states, {k: own.new_zeros(slots, *own.shape) for k, own in like.states.items()}
            for name, old in states.items():
                self.states[name][:count] = old[:count]
        self.capacity = slots, length
