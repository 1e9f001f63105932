"""The calls that have changed the trainer since its last checkpoint."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from miles_core.types.errors import MilesError


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Small tensors pickle ten times as fast through NumPy."""
        import torch

        if type(value) is torch.Tensor and value.dtype in (torch.float32, torch.int64, torch.bool):
            return torch.from_numpy, (value.numpy(force=True),)
        return NotImplemented


class Journal:
    """It is kept in a nameless file, as checkpoints may be far apart."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self.length = folder, 0
        self._file: IO[bytes] | None = None
        self._failure: str | None = None

    def add(self, entry: Any) -> None:
        """If that fails, the run goes on, and the checkpoint that it may yet write gets the journal's room."""
        self.length += 1
        try:
            if self._failure is None:
                self._file = self._file or tempfile.TemporaryFile(dir=self._folder, prefix=".partial-")  # noqa: SIM115
                self._file.seek(0, 2)
                _Pickler(self._file).dump(entry)
                self._file.flush()
        except OSError as error:
            self._close()
            self._failure = str(error)

    def entries(self) -> Iterator[Any]:
        if self._failure is not None and self.length:
            raise MilesError(
                f"The updates since the last checkpoint could not be noted in {self._folder}: {self._failure}"
            )
        return self._read()

    def _read(self) -> Iterator[Any]:
        if self._file is not None:
            self._file.seek(0)
            for _ in range(self.length):
                yield pickle.load(self._file)

    def clear(self) -> None:
        self._close()
        self._failure, self.length = None, 0

    def _close(self) -> None:
        file, self._file = self._file, None
        with suppress(OSError):
            if file is not None:
                file.close()
