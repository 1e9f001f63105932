"""A set of trainer ranks that live and die together."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from miles_core.deadlines import Overdue, deadline
from miles_core.errors import MilesError, WorkerLost
from miles_core.plugins.parts import Part
from miles_core.plugins.plan import Plan
from miles_core.training.protocols import Launcher
from miles_core.training.worker import Worker
from miles_core.weights.publisher import Publisher

# When a rank dies, the others fail first. Ray takes up to 15 s to notice a dead machine.
_DEATH_NOTICE_SECONDS = 20


class TrainerCell:
    def __init__(self, plan: Plan, folder: Path | None, launcher: Part[Launcher], publisher: Publisher | None) -> None:
        self._build, self._timeout = partial(Worker, plan, folder), plan.config.train.timeout
        self._launcher, self._publisher = launcher, publisher
        self._workers: Sequence[Any] = ()
        self._busy, self._launches = False, 0
        self.is_apart = False
        """Its ranks are processes that can be ended and launched again."""
        self.loss: MilesError | None = None
        """Why its ranks died or hung, if they did."""
        self.is_hung = False
        """Its rank, which cannot be ended, is still in a call that took too long."""

    @property
    def is_up(self) -> bool:
        return bool(self._workers)

    async def launch(self) -> None:
        await self._end()
        self.loss, self._launches = None, self._launches + 1
        async with self._watching("start its ranks"):
            self._workers = await self._launcher.value.launch(self._build)
        self.is_apart = all(hasattr(worker, "end") for worker in self._workers)
        if address := await self.call("open its process group", Worker.listen):
            await self.call("form its process group", Worker.join, *address)

    async def call(self, purpose: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a method of `Worker` on every rank, and return the first rank's result."""
        return (await self.call_all(purpose, function, *arguments))[0]

    async def call_all(self, purpose: str, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        if not self._workers:
            raise MilesError(f"The trainer cannot {purpose}, as its ranks have ended.")
        async with self._watching(purpose):
            self._busy = True
            calls = [asyncio.ensure_future(worker.call(function, *arguments)) for worker in self._workers]
            try:
                failure, stuck = await _first_failure(calls)
            finally:
                for call in calls:
                    call.cancel()
                await asyncio.gather(*calls, return_exceptions=True)
            self._busy = False
            if stuck:
                await self._end()
            if failure is not None:
                raise failure
            return [call.result() for call in calls]

    @asynccontextmanager
    async def _watching(self, purpose: str) -> AsyncIterator[None]:
        try:
            async with deadline(self._timeout, f"the trainer to {purpose}", "--train-timeout"):
                with self._launcher.blame():
                    yield
        except MilesError as error:
            if self.is_apart and (isinstance(error, Overdue) or isinstance(error.__cause__, WorkerLost)):
                self.loss = error
                await self._end()
            self.is_hung |= isinstance(error, Overdue) and not self.is_apart
            raise

    async def _end(self) -> None:
        workers, self._workers = self._workers, ()
        if self.is_apart:
            await asyncio.gather(*(worker.end() for worker in workers))

    async def update_weights(self, version: int, again: bool) -> int | None:
        """Send the weights to the engine. Returns the version that was sent, or None if nothing was."""
        if self._publisher is None or (version == self._publisher.published and not again):
            return None
        run_sender = partial(self.call, "send its weights", Worker.send_weights)
        try:
            await self._publisher.publish(version, run_sender, self._launches)
        except MilesError as error:
            # The publisher's deadline is the earlier one, so it is what finds ranks that hang while sending.
            if self.is_apart and self._busy and isinstance(error.__cause__, Overdue):
                self.loss = error
                await self._end()
            raise
        return version

    async def discard(self) -> None:
        """End the ranks, so that new ones have their memory."""
        if self.is_apart:
            return await self._end()
        await self.close()
        await self._end()
        # A model's modules refer to each other, and the run has frozen what its start left.
        gc.unfreeze()
        gc.collect()

    async def close(self) -> None:
        # Ranks that are still in an abandoned call would not answer; their launcher ends them.
        if self._workers and not self._busy:
            await self.call("close", Worker.close)


async def _first_failure(calls: list[asyncio.Future[Any]]) -> tuple[BaseException | None, bool]:
    """A death before any other error, and whether some ranks still wait for the one that failed."""
    errors: list[BaseException] = []
    pending = set(calls)
    while pending and not any(isinstance(error, WorkerLost) for error in errors):
        patience = _DEATH_NOTICE_SECONDS if errors else None
        done, pending = await asyncio.wait(pending, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            break
        errors += filter(None, (call.exception() for call in calls if call in done))
    return min(errors, key=lambda error: not isinstance(error, WorkerLost), default=None), bool(pending)
