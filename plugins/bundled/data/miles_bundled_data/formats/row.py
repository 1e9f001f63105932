"""A row of any format, and the limits on one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miles_core import InputError

MAX_CHARACTERS = 1 << 27
MAX_DEPTH = 100


@dataclass(slots=True)
class Notation:
    """This is what the cells of a column show of how it writes numbers."""

    comma: str = ""
    """It names the first cell that is a number only if the comma is the decimal mark."""
    point: str = ""
    """It names the first cell that is a number only if the point is the decimal mark."""
    has_text: bool = False


@dataclass(slots=True)
class Row:
    fields: dict[str, Any]
    place: str
    """This is the file and what is counted in it, such as `a.csv, line`."""
    number: int
    notations: dict[str, Notation] | None = None
    """In a table with semicolons, it holds each column's. The rows of a file share them."""
    has_files: bool = False
    """It may hold the bytes of image files, at any depth. All its other values are JSON's."""

    @property
    def origin(self) -> str:
        return f"{self.place} {self.number}"

    @property
    def folder(self) -> Path:
        """Its relative paths count from here: beside its file, in its dataset's folder, or the working directory."""
        source = Path(self.place.rpartition(", ")[0])
        return source.parent if source.is_file() else source if source.is_dir() else Path()


def folded(name: str) -> str:
    """Columns are matched whatever their letter case and the spaces around them."""
    return name.strip().casefold()


def too_large(origin: str) -> InputError:
    return InputError(f"{origin} is longer than the limit of {MAX_CHARACTERS:,} characters for a row.")


def too_deep(origin: str) -> InputError:
    return InputError(f"{origin} is nested deeper than the limit of {MAX_DEPTH} levels.")


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        items = (item for nest in level for item in (nest.values() if isinstance(nest, dict) else nest))
        if not (level := [item for item in items if isinstance(item, (dict, list))]):
            return False
    return True


def check_text(text: str, origin: str) -> None:
    """Bytes that could not be decoded are in it as lone surrogates."""
    if len(text) > MAX_CHARACTERS:
        raise too_large(origin)
    try:
        text.encode()
    except UnicodeError:
        raise InputError(f"{origin} is not UTF-8 text. Save the file as UTF-8.") from None
