"""The memory through which weights pass from the driver to the engine's process."""

import mmap
import os
import tempfile
from collections.abc import Iterable, Mapping
from typing import BinaryIO

import torch
from torch import Tensor

Layout = dict[str, tuple[int, torch.dtype, tuple[int, ...]]]
"""It holds each tensor's offset, type and shape."""
_ALIGNMENT = 64


def views(descriptor: int, layout: Layout) -> dict[str, Tensor]:
    memory = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
    return {
        name: memory[offset : offset + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)
        for name, (offset, dtype, shape) in layout.items()
    }


def _nameless_file() -> BinaryIO:
    return os.fdopen(os.memfd_create("weights"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


class SharedWeights:
    """This is the last published weights, in a file without a name, so that a kill leaves nothing behind."""

    def __init__(self) -> None:
        self._file = _nameless_file()
        self.descriptor = self._file.fileno()
        self._layout: Layout = {}
        self._views: dict[str, Tensor] = {}
        self._size = 0

    def store(self, tensors: Mapping[str, Tensor]) -> None:
        size = self._size
        for name, tensor in tensors.items():
            if self._layout.get(name, (0,))[1:] != (tensor.dtype, tuple(tensor.shape)):
                self._layout[name] = self._size, tensor.dtype, tuple(tensor.shape)
                self._size += tensor.nbytes + _ALIGNMENT - tensor.nbytes % _ALIGNMENT
        if self._size != size:
            os.ftruncate(self.descriptor, self._size)
            self._views = views(self.descriptor, self._layout)
        for name, tensor in tensors.items():
            self._views[name].copy_(tensor.detach())

    def layout(self, names: Iterable[str] | None = None) -> Layout:
        return {name: self._layout[name] for name in (self._layout if names is None else names)}

    def close(self) -> None:
        self._views = {}
        self._file.close()
