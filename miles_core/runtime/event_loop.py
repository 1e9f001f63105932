"""The event loop of a run, which users' code can neither end nor keep alive."""

import asyncio
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from loguru import logger

from miles_core.types.errors import MilesError

T = TypeVar("T")
_LAST_WAIT_SECONDS = 5.0


def run_on_own_loop(main: Coroutine[Any, Any, T]) -> T:
    """Run the coroutine as `asyncio.run` does."""

    async def without_exit() -> T:
        try:
            return await main
        except SystemExit as error:
            raise MilesError(f"The run was ended by sys.exit({error.code!r}).") from error

    with asyncio.Runner(loop_factory=_EventLoop) as runner:
        return runner.run(without_exit())


async def in_own_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Wait for a blocking call on a new thread. Unlike `asyncio.to_thread`, any number of these run at once."""
    result: Future[T] = Future()
    threading.Thread(target=_fulfil, args=(result, partial(function, *arguments)), daemon=True).start()
    return await asyncio.wrap_future(result)


class _EventLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._threads = _DaemonThreads()
        self._chosen: Executor | None = None
        # As many as asyncio's own pool has, but a call that was given up on frees its place.
        self._places = asyncio.Semaphore(min(32, (os.cpu_count() or 1) + 4))

    def run_until_complete(self, future: Any) -> Any:
        """Go on after a task's `sys.exit`, which asyncio raises out of the loop as well as in whoever awaits it."""
        future = asyncio.ensure_future(future, loop=self)
        while True:
            try:
                return super().run_until_complete(future)
            except SystemExit as error:
                modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
                if future.done() or asyncio.Handle.__module__ not in modules:
                    raise

    def set_default_executor(self, executor: Executor) -> None:
        self._chosen = executor

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        if (executor := executor or self._chosen) is not None:
            return super().run_in_executor(executor, func, *args)

        async def call() -> T:
            async with self._places:
                return await asyncio.wrap_future(self._threads.submit(partial(func, *args)))

        return self.create_task(call())

    async def shutdown_default_executor(self, *timeout: Any) -> None:
        if stuck := self._threads.close(_LAST_WAIT_SECONDS):
            logger.warning("Leaving {} threads behind, whose calls were given up on and have not returned.", stuck)


class _DaemonThreads:
    """Python does not wait for this pool's threads when it exits."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def submit(self, function: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        self._jobs.put((result, function))
        if not self._idle.acquire(blocking=False):
            self._threads.append(threading.Thread(target=self._serve, name="miles-thread", daemon=True))
            self._threads[-1].start()
        return result

    def _serve(self) -> None:
        while job := self._jobs.get():
            _fulfil(*job)
            # An idle thread must not keep its last call's tensors alive.
            del job
            self._idle.release()

    def close(self, seconds: float) -> int:
        """End the threads, and return how many are still in a call after that long."""
        end = time.monotonic() + seconds
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(max(0, end - time.monotonic()))
        return sum(thread.is_alive() for thread in self._threads)


def _fulfil(result: Future[T], function: Callable[[], T]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(function())
        except StopIteration as error:
            # asyncio cannot pass this one on, and would leave the caller waiting.
            result.set_exception(RuntimeError(f"it raised {error!r}").with_traceback(error.__traceback__))
        except BaseException as error:
            result.set_exception(error)
