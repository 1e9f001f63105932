"""A write that the disk refuses, as one message with the path."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from miles_core.types.errors import MilesError, foreign_cause

# By text, as safetensors and tokenizers raise errors of their own, and those of other processes arrive as text.
_NO_ROOM = re.compile("No space left on device|Dis[ck] quota exceeded|File too large")


class CannotWrite(MilesError):
    """It has no cause, as a traceback would say nothing more."""

    def __init__(self, path: Path | str, reason: str) -> None:
        super().__init__(path, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot write {self.args[0]}: {self.reason}."


def lacks_room(error: BaseException) -> bool:
    return _NO_ROOM.search(str(error)) is not None


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Put the path on what the disk refuses in the block. The outermost path is named, not a scratch folder's."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CannotWrite | OSError):
            reason = error.reason if isinstance(error, CannotWrite) else error.strerror or str(error)
        elif found := _NO_ROOM.search(f"{error} {foreign_cause(error)}"):
            reason = found[0]
        else:
            raise
        raise CannotWrite(path, reason) from None


@contextmanager
def plain_full_disk(folder: Path) -> Iterator[None]:
    """Leave out the traceback of a full disk that a provider met. Only its own error can name the file."""
    try:
        yield
    except Exception as error:
        if (cause := foreign_cause(error)) is None or not lacks_room(cause):
            raise
        raise MilesError(f"{str(error).rstrip('.')}. The run writes to {folder}.") from None
