"""The engine `diffusion`: it gathers each group's requests into a batch, and takes new weights between batches."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from miles_bundled_torch.in_process import compute
from miles_bundled_torch.placement import choose_dtype, choose_threads, return_cached_memory
from torch import Tensor

from miles_core import Engine, Generation, InputError, MilesError, RunContext, capabilities
from miles_plugin_diffusion.adapter import add_adapter
from miles_plugin_diffusion.drawing import HOST, Painter
from miles_plugin_diffusion.kind import DiffusionModel
from miles_plugin_diffusion.memory import Estimate, engine_device
from miles_plugin_diffusion.messages import ImageRequest, Job
from miles_plugin_diffusion.settings import EngineSettings

# A group's episodes start in one turn of the event loop, and reach the engine within this many of each other.
_QUIET_TURNS = 4


@dataclasses.dataclass(frozen=True)
class _Waiting:
    seed: int
    reply: asyncio.Future[Generation]


class DiffusionEngine(Engine, capabilities.AdapterEngine, capabilities.OffloadingEngine, capabilities.StreamingEngine):
    def __init__(self, settings: EngineSettings, context: RunContext) -> None:
        self._settings, self._config, self._records = settings, context.config, sorted(context.records)
        self._kind: DiffusionModel = context.built("model")[0]
        self._device, self._dtype = engine_device(context.config), choose_dtype(context.config)
        if not context.for_evaluation:
            Estimate.of(self._kind, context).check()
        self._waiting: dict[Job, list[_Waiting]] = {}
        self._server: asyncio.Task[None] | None = None
        self._version, self._is_paused, self._has_adapter = 0, False, False

    async def start(self) -> None:
        await compute(torch.set_num_threads, choose_threads(self._config, "engine"))
        self._painter = await compute(Painter, self._kind, self._device, self._dtype, self._settings.offload_encoders)

    async def generate(self, request: Any) -> Generation:
        if not isinstance(request, ImageRequest):
            raise InputError("The engine diffusion draws images, but an episode asked it for something else.")
        waiting = _Waiting(request.seed, asyncio.get_running_loop().create_future())
        self._waiting.setdefault(request.job, []).append(waiting)
        self._wake()
        return await waiting.reply

    def _wake(self) -> None:
        if self._server is None or self._server.done():
            self._server = asyncio.ensure_future(self._serve())

    async def _serve(self) -> None:
        while self._waiting and not self._is_paused:
            job = max(self._waiting, key=lambda own: own.is_probe)
            # Turns of the loop, not seconds, so that a batch never depends on the clock.
            known = 0
            while known < (known := len(self._waiting[job])):
                for _ in range(_QUIET_TURNS):
                    await asyncio.sleep(0)
            if batch := [own for own in self._waiting.pop(job) if not own.reply.done()]:
                await self._answer(job, batch)

    async def _answer(self, job: Job, batch: list[_Waiting]) -> None:
        seeds, upcoming = [own.seed for own in batch], [own.prompt for own in self._waiting]
        try:
            replies = await compute(self._painter.draw, job, seeds, self._version, self._records, upcoming)
        except Exception as error:
            for own in (own for own in batch if not own.reply.done()):
                own.reply.set_exception(error)
            return
        for own, reply in zip(batch, replies, strict=True):
            if not own.reply.done():
                own.reply.set_result(reply)

    async def pause(self) -> None:
        """The running batch is finished, so that an image has one version."""
        self._is_paused = True
        if self._server is not None:
            await asyncio.shield(self._server)

    async def resume(self, version: int) -> None:
        self._version, self._is_paused = version, False
        self._wake()

    async def load_weights(self, tensors: Mapping[str, Tensor]) -> list[str]:
        return await compute(self._copy, tensors)

    async def load_some_weights(self, tensors: Mapping[str, Tensor]) -> list[str]:
        return await self.load_weights(tensors)

    def _copy(self, tensors: Mapping[str, Tensor]) -> list[str]:
        own = {
            name.replace(".default.", "."): weight for name, weight in self._painter.transformer.state_dict().items()
        }
        names = [name for name in tensors if name in own]
        for name in names:
            own[name].copy_(tensors[name])
        return names

    async def load_adapter(self, tensors: Mapping[str, Tensor]) -> bool:
        if not self._has_adapter:
            await compute(self._add_adapter)
        for name in tensors.keys() - await self.load_weights(tensors):
            raise MilesError(f"it has no place for the adapter's {name}.")
        return True

    def _add_adapter(self) -> None:
        transformer = self._painter.transformer
        # The factors come with the scale in them.
        add_adapter(transformer, self._kind.family, self._config, alpha=self._config.lora.rank)
        for weight in transformer.parameters():
            if weight.requires_grad:
                weight.data = weight.data.to(self._dtype)
        self._has_adapter = True

    async def offload(self) -> None:
        await compute(self._painter.move, HOST)
        return_cached_memory(self._device)

    async def onload(self) -> None:
        await compute(self._painter.move, self._device)

    async def close(self) -> None:
        self._waiting = {job: [] for job in self._waiting}
        await self.pause()
        vars(self).pop("_painter", None)
