"""Reading the structure of a tidied answer: its lists, tuples, sets, intervals, matrices and relations."""

import re
from dataclasses import dataclass

_OPENING = r"\\\{|\\langle|\\begin(?![a-z])|[(\[{]"
_CLOSING = r"\\\}|\\rangle|\\end(?![a-z])|[)\]}]"
_SEPARATOR = r"(?:[,;] ?)?(?<![a-zA-Z\\])(?:or|and)(?![a-zA-Z])|[,;]|\\cup(?![a-z])"
_RELATION = r"[<>]=?|!=|[=≤≥≠≈]|\\in(?![a-z])"
_SPELLINGS = {"<=": "≤", ">=": "≥", "!=": "≠", r"\in": "="}
_MIRRORED = {">": "<", "≥": "≤"}
_MATRIX = re.compile(
    r"[(\[]? ?\\begin\{(?:[pb]?matrix|array\} ?\{[lcr]+)\}((?:(?!\\begin).)*)\\end\{[a-z]+\} ?[)\]]?", re.DOTALL
)
_VARIABLE = re.compile(r"(?![ei]$)(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\{?\w+\}?)?")
_THOUSANDS = re.compile(r"(?<![0-9.,])[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])")


@dataclass(frozen=True)
class Structure:
    kind: str
    """This is `list`, `set`, `matrix`, a pair of brackets such as `(]`, or `relation`."""
    items: tuple["Structure | str", ...]
    signs: tuple[str, ...] = ()
    """In a relation, these stand between the items. `>` is mirrored to `<`."""


def _split(text: str, separator: str) -> tuple[list[str], list[str]]:
    """Return the parts between the separators that no bracket encloses, and those separators."""
    parts, separators, depth, start = [], [], 0, 0
    for mark in re.finditer(f"({separator})|({_OPENING})|({_CLOSING})", text):
        depth += bool(mark[2]) - bool(mark[3])
        if mark[1] and depth == 0:
            parts.append(text[start : mark.start()].strip())
            separators.append(mark[1])
            start = mark.end()
    return [*parts, text[start:].strip()], separators


def _enclosed(text: str) -> tuple[str, str, str] | None:
    """Return the two brackets and what is between them, if they enclose all of the text."""
    if not (match := re.fullmatch(f"({_OPENING})(.*?)({_CLOSING})", text, re.DOTALL)):
        return None
    depth = 0
    for mark in re.finditer(f"({_OPENING})|{_CLOSING}", match[2]):
        if (depth := depth + (1 if mark[1] else -1)) < 0:
            return None
    return match[1], match[2], match[3]


def structure(text: str, groups_digits: bool = True) -> Structure | str:
    """Return the text itself if it has no parts. With `groups_digits`, the comma of `1,000` parts nothing."""
    items = _items(text.strip().rstrip(". "), groups_digits)
    return items[0] if len(items) == 1 else Structure("list", items)


def _items(text: str, groups_digits: bool, is_enclosed: bool = False) -> tuple[Structure | str, ...]:
    if groups_digits and not _enclosed(text):
        joined = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
        # `(2,251,252)` has three items, and `(2,251, 252)` two.
        if not re.search(",[^ ]", joined) and ("," in joined or not is_enclosed):
            text = joined
    items = list[Structure | str]()
    parts, separators = _split(text, _SEPARATOR)
    for part in parts:
        if re.search(r"\\(?:pm|mp)(?![a-z])", part) and not part.startswith(r"\{"):
            for upper, lower in ("+-", "-+"):
                items.append(_item(re.sub(r"\\mp(?![a-z])", lower, re.sub(r"\\pm(?![a-z])", upper, part))))
        else:
            items.append(_item(part))
    if len(items) == 2 and separators and separators[0].endswith("and"):
        return _between_bounds(*items) or tuple(items)
    return tuple(items)


def _between_bounds(first: Structure | str, second: Structure | str) -> tuple[Structure] | None:
    """Read `x > 1 and x < 3` as `1 < x < 3`, since a list would be their union."""
    for low, high in ((first, second), (second, first)):
        if not (isinstance(low, Structure) and isinstance(high, Structure)):
            break
        signs = low.signs + high.signs
        are_bounds = len(low.signs) == len(high.signs) == 1 and set(signs) <= {"<", "≤"}
        if are_bounds and low.items[1] == high.items[0] and _VARIABLE.fullmatch(str(high.items[0])):
            return (Structure("relation", low.items + high.items[1:], signs),)
    return None


def _item(text: str) -> Structure | str:
    sides, signs = _split(text.removeprefix("≈").strip(), _RELATION)
    if signs:
        return _relation(sides, [_SPELLINGS.get(sign, sign) for sign in signs])
    (text,) = sides
    if dressed := re.fullmatch(r"(?:\\text ?)?\{([^{}]*[=<>≤≥][^{}]*)\}", text):
        return structure(dressed[1])
    if matrix := _MATRIX.fullmatch(text):
        rows = [row.split("&") for row in matrix[1].split("\\\\") if row.strip()]
        return Structure("matrix", tuple(Structure("()", tuple(map(structure, row))) for row in rows))
    if reals := re.fullmatch(r"\\mathbb ?\{?R\}?(?: ?(?:\\setminus|-) ?\\\{([^,]+)\\\})?", text):
        return _all_but(reals[1]) if reals[1] else Structure("()", (r"-\infty", r"\infty"))
    if enclosed := _enclosed(text):
        opening, inside, closing = enclosed
        if opening == r"\{":
            if condition := re.fullmatch(r" ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:[:|]|\\mid)(.+)", inside):
                return structure(condition[1])
            return Structure("set", _items(inside, True, True) if inside.strip() else ())
        if len(items := _items(inside, True, True)) > 1:
            return Structure({"{": "set", r"\langle": "()"}.get(opening, opening + closing), items)
    return text


def _relation(sides: list[str], signs: list[str]) -> Structure | str:
    if "≈" in signs:
        # What comes first is the exact value, unless it is only a name.
        exact = signs.index("≈")
        if exact == 0 and _VARIABLE.fullmatch(sides[0]):
            exact, signs[0] = 1, "="
        sides, signs = sides[: exact + 1], signs[:exact]
    if signs and all(sign in _MIRRORED for sign in signs):
        sides, signs = sides[::-1], [_MIRRORED[sign] for sign in reversed(signs)]
    return Structure("relation", tuple(map(structure, sides)), tuple(signs)) if signs else structure(sides[0])


def _all_but(point: str) -> Structure:
    return Structure("list", (Structure("()", (r"-\infty", point)), Structure("()", (point, r"\infty"))))


def as_interval(relation: Structure) -> Structure | None:
    """Return the values that an inequality such as `1 < x ≤ 2` allows its variable."""
    sides, signs = relation.items, relation.signs
    named = [isinstance(side, str) and bool(_VARIABLE.fullmatch(side)) for side in sides]
    if signs == ("≠",) and named[0] and isinstance(sides[1], str):
        return _all_but(sides[1])
    if named == [True, False]:
        sides, signs = (r"-\infty", *sides), ("<", *signs)
    elif named == [False, True]:
        sides, signs = (*sides, r"\infty"), (*signs, "<")
    elif len(sides) != 3 or not named[1]:
        return None
    if not set(signs) <= {"<", "≤"}:
        return None
    return Structure(("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]"), (sides[0], sides[2]))
