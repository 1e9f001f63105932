"""Bringing a trainer back to where it was: from the last checkpoint, through the updates since."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from loguru import logger

from miles_core.training.cell import TrainerCell
from miles_core.training.journal import Journal
from miles_core.training.worker import Worker
from miles_core.types.errors import MilesError

T = TypeVar("T")


class Recovery:
    """The rollout side sees only a pause: the version, the ledger and the logs do not go back."""

    def __init__(self, cell: TrainerCell, inputs: frozenset[str], max_restarts: int, folder: Path | None) -> None:
        self._cell, self._inputs, self._max_restarts = cell, inputs, max_restarts
        self._checkpoint: tuple[Path, bool] | None = None
        self._journal = Journal(folder)
        # By step, from the checkpoint's on: the journal's length when it had ended.
        self._ends = {0: 0}
        self._provider_states: dict[str, Any] = {}
        self.is_offloaded = self._is_restored = False
        self.restarts = self.restarts_in_a_row = 0
        # One thing at a time, as an evaluator may export while a new server is being sent weights.
        self._turn = asyncio.Lock()

    def begin_at(self, step: int, checkpoint: tuple[Path, bool] | None, provider_states: dict[str, Any]) -> None:
        """`checkpoint` is the arguments of `Worker.load`, or None for the starting model."""
        self._checkpoint, self._provider_states, self._ends = checkpoint, provider_states, {step: 0}
        self._journal.clear()

    def note_call(self, *call: Any) -> None:
        self._journal.add(call)

    def note_end_of(self, step: int) -> None:
        self._ends[step] = self._journal.length

    async def go_back_to(self, step: int) -> None:
        """Replace the trainer with one that has been through no later step. For a run that is ending."""
        if self._cell.failure is not None or self._cell.is_hung:
            raise MilesError(f"The trainer is lost, so step {step} cannot be written.")
        self._journal.length = self._ends[step]
        logger.info("Going back to step {}, from {}.", step, self._origin)
        async with self._turn:
            await self._cell.discard()
            await self.restore()

    @property
    def is_ready(self) -> bool:
        return self._cell.is_up and self._is_restored and not self._cell.is_hung

    @property
    def _origin(self) -> str:
        return str(self._checkpoint[0].parent) if self._checkpoint else "the starting model"

    async def restore(self) -> None:
        cell, self._is_restored, entries = self._cell, False, self._journal.entries()
        await cell.launch()
        await cell.call("load its models", Worker.start, self._inputs)
        if self._checkpoint is not None:
            await cell.call("load a checkpoint", Worker.load, *self._checkpoint)
        await cell.call("load its providers' state", Worker.load_provider_states, self._provider_states)
        for call in entries:
            await cell.call("repeat an update", *call)
        if self.is_offloaded:
            await cell.call("offload", Worker.set_offloaded, True)
        self._is_restored = True

    async def with_restarts(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do the work, from its start again if the trainer is lost on the way."""
        async with self._turn:
            while True:
                if needs_restart := not (self._cell.is_up and self._is_restored):
                    self._count_restart()
                try:
                    if needs_restart:
                        await self.restore()
                    return await work()
                except MilesError:
                    if self._cell.failure is None:
                        raise

    def _count_restart(self) -> None:
        reason = str(self._cell.failure or "Its ranks were ended after an error.")
        if self.restarts_in_a_row >= self._max_restarts:
            raise MilesError(
                f"The trainer is lost, after {self.restarts_in_a_row} restarts in a row "
                f"(--trainer-max-restarts). {reason}"
            )
        self.restarts, self.restarts_in_a_row = self.restarts + 1, self.restarts_in_a_row + 1
        # Each step has one entry that is no update.
        updates = self._journal.length - (len(self._ends) - 1)
        logger.warning("{} Restarting it from {}, and repeating {} updates.", reason, self._origin, updates)

    def close(self) -> None:
        self._journal.clear()
