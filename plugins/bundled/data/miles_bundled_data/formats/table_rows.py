"""CSV and TSV. Every cell stays text, so that `027` and `1.10` are what was typed."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from loguru import logger

from miles_bundled_data.formats import row as limits
from miles_bundled_data.formats.decimals import with_notations
from miles_bundled_data.formats.row import Row, check_text, folded
from miles_core import InputError

_HEADER_WITHIN_LINES = 30
_TOTALS = ("total", "totals", "grand total", "sum")
_QUOTING = 'Put a cell that holds a separator, a quote or a line break in quotes, and write its own quotes as "".'


@dataclass(frozen=True)
class _Header:
    separator: str
    line: int
    """It counts from 0."""
    cells: list[str]


def table_rows(stream: TextIO, path: str, likely_columns: Collection[str], separators: str) -> Iterator[Row]:
    """`separators` are in the order of preference."""
    place = f"{path}, line"
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CHARACTERS))
    lines = _checked_lines(stream, place)
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    if (header := _find_header(top, {folded(name) for name in likely_columns}, separators)) is None:
        return
    _check_title(top[: header.line], header, place)
    rows = _rows(chain(top[header.line :], lines), header, place)
    yield from with_notations(rows) if header.separator == ";" else rows


def _rows(lines: Iterator[str], header: _Header, place: str) -> Iterator[Row]:
    # Elsewhere, spaces at the start of a cell are part of its text.
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)
    records = _records(lines, header, is_spaced, place)
    number, cells = next(records)
    names = [cell.strip() for cell in cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{place} {number} has the column {repeated[0]!r:.80} twice.")
    width, has_unnamed = len(names), "" in names
    header_cells, row = cells, None
    for number, cells in records:
        if len(cells) != width:
            if any(cell.strip() for cell in cells[width:]) or any(names[len(cells) :]):
                counts = f"{len(cells)} cells, but the header in line {header.line + 1} has {width}"
                raise InputError(f"{place} {number} has {counts}: {names!r:.200}. {_QUOTING}")
            cells = (cells + [""] * width)[:width]
        if cells == header_cells:
            raise InputError(f"{place} {number} repeats the header. To read several files, give a folder or a glob.")
        row = Row(dict(zip(names, cells, strict=True)), place, number)
        if has_unnamed:
            _drop_unnamed(row, names, cells)
        yield row
    if row is not None and width > 1 and folded(next(filter(str.strip, cells))).rstrip(":") in _TOTALS:
        raise InputError(f"{row.origin} looks like a row of totals, not like data. Remove it.")


def _checked_lines(stream: TextIO, place: str) -> Iterator[str]:
    longest = limits.MAX_CHARACTERS
    for number, line in enumerate(iter(lambda: stream.readline(longest + 1), ""), 1):
        if len(line) > longest or not line.isascii():
            check_text(line, f"{place} {number}")
        yield line.removeprefix("\ufeff")


def _cells_of(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator), [])
    return []


def _find_header(top: list[str], likely: set[str], separators: str) -> _Header | None:
    """Return the line and separator that give the most of the likely names, or else the first line."""

    def merit(header: _Header) -> tuple[int, int, int]:
        return len(likely & {folded(cell).strip('"') for cell in header.cells}), -header.line, len(header.cells)

    # What follows an open quote is inside a cell.
    end = next((number + 1 for number, line in enumerate(top) if line.count('"') % 2), len(top))
    headers = [
        _Header(separator, number, _cells_of(line, separator))
        for number, line in enumerate(top[:end])
        if line.strip(separators + ' "\n').strip() and not line.startswith("sep=")
        for separator in separators
    ]
    # A lone word further down is a value.
    return max((h for h in headers if h.line == headers[0].line or len(h.cells) > 1), key=merit, default=None)


def _check_title(above: list[str], header: _Header, place: str) -> None:
    """A title is passed over. Anything more might be data."""
    for number, line in enumerate(above, 1):
        if line.startswith("```"):
            raise InputError(f"{place} {number} is a code fence. Remove it, and the one at the end.")
        filled = [cell for cell in _cells_of(line, header.separator) if cell.strip()]
        if len(filled) > 1:
            raise InputError(
                f"{place} {header.line + 1} looks like the header, but line {number} above it has cells too. Remove "
                "what is above the header, or name the first line's columns with --input-key and --label-key."
            )
        if filled:
            logger.info("{} {} is above the header, and is taken for a title: {!r:.80}", place, number, filled[0])


def _records(lines: Iterator[str], header: _Header, is_spaced: bool, place: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the records that are not blank, each with its first line."""
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=is_spaced, strict=True)
    number = first = header.line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.too_large(f"{place} {number}") from None
        raise InputError(f"{place} {number} has a quote that is not closed at the end of a cell. {_QUOTING}") from None


def _drop_unnamed(row: Row, names: list[str], cells: list[str]) -> None:
    """The first may be the index that pandas writes. Text in another has most likely slipped out of its cell."""
    del row.fields[""]
    for column, (name, cell) in enumerate(zip(names, cells, strict=True)):
        if column and not name and cell.strip():
            raise InputError(f"{row.origin} has {cell!r:.80} in column {column + 1}, which has no name. {_QUOTING}")
