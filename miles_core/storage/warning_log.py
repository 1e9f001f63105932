"""The warnings of a run, kept in its folder for the report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loguru import logger

from miles_core.storage.episode_logs import encode
from miles_core.types.errors import describe
from miles_core.types.redaction import redact

WARNINGS = "warnings.jsonl"


class WarningLog:
    def __init__(self, step: int) -> None:
        self.step = step
        """This is the last step that was logged."""
        self._path: Path | None = None
        self._early: list[str] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Keep what this process warns of within the block, and the error that ends it."""
        sink = logger.add(lambda text: self._add(text.record["message"]), level="WARNING", diagnose=False)
        try:
            yield
        except Exception as error:
            self._add(f"The run failed: {describe(error)}")
            raise
        finally:
            # A plugin may have removed every handler.
            with suppress(ValueError):
                logger.remove(sink)

    def begin(self, folder: Path) -> None:
        """Start writing. Until now the run could be refused, which must leave the folder as it was."""
        self._path = folder / WARNINGS
        while self._early:
            self._add(self._early.pop(0))

    def _add(self, message: str) -> None:
        if self._path is None:
            return self._early.append(message)
        # The warning may be that the disk is full.
        with suppress(OSError), self._path.open("a", encoding="utf-8") as stream:
            stream.write(encode({"step": self.step, "message": redact(message)}) + "\n")
