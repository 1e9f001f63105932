"""Numbers in their usual spellings, read exactly."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction

from miles_bundled_graders.units import Unit, leading_unit, whole_unit

_MOST_DIGITS = 10_000
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_CHINESE_SCALES = {"万": 10**4, "亿": 10**8}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())} | {
    f"{tens}-{ones}".removesuffix("-zero"): 10 * high + low
    for high, tens in enumerate(_TENS.split(), 2)
    for low, ones in enumerate(_SMALL.split()[:10])
}

_INTEGER = r"[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?: [0-9]{3})+|(?:'[0-9]{3})+)(?![0-9])|[0-9]+"
_DECIMAL = (
    rf"(?:{_INTEGER})(?:\.[0-9]*\\(?:overline|bar)\{{[0-9]+\}}|\.[0-9]+|\.(?=[eE][-+]?[0-9]|/))?|(?<![\w.])\.[0-9]+"
)
_EXPONENT = r" ?\^ ?(?:\{ ?[-+]?[0-9]+ ?\}|\([-+]?[0-9]+\)|[-+]?[0-9]+(?![0-9]|\.[0-9]))"
_TERM = rf"(?:{_DECIMAL})(?:[eE][-+]?[0-9]+| ?[*x] ?10{_EXPONENT}|{_EXPONENT})?"
_TERM_PARTS = re.compile(rf"(?P<decimal>{_DECIMAL})(?P<times_ten>[eE]| ?[*x] ?10)?(?P<exponent>.*)")
# A dash after an operand is a subtraction or a range, not a sign. Chinese and Japanese put no space before a sign.
NUMBER = re.compile(
    r"(?P<sign>(?:(?<![\w)\]}%])|(?<=[\u3040-\u9fff]))[-+]|\b[Nn]egative |(?<=\bis )minus |(?:(?<==)|(?<== ))- )?"
    r"(?P<currency>[$€£] ?)?(?P<late_sign>(?<=[$€£])-)?"
    r"(?:(?P<whole>[0-9]+)(?= ?\\frac ?\{[0-9]+\} ?\{[0-9]+\}| [0-9]+/[0-9]) ?)?"
    rf"(?:\\frac ?\{{ ?(?P<top>-?{_TERM}) ?\}} ?\{{ ?(?P<bottom>-?{_TERM}) ?\}}"
    rf"|(?P<term>{_TERM})(?: ?/ ?(?P<divisor>-?{_TERM}))?)"
    rf"(?: ?(?:\\text ?\{{ ?)?(?P<scale>(?:(?ai:{'|'.join(_SCALES)})\b ?|[万亿])+)(?<! )(?: ?\}})?)?"
    r"(?P<percent> ?%| ?\\text ?\{ ?(?:%|percent) ?\}| per ?cent\b)?"
)
PRINTED_FLOAT = re.compile(r"-?(?:0\.0*[1-9][0-9]{14,16}|(?=[0-9.]{16,18}$)[1-9][0-9]{0,5}\.[0-9]+)")
"""This is a decimal with all the digits of a float, which stands for a value such as 1/3 that no float holds."""


@dataclass(frozen=True)
class Quantity:
    number: Fraction
    """As it is written, so 50 for 50%."""
    is_percent: bool = False
    unit: Unit | None = None

    def equals(self, other: "Quantity") -> bool:
        """A unit or a percent sign may be left out, as the question usually names it."""
        if self.is_percent != other.is_percent:
            percent, plain = (self, other) if self.is_percent else (other, self)
            return plain.unit is None and plain.number in (percent.number, percent.number / 100)
        if self.unit is None or other.unit is None:
            return self.number == other.number
        return self.unit.converts_to(other.unit) and self.number * self.unit.size == other.number * other.unit.size


def _term(text: str) -> Fraction:
    parts = _TERM_PARTS.fullmatch(text.removeprefix("-"))
    assert parts is not None
    digits, *period = re.split(r"\\[a-z]+", re.sub("[, '{}]", "", parts["decimal"]))
    exponent = int(re.sub("[^-0-9]", "", parts["exponent"]) or 1)
    if len(text) + abs(exponent) * (1 if parts["times_ten"] else len(digits)) > _MOST_DIGITS:
        raise OverflowError
    value = Fraction(Decimal(digits))
    if period:
        value += Fraction(int(period[0]), 10 ** len(period[0]) - 1) / 10 ** len(digits.partition(".")[2])
    value = value * Fraction(10) ** exponent if parts["times_ten"] else value**exponent
    return -value if text.startswith("-") else value


def number_at(match: re.Match[str]) -> Fraction | None:
    """Read a match of `NUMBER`. Return None for 1/0, and for too many digits."""
    try:
        number = _term(match["top"] or match["term"]) / _term(match["bottom"] or match["divisor"] or "1")
        number += int(match["whole"] or 0)
    except (ArithmeticError, ValueError):
        return None
    if len(scales := re.findall("[a-z]+|[万亿]", (match["scale"] or "").lower())) > len(_SCALES):
        return None
    for scale in scales:
        number *= (_SCALES | _CHINESE_SCALES)[scale]
    return -number if match["late_sign"] or match["sign"] not in (None, "+") else number


def quantity_at(match: re.Match[str]) -> Quantity | None:
    """Read a match of `NUMBER` with its percent sign, its currency or the known unit after it."""
    if (number := number_at(match)) is None:
        return None
    following = re.split(r"\.(?!\w)", match.string[match.end() : match.end() + 80])[0]
    return Quantity(number, bool(match["percent"]), leading_unit(match["currency"] or following)[0])


def quantity(text: str) -> Quantity | None:
    """Read a tidied text that is one number, with or without a unit."""
    text = re.sub(r"^\\text ?\{([^{}]*)\}$", r"\1", text.strip(" .") if text[:1] != "." else text.rstrip(" .")).strip()
    if text.casefold() in NUMBER_WORDS:
        return Quantity(Fraction(NUMBER_WORDS[text.casefold()]))
    if not (match := NUMBER.match(re.sub("^([-+]) ", r"\1", text))) or not (found := quantity_at(match)):
        return None
    if not (rest := match.string[match.end() :]):
        return found
    if base := re.fullmatch(r"_\{?([0-9]+)\}?", rest):
        return replace(found, unit=Unit(words=frozenset({f"base {base[1]}"})))
    if re.fullmatch(r"(?:\^\{)?(?:\\text\{)?(?:st|nd|rd|th)\}*", rest):
        return replace(found, unit=None)
    # In `\frac{3}{4} m`, the letter is a variable.
    if (match["top"] and re.fullmatch(" ?[a-zA-Z]", rest)) or (unit := whole_unit(rest)) is None:
        return None
    return found if match["currency"] else replace(found, unit=unit)
