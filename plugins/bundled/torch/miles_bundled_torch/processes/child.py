"""The driver's end of a child process, and their messages."""

import asyncio
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

from miles_core import MilesError, WorkerLost


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(8) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """Raise EOFError or ConnectionError once the other side is gone. Only the two processes hold the socket."""
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8))))


async def messages(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    """Yield to the child all that the driver sends. Once the driver is gone, end the process without waiting."""

    def watch(driver: int) -> None:
        # A fork of the driver may hold the socket open.
        while os.getppid() == driver:
            time.sleep(1)
        os.killpg(0, signal.SIGKILL)

    # A scheduler sends it to every process of a job, and the driver needs this one to save.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            yield await receive(reader)
    os.killpg(0, signal.SIGKILL)


def portable(error: BaseException) -> MilesError:
    """Return the error as one of our own, which are sure to unpickle."""
    if isinstance(error, MilesError):
        return error
    wrapped = MilesError(f"{type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


class ChildProcess:
    def __init__(self, module: str, *shared: int, environment: Mapping[str, str] = {}) -> None:
        """The module is run with the descriptor of its socket, and the shared ones."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), *shared
            command = [sys.executable, "-P", "-m", module, *map(str, descriptors)]
            # In a session of its own, as Ctrl-C is the driver's to handle. It ends when the socket does.
            self._process = subprocess.Popen(
                command,
                env={**environment, **os.environ},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.alive = True
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._listening: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._listening = asyncio.create_task(self._listen(reader))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    id, result, error = await receive(reader)
                    if (reply := self._replies.get(id)) and not reply.done():
                        reply.set_result((result, error))
        finally:
            self.alive = False
            self._writer.close()
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_result((None, self._death()))

    async def call(self, method: str, *arguments: Any) -> Any:
        """The message is sent before anything is awaited, so calls arrive in the order in which they were made."""
        if not self.alive:
            raise self._death()
        id = next(self._ids)
        self._replies[id] = asyncio.get_running_loop().create_future()
        send(self._writer, (id, method, arguments))
        try:
            result, error = await self._replies[id]
        except asyncio.CancelledError:
            if self.alive and method == "generate":
                send(self._writer, (id, "cancel", ()))
            raise
        finally:
            del self._replies[id]
        if error is not None:
            raise error
        return result

    def _death(self) -> WorkerLost:
        return WorkerLost(f"its process {self._process.pid} died.")

    async def end(self) -> int:
        with suppress(ProcessLookupError):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
        if self._listening is None:
            self._socket.close()
        else:
            # A process that it started may hold the other end.
            self._writer.transport.abort()
            await self._listening
        return await asyncio.to_thread(self._process.wait)
