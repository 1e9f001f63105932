"""Numbers in a table with semicolons, which is how a spreadsheet saves CSV where the comma is the decimal mark."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing

from miles_bundled_data.formats.row import Notation, Row
from miles_bundled_data.formats.store import RowStore

# With a sign, an exponent, and a currency or a unit of one word, if it has them.
_NUMBER = (
    r"\s*(?P<start>[-\u2212]?(?:[A-Z]{{0,2}}[$€£¥₹₽₺]\s?|(?:CHF|EUR|USD|GBP)\s?)|[a-zA-Z]\s?=\s?|)(?P<sign>[-+\u2212]?)"
    r"(?P<whole>[0-9]*|[1-9][0-9]{{0,2}}"
    r"(?P<groups>[{thousands} '\u2019\xa0\u202f])[0-9]{{3}}(?:(?P=groups)[0-9]{{3}})*)"
    r"(?:[{mark}](?P<fraction>[0-9]+))?(?<=[0-9])"
    r"(?P<end>(?:[eE][-+]?[0-9]+|\s?[*x·\u00d7]\s?10\^\{{?-?[0-9]+\}}?)?"
    r"(?:\s?(?:[%‰$€£¥₹₽₺°]|[^\W\d_])(?:[^\W\d_]|[/°]|\^-?[0-9]){{0,15}}\.?)?)\s*"
)
_WITH_COMMA = re.compile(_NUMBER.format(mark=",", thousands="."))
_WITH_POINT = re.compile(_NUMBER.format(mark=".", thousands=","))


def with_notations(rows: Iterable[Row]) -> Iterator[Row]:
    """It gives no row before it has seen them all, as the last may be the one that shows a column's decimal mark."""
    notations = defaultdict[str, Notation](Notation)
    with closing(RowStore()) as store:
        for row in rows:
            store.append(row)
            for column, cell in row.fields.items():
                if cell.strip():
                    _note(notations[column], cell, row.number)
        found = dict(notations)
        for index in range(len(store)):
            row = store[index]
            row.notations = found
            yield row


def _note(notation: Notation, cell: str, line: int) -> None:
    with_comma, with_point = _WITH_COMMA.fullmatch(cell), _WITH_POINT.fullmatch(cell)
    if not with_comma and not with_point:
        notation.has_text = True
    elif not with_point:
        notation.comma = notation.comma or f"{cell!r:.40} in line {line}"
    elif not with_comma:
        notation.point = notation.point or f"{cell!r:.40} in line {line}"


def with_decimal_point(cell: str, notation: Notation) -> str:
    """Return the cell as graders read numbers, or raise ValueError with the rest of a sentence."""
    if not (number := _WITH_COMMA.fullmatch(cell)) or not (number["fraction"] or number["groups"]):
        return cell
    if not number["fraction"] and number["groups"] != "." and (notation.point or not notation.comma):
        # As in 1 200, there is no mark to be wrong about.
        return cell
    if notation.comma and notation.point:
        raise ValueError(
            f"holds {cell!r:.40}, and the column has both a decimal comma ({notation.comma}) and a decimal point "
            f"({notation.point}). Use one of them, and write a list with spaces, as in '2, 5'"
        )
    if notation.point:
        return cell
    if not notation.comma:
        raise ValueError(
            f"holds {cell!r:.40}, which is ambiguous in a table with semicolons: no number in the column shows "
            "whether a point or a comma is the decimal mark. Write thousands without a separator, and decimals with "
            "more or fewer than three digits, as in 1200 and 1.2000"
        )
    fraction = f".{number['fraction']}" if number["fraction"] else ""
    return f"{number['start']}{number['sign']}{re.sub('[^0-9]', '', number['whole']) or 0}{fraction}{number['end']}"
