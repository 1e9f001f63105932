"""The built-in engine: requests join and leave one running batch, between tokens."""

import asyncio
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from miles_bundled_torch import colocation
from miles_bundled_torch.comparison import choose_path, heeds_padding
from miles_bundled_torch.cuda_checks import decoder_on_cuda
from miles_bundled_torch.decoders import PagedDecoder
from miles_bundled_torch.engine_weights import EngineWeights
from miles_bundled_torch.in_process import compute
from miles_bundled_torch.jobs import Job, Scheduler
from miles_bundled_torch.memory.fitting import check_fit, pool_budget
from miles_bundled_torch.models import CausalModel
from miles_bundled_torch.padded_decoder import PaddedDecoder
from miles_bundled_torch.padded_scheduler import PaddedScheduler
from miles_bundled_torch.placement import choose_device, choose_dtype
from miles_bundled_torch.recorded_decoder import RecordedDecoder
from miles_bundled_torch.scheduler import PagedScheduler
from miles_bundled_torch.settings import ROUTES, EngineSettings
from miles_bundled_torch.tracing import tracing
from miles_core import (
    Engine,
    Generation,
    GenerationRequest,
    InputError,
    MilesError,
    RunContext,
    capabilities,
    prefix_key,
)

# Turns of the event loop without a new request, after which the batch is taken as complete.
_QUIET_TURNS = 8


