"""The transport `disk-delta`. SGLang cannot apply a delta, so the driver patches a copy that the servers then read.

A delta has a file per bucket. For each tensor it holds `whole/NAME`, or else `at/NAME` and `to/NAME`: the flat
positions whose bits changed, and their new values. Its metadata has the CRC-32 of each tensor as it must come out.
"""

import asyncio
import uuid
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from miles_core import Engine, MilesError, RunContext, Weights
from miles_plugin_sglang.layout import Layout
from miles_plugin_sglang.sending import Bucket, buckets, on_the_host, shard_in
from miles_plugin_sglang.settings import TransferSettings
from miles_plugin_sglang.transports.base import Scratch, sglang

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# In the trainer's process: the buckets as they were last sent, under the name of that delta.
_last_sent: dict[str, dict[int, Bucket]] = {}


class DiskDelta:
    def __init__(self, settings: TransferSettings, context: RunContext) -> None:
        self._limit = settings.buffer_size
        self._delta = Scratch(settings.disk_dir, "--update-weight-disk-dir", context.folder)
        self._copy = Scratch(settings.local_dir, "--update-weight-local-checkpoint-dir", context.folder)
        self._applied, self._sent_bytes = "", 0

    async def __call__(self, weights: Weights, engine: Engine) -> Collection[str]:
        target, name = sglang(engine), uuid.uuid4().hex
        if await weights.send_adapter(target):
            return weights.names
        base, self._applied = self._applied, ""
        try:
            count = await weights.send(partial(write_delta, self._delta.path, target.layout, self._limit, base, name))
            self._sent_bytes = await asyncio.to_thread(apply_delta, self._delta.path, count, self._copy.path)
        finally:
            self._delta.remove()
        self._applied = name
        await target.take_folder(self._copy.path)
        return weights.names

    def step_metrics(self) -> dict[str, float]:
        return {"weights/delta_bytes": self._sent_bytes}

    def close(self) -> None:
        _last_sent.pop(self._applied, None)
        self._copy.remove()


def write_delta(
    folder: Path, layout: Layout, limit: int, base: str, name: str, tensors: Iterator[tuple[str, Tensor]]
) -> int:
    """Write the files and return their number. A process that did not send the delta `base` writes every tensor."""
    before, now = _last_sent.pop(base, {}), {}
    _last_sent.clear()
    for number, bucket in enumerate(buckets(tensors, layout, limit)):
        old, now[number] = before.pop(number, {}), on_the_host(bucket)
        entries: Bucket = {}
        for key, tensor in now[number].items():
            entries |= _changes(key, old.get(key), tensor)
        save_file(entries, shard_in(folder, number), {key: _checksum(tensor) for key, tensor in now[number].items()})
    _last_sent[name] = now
    return len(now)


def _changes(name: str, old: Tensor | None, new: Tensor) -> Bucket:
    if old is not None and (old.dtype, old.shape) == (new.dtype, new.shape):
        changed, index = _bits(old) != _bits(new), torch.int32 if new.numel() < 2**31 else torch.int64
        if int(changed.count_nonzero()) * (index.itemsize + new.itemsize) < new.nbytes:
            positions = changed.nonzero().flatten()
            return {f"at/{name}": positions.to(index), f"to/{name}": _bits(new)[positions]}
    return {f"whole/{name}": new}


def apply_delta(delta: Path, count: int, copy: Path) -> int:
    """Apply the delta, and return its size in bytes."""
    shards = [shard_in(copy, number) for number in range(count)]
    for number, shard in enumerate(shards):
        old, new = load_file(shard) if shard.exists() else {}, {}
        with safe_open(shard_in(delta, number), "pt") as file:
            entries = set(file.keys())
            for name, checksum in file.metadata().items():
                if f"whole/{name}" in entries:
                    new[name] = file.get_tensor(f"whole/{name}")
                elif name in old:
                    new[name] = old[name].clone()
                    _bits(new[name])[file.get_tensor(f"at/{name}").long()] = file.get_tensor(f"to/{name}")
                if name not in new or _checksum(new[name]) != checksum:
                    raise MilesError(f"{name} is not the trainer's after its delta. Did something change {copy}?")
        # Beside it first, as the old one is still mapped.
        save_file(new, shard.with_suffix(".new"))
        shard.with_suffix(".new").replace(shard)
    for unused in set(copy.iterdir()) - set(shards):
        unused.unlink()
    return sum(shard_in(delta, number).stat().st_size for number in range(count))


def _bits(tensor: Tensor) -> Tensor:
    """View the tensor as integers, which tell 0 from -0 and find NaN equal to itself."""
    return tensor.view(-1).view(_INTEGERS[tensor.itemsize])


def _checksum(tensor: Tensor) -> str:
    return str(zlib.crc32(_bits(tensor).numpy().data))
