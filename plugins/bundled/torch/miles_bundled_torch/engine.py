"""The built-in engine: requests join and leave one running batch, between tokens."""

import asyncio
import math
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from miles_bundled_torch.comparison import choose_path, heeds_padding
from miles_bundled_torch.decoders import BatchedDecoder
from miles_bundled_torch.engine_weights import EngineWeights
from miles_bundled_torch.in_process import compute
from miles_bundled_torch.kv_cache import Past
from miles_bundled_torch.models import CausalModel
from miles_bundled_torch.padded_decoder import PaddedDecoder
from miles_bundled_torch.placement import choose_device, choose_dtype
from miles_bundled_torch.prefix_cache import PrefixCache
from miles_bundled_torch.recorded_decoder import CudaGraphs, RecordedDecoder
from miles_bundled_torch.sampling import sample, uniform
from miles_bundled_torch.settings import ROUTES, EngineSettings
from miles_bundled_torch.tracing import tracing
from miles_core import (
    Engine,
    Generation,
    GenerationRequest,
    InputError,
    MilesError,
    Record,
    RunContext,
    capabilities,
    prefix_key,
)

# Turns of the event loop without a new request, after which the batch is taken as complete.
_QUIET_TURNS = 8
_Finish = Literal["stop", "length", "interrupted"]


@dataclass
class _Job:
    request: GenerationRequest
    prompt: tuple[int, ...]
    reply: asyncio.Future[Generation]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    past: Past | None = None
    """It holds what the prefix cache gave, until the job has a slot."""
    cached_tokens: int = 0
    records: dict[str, Record] = field(default_factory=dict)

    @property
    def longest(self) -> int:
        return len(self.prompt) + self.request.sampling.max_tokens

    def answer(self, finish: _Finish) -> None:
        if not self.reply.done():
            self.reply.set_result(
                Generation(self.token_ids, self.logprobs, finish, None, self.cached_tokens, self.records)
            )


