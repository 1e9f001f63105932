"""Where a server comes from: the run launches it, or it is already running."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, Self

from loguru import logger

from miles_core import InputError, Launcher, MilesError, Rank, RunContext, WorkerHandle, WorkerLost, capabilities
from miles_plugin_sglang.arguments import Launch, launch_on
from miles_plugin_sglang.endpoint import Denied, Endpoint, Faltered, Refused, ServerError, Unreachable
from miles_plugin_sglang.installation import TESTED_VERSIONS, find_python
from miles_plugin_sglang.placement import place
from miles_plugin_sglang.process import ServerHost
from miles_plugin_sglang.server import Server
from miles_plugin_sglang.settings import KEY_VARIABLE, ROUTES, EvalServerSettings, ServerSettings, key_of
from miles_plugin_sglang.starting_model import config_overrides, starting_folder

_POLL_SECONDS = 0.25
_BAD_OPTIONS = 2


class Origin(Protocol):
    name: str

    async def open(self, first: bool, /) -> Server:
        """Wait for the server, without a deadline of its own."""

    async def end(self) -> str:
        """End the server, and return what more is known of how it ended."""


class _Here:
    """This is the launcher of one server on this machine, and its worker's handle."""

    def __init__(self, rank: Rank) -> None:
        self.host = ServerHost(rank)

    async def launch(self, build: Callable[[Rank], Any]) -> list[Self]:
        return [self]

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if function is ServerHost.end:
            return await asyncio.to_thread(function, self.host)
        return function(self.host, *arguments)


class Launched:
    def __init__(
        self, name: str, launcher: Launcher, launch_at: Callable[[Rank], Launch], log: Path | None, context: RunContext
    ) -> None:
        self.name, self._launcher, self._launch_at, self._log = name, launcher, launch_at, log
        self._settings, self._model = context.config.section(ServerSettings), context.model
        self._worker: WorkerHandle | None = None
        self._watching: asyncio.Task[None] | None = None

    async def open(self, first: bool) -> Server:
        (worker,) = await self._launcher.launch(ServerHost)
        self._worker, launch = worker, self._launch_at(await worker.call(ServerHost.where))
        url, key, pid = await worker.call(ServerHost.start, launch, self._log)
        logger.info("Starting {} at {}, as process {}.", self.name, url, pid)
        endpoint = Endpoint(url, key, self._settings.health_timeout)
        while not await _is_ready(endpoint):
            if (status := await worker.call(ServerHost.status)) == _BAD_OPTIONS:
                last_lines = await worker.call(ServerHost.end)
                raise InputError(f"SGLang refuses its options (--sglang-*). {' '.join(last_lines[-1:])}")
            if status is not None:
                raise MilesError("it ended before it was ready")
            await asyncio.sleep(_POLL_SECONDS)
        server = await _connect(endpoint, self._settings, is_launched=True)
        server.holds = Path(self._model.path)
        self._watching = asyncio.create_task(self._watch(worker, server))
        return server

    async def _watch(self, worker: WorkerHandle, server: Server) -> None:
        """A machine that vanishes breaks no connection, and a cluster notices long before the health checks do."""
        try:
            while await worker.call(ServerHost.status) is None:
                await asyncio.sleep(self._settings.health_interval)
        except WorkerLost as error:
            server.lose(str(error))

    async def end(self) -> str:
        if self._watching is not None:
            self._watching.cancel()
        worker, self._worker, last_lines = self._worker, None, []
        if worker is not None:
            with suppress(WorkerLost):
                last_lines = await worker.call(ServerHost.end)
        log = f" All of its output is in {self._log}." if self._log else ""
        return f"{log} Its last lines:\n" + "\n".join(f"  {line}" for line in last_lines) if last_lines else ""


