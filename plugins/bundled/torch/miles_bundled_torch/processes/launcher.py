"""The launcher `local`: the trainer's ranks on this machine."""

import asyncio
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from miles_bundled_torch.in_process import InProcessWorker, compute
from miles_bundled_torch.processes.child import ChildProcess
from miles_core import Config, InputError, Rank, RunContext, WorkerHandle, capabilities, setting


@dataclass(frozen=True)
class LocalSettings:
    """The launcher `local`."""

    section: ClassVar[str] = "local"
    own_process: bool = setting(
        False,
        "Give even a single rank a process, so that it can be restarted. fsdp and megatron default to it.",
        flag="--trainer-own-process",
    )


class RankProcess(WorkerHandle, capabilities.RestartableWorker):
    def __init__(self, threads: int) -> None:
        self._process = ChildProcess(f"{__package__}.rank", environment={"OMP_NUM_THREADS": str(threads)})

    async def build(self, build: Callable[[Rank], Any], rank: Rank) -> None:
        await self._process.connect()
        await self._process.call("build", sys.path, pickle.dumps((build, rank)))

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await self._process.call("call", pickle.dumps((function, arguments)))

    async def end(self) -> None:
        await self._process.end()


class LocalLauncher:
    def __init__(self, settings: LocalSettings, context: RunContext) -> None:
        self._config, self._count = context.config, context.config.train.rank_count
        self._in_this_process = self._count == 1 and not settings.own_process
        self._processes: list[RankProcess] = []

    async def launch(self, build: Callable[[Rank], Any]) -> Sequence[WorkerHandle]:
        gpus = _gpus(self._config)
        ranks = [Rank(index, self._count, gpus=tuple(gpus[index : index + 1])) for index in range(self._count)]
        if self._in_this_process:
            return [InProcessWorker(await compute(build, ranks[0]))]
        await self.close()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._processes = [RankProcess(max(1, cores // self._count)) for _ in ranks]
        building = (process.build(build, rank) for process, rank in zip(self._processes, ranks, strict=True))
        for error in filter(None, await asyncio.gather(*building, return_exceptions=True)):
            raise error
        return self._processes

    async def close(self) -> None:
        await asyncio.gather(*(process.end() for process in self._processes))


def _gpus(config: Config) -> range:
    import torch

    from miles_bundled_torch.placement import choose_device

    if (device := choose_device(config)).type == "cpu":
        return range(0)
    gpus = range(first := device.index or 0, first + config.train.rank_count)
    if gpus.stop > torch.cuda.device_count():
        raise InputError(f"--actor-num-gpus-per-node is {len(gpus)}, but torch sees {torch.cuda.device_count()} GPUs.")
    return gpus
