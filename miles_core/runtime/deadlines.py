"""Deadlines that say what they waited for."""

import asyncio
import bisect
import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

from miles_core.types.errors import MilesError

T = TypeVar("T")
_CLEAN_UP_SECONDS = 30


class Overdue(MilesError):
    pass


@asynccontextmanager
async def deadline(seconds: float, waiting_for: str, flag: str) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as clock:
            yield clock
    except TimeoutError:
        if not clock.expired():
            raise
        raise Overdue(f"Gave up waiting for {waiting_for} after {seconds:g} s ({flag}).") from None


class QueueDeadline:
    """This is a deadline for calls that may wait in line. A call's clock starts again when an earlier call is answered.

    So time in a queue that moves does not count, yet a stuck call ends however many later ones pass it.
    """

    def __init__(self, seconds: float, waiting_for: str, flag: str) -> None:
        self._seconds, self._waiting_for, self._flag = seconds, waiting_for, flag
        self._tickets = itertools.count()
        self._answered: deque[tuple[int, float]] = deque()  # Recent (ticket, time), both rising.

    @asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        loop, ticket = asyncio.get_running_loop(), next(self._tickets)
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            earlier = bisect.bisect_left(self._answered, (ticket,))
            if earlier and (due := self._answered[earlier - 1][1] + self._seconds) > loop.time():
                timer = loop.call_at(due, look)
            else:
                clock.reschedule(loop.time())

        async with deadline(self._seconds, self._waiting_for, self._flag) as clock:
            clock.reschedule(None)
            timer = loop.call_later(self._seconds, look)
            try:
                yield
            finally:
                timer.cancel()
        while self._answered and self._answered[-1][0] > ticket:
            self._answered.pop()
        while self._answered and self._answered[0][1] + self._seconds < loop.time():
            self._answered.popleft()
        self._answered.append((ticket, loop.time()))


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Do as `asyncio.gather` does, but let the first error end the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        if unfinished := [task for task in tasks if task.cancel()]:
            await asyncio.wait(unfinished, timeout=_CLEAN_UP_SECONDS)
