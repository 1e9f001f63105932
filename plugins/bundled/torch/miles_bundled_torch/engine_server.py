"""The engine's own process. Its arguments are the descriptors of its socket and of the shared weights."""

import asyncio
import pickle
import socket
import sys
from typing import Any

from loguru import logger

from miles_bundled_torch.channel import Layout, views
from miles_bundled_torch.engine import TorchEngine
from miles_bundled_torch.processes.child import messages, portable, send
from miles_bundled_torch.settings import EngineSettings


class Server:
    def __init__(self, writer: asyncio.StreamWriter, weights: int) -> None:
        self._writer, self._weights = writer, weights
        self._calls: dict[int, asyncio.Task[None]] = {}

    def handle(self, id: int, method: str, arguments: tuple[Any, ...]) -> None:
        if method != "cancel":
            self._calls[id] = asyncio.create_task(self._answer(id, method, arguments))
            self._calls[id].add_done_callback(lambda _: self._calls.pop(id))
        elif id in self._calls:
            self._calls[id].cancel()

    async def _answer(self, id: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            own: Any = {"start": self._start, "load_weights": self._load_weights}.get(method)
            send(self._writer, (id, await (own or getattr(self._engine, method))(*arguments), None))
        except Exception as error:
            send(self._writer, (id, None, portable(error)))

    async def _start(self, import_paths: list[str], pickled_context: bytes) -> None:
        sys.path += [path for path in import_paths if path not in sys.path]
        context = pickle.loads(pickled_context)
        self._engine = TorchEngine(context.config.section(EngineSettings), context)
        await self._engine.start()

    async def _load_weights(self, layout: Layout) -> list[str]:
        return list(await self._engine.load_weights(views(self._weights, layout) if layout else {}))


async def serve(connection: int, weights: int) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=connection))
    server = Server(writer, weights)
    async for message in messages(reader):
        server.handle(*message)


if __name__ == "__main__":
    logger.remove()
    logger.add(sys.stderr, level="INFO", format="engine: {message}")
    asyncio.run(serve(*map(int, sys.argv[1:])))