class TorchEngine(
    Engine,
    capabilities.AdapterEngine,
    capabilities.CheckingEngine,
    capabilities.StreamingEngine,
    capabilities.TracingEngine,
    capabilities.TurnTakingEngine,
):
    def __init__(self, settings: EngineSettings, context: RunContext) -> None:
        self._settings, self._config, self._info, self._context = settings, context.config, context.model, context
        self._records_routes, self._device = ROUTES in context.records, choose_device(context.config, "engine")
        self._keeps_across_updates = context.config.weights.pause_mode == "in_place"
        self.takes_turns = colocation.takes_turns(context.config) and not context.for_evaluation
        self._replies: dict[Job, asyncio.Future[Generation]] = {}
        self._arrived: list[Job] = []
        self._serving: asyncio.Task[None] | None = None
        self._paused = False

    async def start(self) -> None:
        await compute(self._load)

    def _load(self) -> None:
        config, context = self._config, self._context
        assert config.model.path is not None
        check_fit(context, "engine", context.trainer_inputs)
        lent = colocation.lent_weights(config) if self.takes_turns else {}
        self._model = CausalModel(
            config.model.path, context, choose_dtype(config), context.numerics, "engine", lent=lent
        )
        choose_path(self._model, "engine", config.rollout.max_context_len)
        self._model.tower.share_features()
        self._weights, self._scheduler = EngineWeights(self._model), self._new_scheduler()

    @torch.inference_mode()
    def _new_scheduler(self) -> Scheduler:
        model, routes, most = self._model, self._records_routes, self._settings.max_running_requests
        if routes and not model.routers:
            raise InputError(f"The record {ROUTES} is asked for, but no router is found in the model {model.path}.")
        budget = pool_budget(self._context)
        if not model.packing:
            return PaddedScheduler(PaddedDecoder(model, heeds_padding(model), routes), self._info, most, budget)
        if self._device.type == "cuda":
            return PagedScheduler(decoder_on_cuda(model, routes, self._settings.cuda_graphs), self._info, most, budget)
        return PagedScheduler(PagedDecoder(model, routes), self._info, most, budget)

    def step_metrics(self) -> dict[str, float]:
        if not isinstance(scheduler := getattr(self, "_scheduler", None), PagedScheduler):
            return {}
        counts, decoder = scheduler.counts, scheduler.decoder
        metrics: dict[str, float] = {f"perf/{name}": counts[name] for name in ("decode_passes", "retractions")}
        if counts["tokens_needed"] and decoder.layers:
            metrics["perf/kv_read_ratio"] = decoder.tokens_read / counts["tokens_needed"]
        if isinstance(decoder, RecordedDecoder):
            metrics["perf/compile_seconds"], decoder.recording_seconds = decoder.recording_seconds, 0.0
        counts.clear()
        decoder.tokens_read = 0
        return metrics

    async def generate(self, request: GenerationRequest) -> Generation:
        if self._paused:
            return Generation([], [], "interrupted")
        self._arrived.append(job := Job(request, tuple(prefix_key(request.token_ids, request.attachments))))
        self._replies[job] = asyncio.get_running_loop().create_future()
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await self._replies[job]

    async def pause(self) -> None:
        self._paused = True
        if self._serving is not None:
            await asyncio.shield(self._serving)
        if self.takes_turns and hasattr(self, "_scheduler"):
            await compute(self._scheduler.release)

    async def resume(self, version: int) -> None:
        self._paused = False

    async def close(self) -> None:
        self.takes_turns = False
        await self.pause()
        if self._context.for_evaluation and hasattr(self, "_scheduler"):
            await compute(self._unload)

    def _unload(self) -> None:
        """The run goes on and needs the memory, which a model's circular references would keep for long."""
        for parameter in self._model.module.parameters():
            parameter.data = parameter.new_empty(0)
        self._scheduler.release()

    async def load_weights(self, tensors: Mapping[str, Tensor]) -> Collection[str]:
        if not self._paused:
            raise MilesError("The engine must be paused before it is given weights.")
        await compute(self._weights.load, tensors)
        self._model.tower.note_new_weights()
        if not self._keeps_across_updates:
            self._scheduler.forget()
        return list(tensors)

    async def load_some_weights(self, tensors: Mapping[str, Tensor]) -> Collection[str]:
        return await self.load_weights(tensors)

    async def load_adapter(self, tensors: Mapping[str, Tensor]) -> bool:
        known = self._weights.adapted_layers
        await self.load_weights(tensors)
        if self._weights.adapted_layers != known:
            # What was recorded does not have them.
            await compute(self._scheduler.release)
        return bool(tensors)

    async def begin_check(self, folder: Path) -> None:
        await compute(self._weights.begin_check, folder)

    async def end_check(self) -> list[str]:
        return await compute(self._weights.end_check)

    async def trace(self, prompt: list[int], response: list[int]) -> dict[str, list[int]]:
        @torch.inference_mode()
        def decode() -> dict[str, list[int]]:
            decoder = PagedDecoder(self._model)
            (past,) = decoder.open_for([len(prompt) + len(response)])
            with tracing(self._model.module) as trace:
                # Attachments in observations are prefilled, never decoded.
                known = max((place + 1 for place, key in enumerate(response) if key < 0), default=0)
                decoder.fill([past], [(*prompt, *response[:known])])
                for token in response[known:]:
                    decoder.advance([past], [token])
            decoder.close()
            return trace

        return await compute(decode)

    async def _serve(self) -> None:
        step = torch.inference_mode()(self._scheduler.step)
        try:
            while self._replies and not self._paused:
                await self._let_requests_arrive()
                arrived, self._arrived = self._arrived, []
                abandoned = [job for job, reply in self._replies.items() if reply.done()]
                self._answer(abandoned + await compute(step, arrived, abandoned))
            if self._replies:
                await compute(torch.inference_mode()(self._scheduler.interrupt), self._keeps_across_updates)
        except Exception as error:
            self._scheduler.release()
            for reply in (reply for reply in self._replies.values() if not reply.done()):
                reply.set_exception(error)
        finally:
            self._answer(list(self._replies))
            self._arrived = []

    def _answer(self, jobs: list[Job]) -> None:
        for job in jobs:
            if not (reply := self._replies.pop(job)).done():
                reply.set_result(job.reply())

    async def _let_requests_arrive(self) -> None:
        """Wait in turns, not in time: rounding depends on the batch, so the batch must not depend on the clock."""
        count = -1
        while count != len(self._arrived):
            count = len(self._arrived)
            for _ in range(_QUIET_TURNS):
                await asyncio.sleep(0)
