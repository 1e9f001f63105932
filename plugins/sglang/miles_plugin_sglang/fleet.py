"""Keeping the servers up."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping

from loguru import logger

from miles_core import InputError, MilesError
from miles_plugin_sglang.endpoint import ServerError
from miles_plugin_sglang.origins import Origin
from miles_plugin_sglang.server import Server
from miles_plugin_sglang.settings import ServerSettings


class Fleet:
    def __init__(self, origins: list[Origin], settings: ServerSettings) -> None:
        self._origins, self._settings = origins, settings
        self.size = len(origins)
        self._servers: dict[Origin, Server] = {}
        self._starting: set[Origin] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._given_up = self.deaths = 0
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()
        self._may_start = True

    @property
    def up(self) -> list[Server]:
        return [server for server in self._servers.values() if not server.lost.done()]

    async def start(self) -> None:
        self._starting.update(self._origins)
        self._keepers = [asyncio.create_task(self._keep(origin)) for origin in self._origins]
        await self.until(lambda: not self._starting)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for the condition, or raise once the fleet has failed. Whoever changes what it reads calls `notify`."""
        while self._failure is None and not condition():
            await self._changed.wait()
        if self._failure is not None:
            raise self._failure

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def hold_back_starts(self) -> None:
        """While the trainer has the GPUs, a new server would find no memory."""
        self._may_start = False
        await self.until(lambda: not self._starting)

    def allow_starts(self) -> None:
        self._may_start = True
        self.notify()

    async def on_each(self, servers: Iterable[Server], action: Callable[[Server], Awaitable[object]]) -> None:
        """Call each server, side by side. One that dies on the way is left out; any other failure is raised."""
        failures: dict[Server, ServerError] = {}

        async def act(server: Server) -> None:
            try:
                await action(server)
            except ServerError as error:
                failures[server] = error

        await asyncio.gather(*(act(server) for server in servers if not server.lost.done()))
        for server, error in failures.items():
            if await server.is_alive():
                raise error

    async def raise_unless_one_died(self, failures: Mapping[Server, ServerError]) -> None:
        """Judge the failures of a collective, in which one death fails all."""
        if failures and all(await asyncio.gather(*(server.is_alive() for server in failures))):
            raise next(iter(failures.values()))

    async def _keep(self, origin: Origin) -> None:
        try:
            await self._keep_replacing(origin)
        except Exception as error:
            self._failure = self._failure or error
            self.notify()

    async def _keep_replacing(self, origin: Origin) -> None:
        settings, first, deaths_in_a_row = self._settings, True, 0
        while True:
            server, timed_out = None, False
            try:
                async with asyncio.timeout(settings.start_timeout):
                    server = self._servers[origin] = await origin.open(first)
                self._starting.remove(origin)
                self.notify()
                reason = await server.watch()
            except TimeoutError:
                reason, timed_out = f"it was not ready in {settings.start_timeout:g} s (--sglang-start-timeout)", True
            except MilesError as error:
                if first and isinstance(error, InputError):
                    raise
                reason = str(error)
            finally:
                details = await self._end(origin)
            if first and server is None:
                raise MilesError(f"{origin.name} did not start: {reason}.{details}")
            self._starting.discard(origin)
            first, self.deaths = False, self.deaths + 1
            deaths_in_a_row = 1 if server and server.has_answered else deaths_in_a_row + 1
            if deaths_in_a_row > settings.max_restarts or (timed_out and not self.up):
                return self._give_up(origin, f"{reason}.{details}")
            logger.warning("Lost {}, which is being replaced: {}.", origin.name, reason)
            self.notify()
            await self.until(lambda: self._may_start)
            self._starting.add(origin)

    async def _end(self, origin: Origin) -> str:
        try:
            if origin in self._servers:
                await self._servers.pop(origin).close()
        finally:
            details = await origin.end()
        return details

    def _give_up(self, origin: Origin, reason: str) -> None:
        self._given_up += 1
        if self._given_up == self.size:
            raise MilesError(
                f"no SGLang server is left, and none is replaced again (--sglang-max-restarts "
                f"{self._settings.max_restarts}). The last was {origin.name}: {reason}"
            )
        logger.error("Going on without {} (--sglang-max-restarts): {}", origin.name, reason)
        self.notify()

    async def close(self) -> None:
        self._failure = self._failure or MilesError("the SGLang servers have been closed.")
        self.notify()
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
