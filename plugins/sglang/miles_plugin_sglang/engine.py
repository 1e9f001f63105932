"""The engine: a fleet of servers, of which only those with the current weights are given requests."""

import asyncio
import dataclasses
import re
import resource
import uuid
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from loguru import logger
from miles_bundled_vision import tower_may_change
from safetensors.torch import load_file
from torch import Tensor

from miles_core import Engine, Generation, GenerationRequest, InputError, MilesError, RunContext, capabilities
from miles_plugin_sglang import adapters, vision
from miles_plugin_sglang.endpoint import Faltered, Overloaded, Refused, Unreachable
from miles_plugin_sglang.fleet import Fleet
from miles_plugin_sglang.image_files import ImageFiles
from miles_plugin_sglang.kept import kept_in
from miles_plugin_sglang.layout import Layout, weight_files
from miles_plugin_sglang.origins import origins_of
from miles_plugin_sglang.routing import Recent, Router
from miles_plugin_sglang.sending import Failures, buckets, send_inline
from miles_plugin_sglang.server import Receiver, Server
from miles_plugin_sglang.settings import ROUTES, ServerSettings
from miles_plugin_sglang.starting_model import architecture_of, starting_folder
from miles_plugin_sglang.wire import ForeignWeights, Labels, body_of, check_request, generation_of, images_of, routes_in

_BACK_OFF_SECONDS = 0.2
_INLINE_BYTES = 64 * 2**20
# SGLang's checker would take these constants for weights, and spoil them for good, since no checkpoint has them.
_CONSTANTS = ["model.normalizer", "rotary_emb.axis_map", "._intermediate_state_indices", "embeddings.position_ids"]
_CHECK = {"skip_tensor_list": _CONSTANTS}


