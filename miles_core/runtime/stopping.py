"""A graceful stop on Ctrl-C, a scheduler's signal or a closed terminal."""

import asyncio
import os
import signal
import stat
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from loguru import logger

from miles_core.runtime.event_loop import run_on_own_loop
from miles_core.runtime.user_code import Calls, run_calls

T = TypeVar("T")
# Wrappers such as `timeout` send one signal twice: to the process, and to its group.
_ECHO_SECONDS = 1.0
# A scheduler kills about 30 s after its signal, so the checkpoint waits no longer than this for episodes to clean up.
_CLEAN_UP_SECONDS = 5.0
_INSISTENT = (signal.SIGINT, signal.SIGTERM)
# These are left alone where they are ignored, as under nohup, or the program has a use for them.
_OTHERWISE_FATAL = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Stopped(Exception):
    pass


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls, self._noticed = Calls(), asyncio.Event()
        self._requested_at = 0.0

    def request(self, signal_number: int, *_: Any) -> None:
        """Ask for a stop, from a signal handler or any thread. A second Ctrl-C or SIGTERM does not wait."""
        if signal_number == signal.SIGHUP:
            _leave_closed_terminal()
        is_echo = signal_number not in _INSISTENT or time.monotonic() - self._requested_at < _ECHO_SECONDS
        if self.signal is not None and is_echo:
            return
        if self.signal is not None or self._loop is None:
            raise KeyboardInterrupt(signal_number)
        self.signal, self._requested_at = signal_number, time.monotonic()
        # At once, as the loop may have many blocking rewards to run before its next callback.
        self._calls.stop()
        self._loop.call_soon_threadsafe(self._notice)

    def _notice(self) -> None:
        logger.warning("Stopping with a checkpoint. Another Ctrl-C or SIGTERM stops at once, without one.")
        self._noticed.set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._loop, token = asyncio.get_running_loop(), run_calls.set(self._calls)
        numbers = [*_INSISTENT, *(n for n in _OTHERWISE_FATAL if signal.getsignal(n) == signal.SIG_DFL)]
        on_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self.request) for number in numbers if on_main_thread}
        try:
            yield
        finally:
            self._loop = None
            run_calls.reset(token)
            for number, handler in previous.items():
                signal.signal(number, handler)

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        """Do work that can be abandoned and done again after a resume. Raises `Stopped` in its place."""
        if self.signal is not None:
            work.close()
            raise Stopped
        task, noticed = asyncio.create_task(work), asyncio.create_task(self._noticed.wait())
        try:
            await asyncio.wait([task, noticed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            noticed.cancel()
            if task.cancel():
                await asyncio.wait([task], timeout=_CLEAN_UP_SECONDS)
        if self.signal is None:
            return task.result()
        # Whatever the work made of its episodes being cancelled, it is not to be trusted.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        raise Stopped


def _undo_in_fork() -> None:
    """A reward's forked process must die of `terminate()`, not ask a copy of the run to stop."""
    for number in (*_INSISTENT, *_OTHERWISE_FATAL):
        if isinstance(getattr(signal.getsignal(number), "__self__", None), StopRequest):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


os.register_at_fork(after_in_child=_undo_in_fork)


def _leave_closed_terminal() -> None:
    """Send output nowhere if its terminal is gone, since every write there would fail."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if stat.S_ISCHR(os.fstat(descriptor).st_mode) and not os.isatty(descriptor):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def run_to_end(main: Callable[[StopRequest], Coroutine[Any, Any, T]]) -> T:
    """Run `main` on an event loop of its own, from a program or a notebook."""
    stop = StopRequest()
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # A notebook's own event loop has this thread.
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(run_on_own_loop, main(stop))
            try:
                return result.result()
            except KeyboardInterrupt:
                stop.request(signal.SIGINT)
                return result.result()
    return run_on_own_loop(main(stop))
