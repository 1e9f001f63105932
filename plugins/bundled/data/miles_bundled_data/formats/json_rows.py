"""JSON Lines, a JSON array of objects, and indented objects one after another."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TextIO

from miles_bundled_data.formats import row as limits
from miles_bundled_data.formats.row import Row, check_text, is_too_deep, too_deep, too_large
from miles_core import InputError

_CHUNK = 1 << 20
# Files joined with `cat` have a byte-order mark on later lines too.
_BLANK = " \t\r\n\ufeff"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.80} appears twice")
    return fields


def _exact(text: str) -> float | str:
    """A number that no float would have been printed as stays text, so that it keeps its value."""
    number = float(text)
    if (len(text) <= 15 and 1e-300 < abs(number) < 1e300) or repr(number) == text:
        return number
    digits = len(text.lower().partition("e")[0].replace(".", "").lstrip("-0"))
    if not digits or not number or math.isinf(number):
        return text if digits else number
    return number if Decimal(text) in (Decimal(repr(number)), Decimal(f"{number:.{digits - 1}e}")) else text


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys, parse_float=_exact)


def json_rows(stream: TextIO, path: str) -> Iterator[Row]:
    number, line = 1, stream.readline(_CHUNK)
    while line and not line.strip(_BLANK):
        number, line = number + line.count("\n"), stream.readline(_CHUNK)
    start = line.strip(_BLANK)
    if start.startswith("[") or start == "{":
        return _Document(stream, f"{path}, line", number, line).rows()
    if not line.endswith("\n"):
        line += stream.readline(limits.MAX_CHARACTERS + 1)
    return _lines(stream, f"{path}, line", number, line)


def _lines(stream: TextIO, place: str, number: int, line: str) -> Iterator[Row]:
    decode, readline, longest = DECODER.raw_decode, stream.readline, limits.MAX_CHARACTERS
    while line:
        if len(line) > longest or not line.isascii():
            check_text(line, f"{place} {number}")
        if text := line.strip(_BLANK):
            try:
                fields, end = decode(text)
                if end < len(text):
                    raise json.JSONDecodeError("Extra data", text, end)
            except RecursionError:
                raise too_deep(f"{place} {number}") from None
            except ValueError as error:
                if not text.isspace():
                    raise _invalid(f"{place} {number}", error, text, " Each line must be one object.") from None
            else:
                yield _row(fields, text, place, number)
        number, line = number + 1, readline(longest + 1)


def _row(fields: Any, text: str, place: str, number: int) -> Row:
    if type(fields) is not dict:
        raise InputError(f"{place} {number} holds a {type(fields).__name__}. Each row must be one JSON object.")
    depth = limits.MAX_DEPTH
    if len(text) > 2 * depth and text.count("{") + text.count("[") > depth and is_too_deep(fields):
        raise too_deep(f"{place} {number}")
    return Row(fields, place, number)


def _invalid(origin: str, error: ValueError, text: str, advice: str = "") -> InputError:
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{origin} is not valid JSON: {error}.")
    found = repr(text[error.pos : error.pos + 20]) if error.pos < len(text) else "the end"
    return InputError(f"{origin} is not valid JSON: {error.msg.removesuffix(' at')} at {found}.{advice}")


class _Document:
    """Its rows need not keep to lines. They are read one at a time, as the file may be larger than memory."""

    def __init__(self, stream: TextIO, place: str, line: int, text: str) -> None:
        self._stream, self._place, self._line, self._text, self._at = stream, place, line, text, 0

    def rows(self) -> Iterator[Row]:
        if not self._take("["):
            while self._next_character():
                yield self._next_row()
            return
        if not self._take("]"):
            yield self._next_row()
            while self._take(","):
                yield self._next_row()
            if not self._take("]"):
                raise InputError(f"{self._origin} is not valid JSON: a comma or the array's ] is missing.")
        if self._next_character():
            raise InputError(f"{self._origin} is not valid JSON: there is more after the array's end.")

    @property
    def _origin(self) -> str:
        return f"{self._place} {self._line}"

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        more = self._stream.read(max(_CHUNK, len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, end), end

    def _next_character(self) -> str:
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        is_there = self._next_character() == character
        self._at += is_there
        return is_there

    def _next_row(self) -> Row:
        if self._next_character() == "]":
            raise InputError(f"{self._origin} is not valid JSON: there is a comma after the last row.")
        while True:
            text, start = self._text, self._at
            try:
                fields, end = DECODER.raw_decode(text, start)
                break
            except RecursionError:
                raise too_deep(self._origin) from None
            except json.JSONDecodeError as error:
                # What has been read may end inside the row.
                is_cut = error.msg.startswith("Unterminated") or len(text) - error.pos < 20
                if is_cut and len(text) - start > limits.MAX_CHARACTERS:
                    raise too_large(self._origin) from None
                if not (is_cut and self._read_more()):
                    line = self._line + text.count("\n", start, error.pos)
                    raise _invalid(f"{self._place} {line}", error, text) from None
            except ValueError as error:
                raise _invalid(self._origin, error, text) from None
        check_text(text[start:end], self._origin)
        row = _row(fields, text[start:end], self._place, self._line)
        self._move_to(end)
        return row