class SGLangEngine(
    capabilities.AdapterEngine,
    capabilities.AskingEngine,
    capabilities.CheckingEngine,
    capabilities.OffloadingEngine,
    capabilities.ReloadingEngine,
    Engine,
):
    def __init__(self, settings: ServerSettings, context: RunContext) -> None:
        self._settings, self._config, self._model = settings, context.config, context.model
        self._context, self._sends_adapter = context, False
        _refuse_quantised(context)
        self._fleet = Fleet(origins_of(context), settings)
        self._router, self._labels, self._version = Router(), Labels(), 0
        self._in_place = context.config.weights.pause_mode == "in_place"
        self._began_at = Recent[tuple[int, int]]()
        self._files, self._tower_changes = ImageFiles(context), tower_may_change(context.config)
        self._seeing: set[Server] = set()
        """These servers have been checked for images, and sent some."""
        self._start = Path(context.model.path)
        self._folder: Path | None = self._start
        """This is where the current weights are, until they come from the trainer."""
        self._switching = asyncio.Lock()
        self._is_paused = self._got_weights = False
        self._paused: list[Server] = []
        """It holds those that were up when the pause began."""
        self._missed: set[Server] = set()

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(starting_folder(self._context))

    @cached_property
    def _route_shape(self) -> tuple[int, int]:
        architecture = architecture_of(self._context).get_text_config()
        return architecture.num_hidden_layers, architecture.num_experts_per_tok

    async def start(self) -> None:
        with suppress(ValueError, OSError):
            # Each open request takes one, and the usual soft limit is 1024.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        await self._fleet.start()
        if self._config.providers.get("numerics") and not all(server.takes_seeds for server in self._fleet.up):
            logger.warning("SGLang runs without --enable-deterministic-inference, a mode that it has only on GPUs.")
        longest = min((server.context_length for server in self._fleet.up), default=self._model.context_length)
        if longest < self._model.context_length:
            room = f"An SGLang server has room for {longest} tokens in a sequence."
            if longest <= self._config.rollout.max_response_len:
                raise InputError(f"{room} Set --rollout-max-context-len {longest}, or give the server more.")
            logger.warning("{} Episodes are truncated there.", room)
            # Evaluation shares the run's `ModelInfo`, and its servers must not shorten what is trained on.
            if not self._context.for_evaluation:
                self._model.context_length = longest

    async def generate(self, request: GenerationRequest) -> Generation:
        faults = 0
        while True:
            server = await self._server_for(request)
            try:
                return await self._ask(server, request)
            except Overloaded:
                await asyncio.sleep(_BACK_OFF_SECONDS)
            except (Unreachable, Faltered, ForeignWeights) as error:
                if isinstance(error, ForeignWeights):
                    server.lose(str(error))
                await server.is_alive()
                # Bounded, since it may be this request that kills them.
                if (faults := faults + 1) > self._settings.max_restarts + self._fleet.size:
                    raise MilesError(f"a request failed {faults} times (--sglang-max-restarts): {error}") from None

    async def _server_for(self, request: GenerationRequest) -> Server:
        fleet = self._fleet
        while True:
            await fleet.until(lambda: not self._is_paused and any(s.is_serving or self._folder for s in fleet.up))
            if self._folder is None or all(server.is_serving for server in fleet.up):
                return self._router.choose(request, [server for server in fleet.up if server.is_serving])
            async with self._switching:
                if not self._is_paused:
                    await fleet.on_each([server for server in fleet.up if not server.is_serving], self._give_folder)

    async def _give_folder(self, server: Server) -> None:
        if (folder := self._folder) is not None:
            await server.pause("abort")
            await self._hold(server, folder)
            await server.resume(self._labels.of(self._version), flush=True)

    async def _ask(self, server: Server, request: GenerationRequest) -> Generation:
        check_request(request, self._model)
        # SGLang would refuse more, or cut it short without a word. A replacement may have less room than the first.
        if (room := min(request.sampling.max_tokens, server.context_length - len(request.token_ids))) <= 0:
            return Generation([], [], "length")
        request = dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, max_tokens=room))
        if request.attachments and server not in self._seeing:
            vision.check_server(server.endpoint.url, server.info, self._config)
            self._seeing.add(server)
        server.load += 1
        try:
            async with server.turns:
                mark = self._files.mark
                images = await self._files.urls(images_of(request)) if request.attachments else []
                if images and (self._is_paused or mark != self._files.mark):
                    raise Overloaded("its vision tower is being updated")
                if self._sends_adapter and self._is_paused:
                    raise Overloaded("its adapter is being replaced")
                version = self._version
                reply = await server.generate(body_of(request, server, self._cache_for(request), self._model, images))
        finally:
            server.load -= 1
        generation = generation_of(reply, request, self._labels, self._model)
        if images and self._tower_changes and not self._in_place and set(generation.versions or ()) - {version}:
            # It reached the server during an update, so the older tower's embeddings may have served it.
            return Generation([], [], "interrupted")
        records = kept_in(reply, request, generation)
        if ROUTES in request.records and generation.token_ids:
            records[ROUTES] = routes_in(reply, request, len(generation.token_ids), self._route_shape)
        generation = dataclasses.replace(generation, records=records)
        server.has_answered |= bool(generation.token_ids)
        if self._in_place and generation.versions:
            # One that waited through an update may have found its prompt in the older weights' cache.
            first = min(version, generation.versions[0])
            return dataclasses.replace(generation, versions=[first, *generation.versions[1:]])
        return generation

    def _cache_for(self, request: GenerationRequest) -> str | None:
        """in_place cannot flush, so only conversations that began under a version share its keys and values."""
        if not self._in_place:
            return None
        began, length = self._began_at.get(request.seed) or (self._version, 0)
        # A conversation only grows. Evaluations begin theirs again, with the same seeds.
        began = began if len(request.token_ids) > length else self._version
        if length or not request.last:
            self._began_at.put(request.seed, (began, len(request.token_ids)))
        return self._labels.of(began)

    async def needs_weights(self) -> None:
        fleet = self._fleet
        await fleet.until(lambda: not (self._is_paused or self._folder or all(s.is_serving for s in fleet.up)))

    async def pause(self) -> None:
        async with self._switching:
            self._is_paused, self._got_weights, self._missed = True, False, set()
            if self._config.offload.rollout:
                await self._fleet.hold_back_starts()
            self._paused = self._fleet.up
            await self._fleet.on_each(self._paused, lambda server: server.pause(self._pause_mode(server)))

    def _pause_mode(self, server: Server) -> str:
        """A retracted request would be computed again from the older tower's embeddings."""
        mode = self._config.weights.pause_mode
        return "abort" if mode == "retract" and self._tower_changes and self._seeing and server.load else mode

    async def resume(self, version: int) -> None:
        await self._fleet.on_each(self._paused, Server.restore_memory)
        current = [server for server in self._receiving() if self._got_weights or server.is_serving]
        newcomers = [server for server in current if not server.is_serving]
        for server in self._missed:
            server.is_serving = False
        label = self._labels.of(version)
        await self._fleet.on_each(current, lambda server: server.resume(label, flush=not self._in_place))
        if newcomers and self._fleet.deaths:
            logger.info("{} SGLang servers serve version {}.", sum(s.is_serving for s in self._fleet.up), version)
        if not self._in_place:
            # The caches are empty, so this is the moment to spread the load anew.
            self._router = Router()
        if self._tower_changes:
            self._files.renew()
        self._version, self._is_paused, self._paused = version, False, []
        self._fleet.allow_starts()

    def _receiving(self) -> list[Server]:
        if not self._is_paused:
            raise MilesError("The engine must be paused before it is given weights.")
        return [server for server in self._paused if server not in self._missed and not server.lost.done()]

    def _leave_the_folder(self) -> None:
        self._folder, self._got_weights = None, True
        for server in self._paused:
            server.holds = None

    async def take_tensors(self, send: Callable[[list[Receiver]], Awaitable[Failures]]) -> None:
        """Let a transport send tensors. A server that misses them gets no requests until the next publish."""
        fleet = self._fleet
        await fleet.on_each(self._receiving(), lambda server: server.endpoint.call("/begin_weight_update", {}))
        self._leave_the_folder()
        servers = self._receiving()
        try:
            by_id = await send([server.receiver for server in servers])
        except (MilesError, asyncio.CancelledError):
            # A restarted trainer begins again.
            await asyncio.gather(*(server.drop_update() for server in servers))
            raise
        failures = {server: by_id[server.receiver.id] for server in servers if server.receiver.id in by_id}
        self._missed.update(failures)
        await fleet.raise_unless_one_died(failures)
        await fleet.on_each(servers, lambda server: server.endpoint.call("/end_weight_update", {}))

    async def take_folder(self, folder: Path) -> None:
        """Let a transport name a folder for the servers to load."""
        servers, folder = self._receiving(), _with_weights(folder)
        self._leave_the_folder()
        await self._fleet.on_each(servers, lambda server: server.load_folder(folder))

    async def load_weights(self, tensors: Mapping[str, Tensor]) -> Collection[str]:
        """Send another plugin's tensors inside the requests, which is slow but reaches any host."""
        parts = list(buckets(tensors.items(), self.layout, _INLINE_BYTES))
        await self.take_tensors(lambda receivers: asyncio.to_thread(send_inline, receivers, parts))
        return list(tensors)

    async def load_adapter(self, tensors: Mapping[str, Tensor]) -> bool:
        if not self._takes(tensors):
            return False
        request = await asyncio.to_thread(adapters.load_request, f"miles-{uuid.uuid4().hex}", tensors, self.layout)

        async def give(server: Server) -> None:
            await self._hold(server, self._start)
            await server.load_adapter(request)

        self._folder, self._got_weights, self._sends_adapter = None, True, True
        await self._fleet.on_each(self._receiving(), give)
        return True

    def _takes(self, adapter: Mapping[str, Tensor]) -> bool:
        if self._settings.merge_adapter:
            return False
        obstacles = (adapters.what_stops(adapter, self.layout, s.adapter_rank, s.adapted_kinds) for s in self._paused)
        if (obstacle := next(filter(None, obstacles), None)) is None:
            return True
        if self._sends_adapter or any(own.itemsize < 4 for own in adapter.values()):
            raise InputError(
                f"The LoRA adapter cannot be sent as it is. {obstacle} Or set --sglang-merge-adapter, though below "
                "float32 the engine then samples from weights in which small updates are rounded away."
            )
        return False

    async def _hold(self, server: Server, folder: Path) -> None:
        if server.holds != folder:
            await server.load_folder(_with_weights(starting_folder(self._context) if folder == self._start else folder))
            server.holds = folder

    async def load_folder(self, folder: Path) -> None:
        async with self._switching:
            self._folder = _with_weights(folder)
            self._files.renew()
            for server in self._fleet.up:
                server.is_serving, server.holds = False, None

    async def offload(self) -> None:
        await self._fleet.on_each(self._paused, Server.release_memory)

    async def onload(self) -> None:
        await self._fleet.on_each(self._paused, lambda server: server.restore_memory("weights"))

    async def begin_check(self, folder: Path) -> None:
        is_the_start = folder == self._model.folder()
        if (file := folder / "adapter/adapter_model.safetensors").is_file() and not is_the_start:
            # Beside an adapter, which the server checks as it arrives, the weights must be the starting ones.
            is_the_start = self._takes({name: own.float() for name, own in load_file(file).items()})

        async def note_and_overwrite(server: Server) -> None:
            await self._hold(server, self._start if is_the_start else folder)
            server.holds = None
            await server.endpoint.call("/weights_checker", _CHECK | {"action": "snapshot"})
            # Before the noise, so that a later run does not take this for the starting model if this one ends here.
            await server.endpoint.call("/update_weight_version", {"new_version": "noise", "abort_all_requests": False})
            await server.endpoint.call("/weights_checker", _CHECK | {"action": "reset_tensors"})

        await self._fleet.on_each(self._receiving(), note_and_overwrite)

    async def end_check(self) -> list[str]:
        differing: set[str] = set()

        async def compare(server: Server) -> None:
            try:
                await server.endpoint.call("/weights_checker", _CHECK | {"action": "compare"})
            except Refused as error:
                if not (names := re.findall(r"^name=(\S+) max_abs_err", str(error), re.MULTILINE)):
                    raise
                differing.update(names)

        await self._fleet.on_each(self._receiving(), compare)
        if not self._receiving():
            raise MilesError("no SGLang server lived through --check-weight-update-equal.")
        return sorted(differing)

    def step_metrics(self) -> dict[str, float]:
        return {"sglang/servers": sum(s.is_serving for s in self._fleet.up), "sglang/deaths": self._fleet.deaths}

    async def close(self) -> None:
        await self._fleet.close()


def _refuse_quantised(context: RunContext) -> None:
    """The servers would apply the checkpoint's scales to the trainer's plain weights."""
    trains = "objective" in context.config.providers and not context.config.debug.rollout_only
    if trains and getattr(architecture_of(context), "quantization_config", None):
        raise InputError(
            f"The model {context.model.path} is quantised, and SGLang cannot take plain weights in place of those. "
            "Use a dequantised copy, such as the hf/ of a run on the built-in engine with --lr 0 --num-rollout 1."
        )


def _with_weights(folder: Path) -> Path:
    weight_files(folder)
    return folder.absolute()
