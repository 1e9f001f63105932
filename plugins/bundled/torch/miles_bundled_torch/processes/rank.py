"""The process of one rank. Its argument is the descriptor of its socket."""

import asyncio
import os
import pickle
import socket
import sys
from typing import Any

from loguru import logger

from miles_bundled_torch.in_process import compute
from miles_bundled_torch.processes.child import messages, portable, send


class Server:
    def build(self, import_paths: list[str], pickled: bytes) -> None:
        sys.path += [path for path in import_paths if path not in sys.path]
        build, rank = pickle.loads(pickled)
        logger.remove()
        if rank.index == 0:
            logger.add(sys.stderr, level="INFO", format="trainer: {message}")
        self._worker = build(rank)

    def call(self, pickled: bytes) -> Any:
        function, arguments = pickle.loads(pickled)
        return function(self._worker, *arguments)


async def serve(connection: int) -> None:
    os.set_inheritable(connection, False)
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=connection))
    server, calls = Server(), set[asyncio.Task[None]]()

    async def answer(id: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            send(writer, (id, await compute(getattr(server, method), *arguments), None))
        except BaseException as error:
            send(writer, (id, None, portable(error)))

    async for message in messages(reader):
        calls.add(call := asyncio.create_task(answer(*message)))
        call.add_done_callback(calls.discard)


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
