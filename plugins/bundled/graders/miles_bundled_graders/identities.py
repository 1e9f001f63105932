"""Whether two SymPy expressions have the same value everywhere."""

import random
from collections.abc import Iterator
from typing import Any

import sympy  # type: ignore[import-untyped]

_IN_PIECES = (
    sympy.floor,
    sympy.ceiling,
    sympy.Abs,
    sympy.Max,
    sympy.Min,
    sympy.factorial,
    sympy.factorial2,
    sympy.binomial,
)
_WHOLE_NUMBERS = frozenset("nmkN")


def points(wanted: Any, given: Any) -> Iterator[dict[Any, Any]]:
    """Yield values for the variables. They depend on the answer, so that no answer can be fitted to them."""
    variables = sorted(wanted.free_symbols | given.free_symbols, key=str)
    draw = random.Random(f"{wanted} {given}" if variables else 0).randint
    in_pieces = wanted.has(*_IN_PIECES) or given.has(*_IN_PIECES)
    for _ in range(1 if not variables else 40 if in_pieces else 4):
        yield {
            variable: sympy.Integer(draw(1, 60))
            if in_pieces and variable.name in _WHOLE_NUMBERS
            else sympy.Rational(draw(-40_000, 40_000) if in_pieces else draw(100, 4000), 997)
            for variable in variables
        }


def same_function(wanted: Any, given: Any) -> bool:
    if wanted.has(sympy.nan, sympy.zoo) or given.has(sympy.nan, sympy.zoo):
        return False
    if wanted == given:
        return True
    is_defined = False
    for point in points(wanted, given):
        ours, theirs = wanted.xreplace(point), given.xreplace(point)
        if not any(value.has(sympy.nan, sympy.zoo) for value in (ours, theirs)):
            if not _same_number(ours, theirs):
                return False
            is_defined = True
    return is_defined


def _same_number(wanted: Any, given: Any) -> bool:
    """There is no tolerance: a difference is zero if it shrinks on and on as more digits are computed."""
    difference = wanted - given
    if difference.is_Rational or not difference.is_number or difference.has(sympy.oo, -sympy.oo, sympy.nan):
        return bool(difference == 0)
    coarse = abs(difference.evalf(15, maxn=150))
    if coarse > 1e-50 * max(1, abs(wanted.evalf(15))):
        return False
    fine = abs(difference.evalf(200, maxn=600))
    return bool(fine <= coarse / 10**50 or fine == 0)