class TorchEngine(Engine, capabilities.AdapterEngine, capabilities.CheckingEngine, capabilities.TracingEngine):
    def __init__(self, settings: EngineSettings, context: RunContext) -> None:
        self._settings, self._config, self._info = settings, context.config, context.model
        self._context, self._numerics, self._records_routes = context, context.numerics, ROUTES in context.records
        self._device = choose_device(context.config, "engine")
        self._keeps_across_updates = context.config.weights.pause_mode == "in_place"
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._serving: asyncio.Task[None] | None = None
        self._paused = False

    async def start(self) -> None:
        await compute(self._load)

    def _load(self) -> None:
        config = self._config
        assert config.model.path is not None
        self._model = CausalModel(config.model.path, self._context, choose_dtype(config), self._numerics, "engine")
        choose_path(self._model, "engine", config.rollout.max_context_len)
        self._weights, self._budget = EngineWeights(self._model), (self._settings.kv_cache_gib or 2) * 2**30
        if self._settings.kv_cache_gib is None and self._device.type == "cuda":
            self._budget = torch.cuda.get_device_properties(self._device).total_memory / 4
        self._decoder = self._new_decoder()
        self._prefixes = PrefixCache(self._budget, 2 * self._settings.max_running_requests)

    @torch.inference_mode()
    def _new_decoder(self) -> BatchedDecoder | PaddedDecoder:
        model, routes = self._model, self._records_routes
        if routes and not model.routers:
            raise InputError(f"The record {ROUTES} is asked for, but no router is found in the model {model.path}.")
        plain = BatchedDecoder(model, routes) if model.packing else PaddedDecoder(model, heeds_padding(model), routes)
        self._token_bytes, self._state_bytes = plain.cache_bytes()
        rope = getattr(model.architecture, "rope_parameters", None) or {}
        # These choose their frequencies by the positions, in Python.
        varies = rope.get("rope_type") in ("dynamic", "longrope")
        # A recording is checked by running its pass twice, which would advance a recurrent state twice.
        can_record = model.packing and not model.packing.is_recurrent and not varies
        # Exact experts wait for the device to learn how many tokens each has.
        can_record = can_record and not (model.routers and model.numerics)
        if self._device.type == "cuda" and self._settings.cuda_graphs and can_record:
            return RecordedDecoder(model, partial(CudaGraphs, self._device), self._budget / self._token_bytes, routes)
        return plain

    def step_metrics(self) -> dict[str, float]:
        if not isinstance(decoder := getattr(self, "_decoder", None), RecordedDecoder):
            return {}
        seconds, decoder.recording_seconds = decoder.recording_seconds, 0.0
        return {"perf/compile_seconds": seconds}

    async def generate(self, request: GenerationRequest) -> Generation:
        if self._paused:
            return Generation([], [], "interrupted")
        prompt = tuple(prefix_key(request.token_ids, request.attachments))
        job = _Job(request, prompt, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await job.reply

    async def pause(self) -> None:
        self._paused = True
        if self._serving is not None:
            await asyncio.shield(self._serving)

    async def resume(self, version: int) -> None:
        self._paused = False

    async def close(self) -> None:
        await self.pause()

    async def load_weights(self, tensors: Mapping[str, Tensor]) -> Collection[str]:
        if not self._paused:
            raise MilesError("The engine must be paused before it is given weights.")
        await compute(self._weights.load, tensors)
        if not self._keeps_across_updates:
            self._prefixes.clear()
        return list(tensors)

    async def load_adapter(self, tensors: Mapping[str, Tensor]) -> bool:
        return bool(await self.load_weights(tensors))

    async def begin_check(self, folder: Path) -> None:
        await compute(self._weights.begin_check, folder)

    async def end_check(self) -> list[str]:
        return await compute(self._weights.end_check)

    async def trace(self, prompt: list[int], response: list[int]) -> dict[str, list[int]]:
        @torch.inference_mode()
        def decode() -> dict[str, list[int]]:
            with tracing(self._model.module) as trace:
                decoder = BatchedDecoder(self._model)
                # Attachments in observations are prefilled, never decoded.
                known = max((place + 1 for place, key in enumerate(response) if key < 0), default=0)
                decoder.admit([(*prompt, *response[:known])], ())
                for token in response[known:]:
                    decoder.advance([token])
            return trace

        return await compute(decode)

    async def _serve(self) -> None:
        try:
            while (self._waiting or self._running) and not self._paused:
                await self._let_requests_arrive()
                freed = self._remove_done()
                joining = self._admissible()
                self._running += joining
                waiting = {job.prompt for job in self._waiting} if joining else set()
                for slot, finish in (await compute(self._step, freed, len(joining), waiting)).items():
                    self._running[slot].answer(finish)
            interrupted = [slot for slot, job in enumerate(self._running) if not job.reply.done()]
            if interrupted and self._records_routes:
                await compute(self._note_routes, interrupted)
            if interrupted and self._keeps_across_updates:
                await compute(self._keep_states, interrupted)
        except Exception as error:
            for job in (*self._running, *self._waiting):
                if not job.reply.done():
                    job.reply.set_exception(error)
        finally:
            for job in (*self._running, *self._waiting):
                job.answer("interrupted")
            self._running, self._waiting = [], deque()
            self._decoder.clear()

    async def _let_requests_arrive(self) -> None:
        """Wait in turns, not in time: rounding depends on the batch, so the batch must not depend on the clock."""
        count = -1
        while count != len(self._waiting):
            count = len(self._waiting)
            for _ in range(_QUIET_TURNS):
                await asyncio.sleep(0)

    def _remove_done(self) -> list[int]:
        """Remove the jobs that were answered or given up on, and return their slots, last first."""
        freed = [slot for slot in reversed(range(len(self._running))) if self._running[slot].reply.done()]
        for slot in freed:
            self._running[slot] = self._running[-1]
            self._running.pop()
        return freed

    def _admissible(self) -> list[_Job]:
        """Take waiting jobs, in order, while all could run to their caps within the cache's budget."""
        joining: list[_Job] = []
        longest = max((job.longest for job in self._running), default=0)
        while self._waiting:
            if self._waiting[0].reply.done():
                self._waiting.popleft()
                continue
            count, longest = len(self._running) + len(joining) + 1, max(longest, self._waiting[0].longest)
            fits = count * (longest * self._token_bytes + self._state_bytes) <= self._budget
            if count > 1 and (count > self._settings.max_running_requests or not fits):
                break
            joining.append(job := self._waiting.popleft())
            job.past = self._prefixes.take(job.request.seed, job.prompt)
        # In the order in which they get their slots.
        return sorted(joining, key=lambda job: job.past is not None)

    @torch.inference_mode()
    def _step(self, freed: list[int], joining: int, waiting: set[tuple[int, ...]]) -> dict[int, _Finish]:
        """Sample a token for each running job, of which the last are new, and return the slots that finished."""
        for slot in freed:
            self._decoder.remove(slot)
        if not (jobs := self._running):
            return {}
        old, new = jobs[: len(jobs) - joining], jobs[len(jobs) - joining :]
        logits = [self._decoder.advance([job.token_ids[-1] for job in old])] if old else []
        if cold := [job.prompt for job in new if job.past is None]:
            logits.append(self._decoder.admit(cold, waiting))
        if warm := new[len(cold) :]:
            logits.append(self._admit_resumed(warm))
        uniforms = [uniform(job.request.seed, len(job.prompt) + len(job.token_ids)) for job in jobs]
        tokens, logprobs = sample(
            torch.cat(logits), [job.request.sampling for job in jobs], uniforms, self._model.log_softmax
        )
        if not all(map(math.isfinite, logprobs)):
            raise MilesError("the model's logits are not finite. Its weights have diverged: try a lower --lr.")
        finishes: dict[int, _Finish] = {}
        for slot, (job, token, logprob) in enumerate(zip(jobs, tokens, logprobs, strict=True)):
            job.token_ids.append(token)
            job.logprobs.append(logprob)
            if token in job.request.sampling.stop_token_ids or self._has_stop_text(job):
                finishes[slot] = "stop"
            elif len(job.token_ids) >= job.request.sampling.max_tokens:
                finishes[slot] = "length"
        self._note_routes(finishes)
        self._keep_states([slot for slot in finishes if not jobs[slot].request.last])
        return finishes

    def _note_routes(self, slots: Collection[int]) -> None:
        for slot, job in ((slot, self._running[slot]) for slot in slots):
            if (start := job.request.records.get(ROUTES)) is not None:
                job.records[ROUTES] = Record(start, self._decoder.routes(slot, start).cpu().numpy())

    def _admit_resumed(self, jobs: list[_Job]) -> Tensor:
        assert isinstance(self._decoder, BatchedDecoder)
        pasts = [job.past for job in jobs if job.past is not None]
        for job, past in zip(jobs, pasts, strict=True):
            job.past, job.cached_tokens = None, past.length
        return self._decoder.admit_resumed([job.prompt for job in jobs], pasts)

    @torch.inference_mode()
    def _keep_states(self, slots: list[int]) -> None:
        """The slower path has no prefix cache. A job's last token has not been through the model."""
        if isinstance(self._decoder, BatchedDecoder):
            for slot in slots:
                job = self._running[slot]
                self._prefixes.keep(
                    job.request.seed, (*job.prompt, *job.token_ids[:-1]), self._decoder.cache.copy(slot)
                )

    def _has_stop_text(self, job: _Job) -> bool:
        if not (stops := job.request.sampling.stop):
            return False
        return self._info.ends_in_stop([*job.prompt[len(job.prompt) - job.request.resumed :], *job.token_ids], stops)