class Attached:
    def __init__(self, url: str, fleet: ServerSettings | EvalServerSettings, context: RunContext) -> None:
        self.name = f"the SGLang server at {url}"
        self._settings, self._model = context.config.section(ServerSettings), context.model
        self._offloads = context.config.offload.rollout and not context.for_evaluation
        self._needs_routes = ROUTES in context.records and not context.for_evaluation
        self._key_variable, self._overrides = fleet.key_env or KEY_VARIABLE, config_overrides(context)
        self._endpoint = Endpoint(url.rstrip("/"), key_of(fleet), self._settings.health_timeout)

    async def open(self, first: bool) -> Server:
        while True:
            try:
                return await self._attach()
            except Denied as error:
                raise InputError(
                    f"{error}. Start the server with --admin-api-key, and put that key in ${self._key_variable}."
                ) from None
            except Refused as error:
                raise InputError(f"{error}. Is it an SGLang server?") from None
            except (Unreachable, Faltered) as error:
                if first:
                    raise InputError(f"{error}. Is it running yet?") from None
            await asyncio.sleep(_POLL_SECONDS)

    async def _attach(self) -> Server:
        server = await _connect(self._endpoint, self._settings, is_launched=False)
        try:
            served = await self._endpoint.call("/model_info")
            if served.get("model_type") not in (None, self._model.model_type):
                raise InputError(
                    f"{self._endpoint.url} serves {served['model_path']}, a {served['model_type']} model, "
                    f"but {self._model.path} is a {self._model.model_type} model."
                )
            if self._offloads and not server.frees_memory:
                raise InputError(f"--offload-rollout needs {self._endpoint.url} to run with --enable-memory-saver.")
            if self._needs_routes and not server.records_routes:
                raise InputError(
                    f"Routing replay needs {self._endpoint.url} to run with --enable-return-routed-experts."
                )
            if self._overrides and not server.overrides_config:
                raise InputError(
                    f"SGLang's dynamic RoPE scaling is not the trainer's. Start {self._endpoint.url} with "
                    f"--json-model-override-args '{json.dumps(self._overrides)}'."
                )
            await server.reset()
            if served["weight_version"] == "default" and served["model_path"] == self._model.path:
                server.holds = Path(self._model.path)
        except BaseException:
            server.lose("it was not attached")
            await server.close()
            raise
        return server

    async def end(self) -> str:
        return ""


async def _is_ready(endpoint: Endpoint) -> bool:
    try:
        await endpoint.call("/ready")
    except ServerError:
        return False
    return True


async def _connect(endpoint: Endpoint, settings: ServerSettings, is_launched: bool) -> Server:
    info = await endpoint.call("/server_info")
    server = Server(endpoint, info, settings, is_launched)
    if info.get("version") not in TESTED_VERSIONS:
        logger.warning("SGLang {} is untested. {} are tested.", info.get("version"), " and ".join(TESTED_VERSIONS))
    return server


def origins_of(context: RunContext) -> list[Origin]:
    """It checks the settings of both fleets, so that a mistake in evaluation's does not wait for the first point."""
    import torch

    config, settings = context.config, context.config.section(ServerSettings)
    cluster = context.launcher
    reserve = cluster.reserve if capabilities.implements(cluster, capabilities.ClusterLauncher) else None
    placement = place(config, None if reserve else torch.cuda.device_count())
    count = len(placement.training + placement.evaluation)
    python = find_python(settings.python) if count else ""
    launchers: dict[str, Launcher] = {}
    for role, fleet in (("", placement.training), ("eval-", placement.evaluation)):
        for number, gpus in enumerate(fleet):
            name, beside = f"{role}{number}", gpus.start if placement.is_shared and not role else None
            here = Rank(host=settings.host, gpus=() if placement.on_cpu else tuple(gpus))
            launcher = reserve(f"SGLang server {name}", len(gpus), beside) if reserve else _Here(here)
            if bool(role) == context.for_evaluation:
                launchers[name] = launcher
    running = config.section(EvalServerSettings) if context.for_evaluation else settings
    if running.urls:
        return [Attached(url, running, context) for url in running.urls]
    # A download must not count towards --sglang-start-timeout.
    context.model.folder()

    def launch_at(rank: Rank) -> Launch:
        return launch_on(count, python, str(starting_folder(context)), context, rank)

    return [
        Launched(
            f"SGLang server {name}",
            launcher,
            launch_at,
            context.folder and context.folder / "logs" / f"sglang-{name}.log",
            context,
        )
        for name, launcher in launchers.items()
    ]
