"""Timing work that overlaps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """It counts the time during which at least one block was running."""

    def __init__(self) -> None:
        self._running, self._since, self._seconds = 0, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return self._seconds + (time.perf_counter() - self._since if self._running else 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._seconds, self._since, self._running = self.seconds, time.perf_counter(), self._running + 1
        try:
            yield
        finally:
            self._seconds, self._since, self._running = self.seconds, time.perf_counter(), self._running - 1
