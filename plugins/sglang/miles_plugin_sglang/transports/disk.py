"""The transport `disk`: the trainer writes all weights, and the servers read them."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from miles_core import Engine, RunContext, Weights
from miles_plugin_sglang.layout import Layout
from miles_plugin_sglang.sending import buckets, on_the_host, shard_in
from miles_plugin_sglang.settings import TransferSettings
from miles_plugin_sglang.transports.base import Scratch, sglang


class Disk:
    def __init__(self, settings: TransferSettings, context: RunContext) -> None:
        self._limit = settings.buffer_size
        self._scratch = Scratch(settings.disk_dir, "--update-weight-disk-dir", context.folder)

    async def __call__(self, weights: Weights, engine: Engine) -> Collection[str]:
        target = sglang(engine)
        if await weights.send_adapter(target):
            return weights.names
        # A new folder each time, so that no cache of a network file system can serve an older version.
        try:
            await weights.send(partial(_write, self._scratch.path, target.layout, self._limit))
            await target.take_folder(self._scratch.path)
        finally:
            self._scratch.remove()
        return weights.names


def _write(folder: Path, layout: Layout, limit: int, tensors: Iterator[tuple[str, Tensor]]) -> None:
    for number, bucket in enumerate(buckets(tensors, layout, limit)):
        save_file(on_the_host(bucket), shard_in(folder, number))
