"""Whether two tidied answers are one value. It may take any time, so only a grading process imports this."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import sympy  # type: ignore[import-untyped]

from miles_bundled_graders.expressions import DEGREE, LOG_BASE, PERCENT, expression
from miles_bundled_graders.identities import points, same_function
from miles_bundled_graders.notation import FUNCTIONS, without_commands
from miles_bundled_graders.quantities import PRINTED_FLOAT, quantity
from miles_bundled_graders.structures import Structure, as_interval, structure
from miles_bundled_graders.units import Unit, whole_unit

_Part = Structure | str
_UNORDERED = ("list", "set")
_SUM_OF_VARIABLES = re.compile(r"(?:(?:^|[-+]) ?(?:[a-zA-Z](?:[\^_]\{?[0-9]\}?)? ?)+){2,}")
_TIME_OR_LONG_RATIO = re.compile(r"[0-9]{1,2}:[0-5][0-9](?![0-9]).*|.*:.*:.*")


def equivalent(label: str, answer: str) -> bool:
    wanted, given = structure(label), structure(answer)
    if (_kind(wanted) in _UNORDERED) != (_kind(given) in _UNORDERED):
        # Beside a list, `100,200` is one too.
        return _same(wanted, given) or _same(structure(label, False), structure(answer, False))
    return _same(wanted, given)


def _kind(part: _Part) -> str:
    return part.kind if isinstance(part, Structure) else "value"


def _same(wanted: _Part, given: _Part) -> bool:
    if wanted == given:
        return True
    if isinstance(wanted, str) and isinstance(given, str):
        return _same_value(wanted, given)
    if isinstance(wanted, Structure) and wanted.kind == "relation":
        if isinstance(given, Structure) and given.kind == "relation":
            return _same_relation(wanted, given)
        return (value := _value_of(wanted)) is not None and _same(value, given)
    if isinstance(given, Structure) and given.kind == "relation":
        # A question may ask for `x^2 + y^2`, but a label such as `x^2 + y^2 = 1` is a curve.
        if given.signs == ("=",) and given.items[1] != "0" and _SUM_OF_VARIABLES.fullmatch(str(given.items[0])):
            return _same(wanted, given.items[1])
        return (value := _value_of(given)) is not None and _same(wanted, value)
    # A set of one item is that item.
    if _kind(wanted) == "set" and len(_parts(wanted)) == 1:
        return _same(_parts(wanted)[0], given)
    if _kind(given) == "set" and len(_parts(given)) == 1:
        return _same(wanted, _parts(given)[0])
    kinds = {_kind(wanted), _kind(given)}
    ours, theirs = _parts(wanted), _parts(given)
    if isinstance(wanted, str) and _kind(given) == "list":
        # As in `1/2 or 0.5`.
        return len(set(theirs)) == len(theirs) and all(_same(wanted, each) for each in theirs)
    if len(ours) != len(theirs):
        return False
    if _names_several(ours) and kinds <= {"list", "()"} and "relation" not in map(_kind, theirs):
        # Without their names, the values of `x = 1, y = 2` must keep their order.
        return all(map(_same, ours, theirs))
    if kinds <= set(_UNORDERED):
        return _same_in_any_order(ours, theirs)
    is_a_tuple = kinds == {"()", "matrix"} or (kinds == {"()", "list"} and _names_several(theirs))
    return (len(kinds) == 1 or is_a_tuple) and all(map(_same, ours, theirs))


def _names_several(parts: Sequence[_Part]) -> bool:
    """`x = 1, y = 2` is one point, and `x = 1, x = 2` is two."""
    return len({part.items[0] for part in parts if isinstance(part, Structure) and part.signs == ("=",)}) > 1


def _parts(part: _Part) -> Sequence[_Part]:
    if isinstance(part, str):
        return [part]
    if part.kind == "matrix" and (len(part.items) == 1 or all(len(_parts(row)) == 1 for row in part.items)):
        return [cell for row in part.items for cell in _parts(row)]
    return part.items


def _same_in_any_order(ours: Sequence[_Part], theirs: Sequence[_Part]) -> bool:
    left = list(theirs)
    for wanted in ours:
        if (found := next((given for given in left if _same(wanted, given)), None)) is None:
            return False
        left.remove(found)
    return True


def _is_name(part: _Part) -> bool:
    """Say whether a side only names what is asked for, as `x`, `f(x)` and `(x, y)` do, and `2x` does not."""
    if isinstance(part, Structure):
        return all(map(_is_name, part.items))
    text = re.sub(r"_(?:\{[^{}]*\}|\w)|^[a-zA-Z]'*\([^()]*\)$", "", part)
    return bool(part) and not re.search(r"[-+0-9]|\\(?:pi|infty)", text)


def _value_of(relation: Structure) -> _Part | None:
    """Return the 5 of `x = 5` or `2 + 3 = 5`, or the interval of an inequality."""
    if set(relation.signs) != {"="}:
        return as_interval(relation)
    first, *steps, last = relation.items
    steps = [step for step in steps if not _is_name(step)] + ([] if _is_name(first) else [first])
    return last if all(_same(step, last) for step in steps) else None


def _same_relation(wanted: Structure, given: Structure) -> bool:
    names = wanted.items[0], given.items[0]
    if set(wanted.signs) == set(given.signs) == {"="} and (set(names) == {"y", "f(x)"} or _same(*names)):
        ours, theirs = _value_of(wanted), _value_of(given)
        if ours is not None and theirs is not None:
            return _same(ours, theirs)
    if wanted.signs != given.signs:
        # `x ∈ (1, 2)` is `1 < x < 2`.
        ours, theirs = _value_of(wanted), _value_of(given)
        return isinstance(ours, Structure) and theirs is not None and _same(ours, theirs)
    if all(map(_same, wanted.items, given.items)):
        return True
    sides = [side for side in (*wanted.items, *given.items) if isinstance(side, str)]
    if len(wanted.signs) > 1 or len(sides) < 4:
        return False
    try:
        left, right, their_left, their_right = map(expression, sides)
    except ValueError:
        return False
    # One relation is the other times a constant, which must be positive for an inequality.
    first, second = left - right, their_left - their_right
    point = next(points(first, second))
    factor = first.xreplace(point) / second.xreplace(point)
    is_allowed = factor.is_positive or (wanted.signs[0] in "=≠" and factor.is_finite and factor != 0)
    return bool(first.free_symbols and is_allowed and same_function(first, factor * second))


def _words(text: str) -> str | None:
    """Return the letters of what is text and not a product: `\\text{east}`, `(B)` or `Evelyn`."""
    bare = without_commands(text).strip()
    is_text = re.fullmatch(r"\\text ?\{[^{}]*\}|\([A-Za-z]\)", text) or (
        re.fullmatch(r"[A-Za-z][a-z]+(?: [A-Za-z]+)*", text)
        and re.search(r"[a-z][aeiouy][a-z]|[A-Za-z]{4}|^[Nn]o$|^[YyOo][ed][sd]$", text)
        and not re.search(rf"\b(?:{FUNCTIONS}|inf|infinity)\b", text)
    )
    return _letters(bare) if is_text else None


def _letters(text: str) -> str:
    return re.sub(r"\s|\.(?![0-9])|^\(|\)$", "", re.sub(r"\\text ?\{([^{}]*)\}", r"\1", text).strip()).casefold()


def _measure(text: str) -> tuple[Any, Unit | None]:
    """Return an expression and its unit."""
    if number := quantity(text):
        value = sympy.Rational(number.number) * (PERCENT if number.is_percent else 1)
        if number.unit == whole_unit("°"):
            return value * DEGREE, None
        return value, number.unit
    for mark in re.finditer(r"(?<=[^_{(+*/^-])\\text| (?=[a-zA-Z]{2})", text):
        unit = whole_unit(text[mark.start() :])
        if unit and mark.start() and (unit.dimension or not expression(text[: mark.start()]).free_symbols):
            return expression(text[: mark.start()]), unit
    return expression(text), None


def _same_value(label: str, answer: str) -> bool:
    if (ours := quantity(label)) and (theirs := quantity(answer)) and ours.equals(theirs):
        return True
    if all(re.fullmatch("[A-Z]{3,}", text) for text in (label, answer)):
        # These are an order, a path or a word, and not a product.
        return label == answer
    if _words(label) or _words(answer) or all(map(_TIME_OR_LONG_RATIO.fullmatch, (label, answer))):
        if _letters(label) == _letters(answer):
            return True
        label, answer = (re.sub(r"^\\text ?\{([^{}]*[0-9][^{}]*)\}$", r"\1", text) for text in (label, answer))
        if _words(label) or _words(answer) or ":" in label:
            return False
    if re.sub(r"(?<![0-9]) | (?![0-9])", "", label) == re.sub(r"(?<![0-9]) | (?![0-9])", "", answer):
        return True
    try:
        (wanted, unit), (given, their_unit) = _measure(label), _measure(answer)
        if bool(wanted.free_symbols - {PERCENT, DEGREE}) != bool(given.free_symbols - {PERCENT, DEGREE}):
            # Beside `2m`, the letter of `2 m` is a variable.
            wanted = expression(label) if re.search("[0-9] [a-zA-Z]+$", label) and not wanted.free_symbols else wanted
            given = expression(answer) if re.search("[0-9] [a-zA-Z]+$", answer) and not given.free_symbols else given
    except ValueError:
        return False
    if unit and their_unit:
        if not unit.converts_to(their_unit):
            return False
        given *= sympy.Rational(their_unit.size / unit.size)
    if PRINTED_FLOAT.fullmatch(label) and given.is_number and not _has_a_last_digit(given):
        return bool(abs(given.evalf(30) - wanted) <= abs(wanted) / 10**15)
    return any(same_function(wanted.xreplace(each), given.xreplace(each)) for each in _readings(wanted, given))


def _has_a_last_digit(number: Any) -> bool:
    return bool(number.is_Rational and pow(10, number.q.bit_length(), number.q) == 0)


def _readings(wanted: Any, given: Any) -> Iterator[dict[Any, Any]]:
    """A sign of percent or degrees that only one side has may also be a unit, which the other leaves out."""
    options = {PERCENT: [sympy.Rational(1, 100)], DEGREE: [sympy.pi / 180], LOG_BASE: [sympy.Integer(10)]}
    # Further readings would let one answer stand for several values.
    if wanted.has(sympy.log) and given.has(sympy.log):
        options[LOG_BASE].append(sympy.E)
    for mark in (PERCENT, DEGREE):
        if wanted.has(mark) != given.has(mark) and not ((wanted if wanted.has(mark) else given) / mark).has(mark):
            options[mark].append(sympy.Integer(1))
    marks = [mark for mark in options if wanted.has(mark) or given.has(mark)]
    return (dict(zip(marks, values, strict=True)) for values in product(*map(options.__getitem__, marks)))
