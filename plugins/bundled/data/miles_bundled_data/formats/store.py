"""Rows kept in a nameless file, so that memory does not grow with the data, and an edit cannot reach a running job."""

import marshal
import tempfile
import weakref
from array import array
from contextlib import suppress
from typing import IO

from miles_bundled_data.formats.row import Notation, Row
from miles_core import InputError


class RowStore:
    """All rows are appended before any is read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115
        self.close = weakref.finalize(self, _discard, self._file)
        self._ends = array("Q", [0])
        self._files: list[tuple[str, dict[str, Notation] | None]] = []
        self.size = 0
        """It is in bytes."""

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, row: Row) -> None:
        if not self._files or self._files[-1][0] != row.place:
            self._files.append((row.place, row.notations))
        try:
            self.size += self._file.write(marshal.dumps((row.fields, len(self._files) - 1, row.number, row.has_files)))
        except OSError as error:
            raise InputError(
                f"Cannot keep a copy of the data in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
            ) from None
        self._ends.append(self.size)

    def __getitem__(self, index: int) -> Row:
        self._file.seek(start := self._ends[index])
        fields, file, number, has_files = marshal.loads(self._file.read(self._ends[index + 1] - start))
        place, notations = self._files[file]
        return Row(fields, place, number, notations, has_files)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):
        file.close()
