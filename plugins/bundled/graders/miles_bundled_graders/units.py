"""Units of measurement, so that 1 m is 100 cm and is not 1 kg."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction

_MOST_CHARACTERS = 200
# Symbols, names, dimension and size. These take the metric prefixes.
_METRIC = [
    ("m", "meter metre", "length", "1"),
    ("g", "gram", "mass", "1"),
    ("s", "second", "time", "1"),
    ("L l", "liter litre", "volume", "0.001"),
    ("J", "joule", "energy", "1"),
    ("eV", "electronvolt", "energy", "1.602176634e-19"),
    ("cal", "calorie", "energy", "4.184"),
    ("W", "watt", "power", "1"),
    ("V", "volt", "voltage", "1"),
    ("N", "newton", "force", "1"),
    ("Pa", "pascal", "pressure", "1"),
    ("Ω", "ohm", "resistance", "1"),
    ("Hz", "hertz", "frequency", "1"),
    ("mol", "mole", "amount", "1"),
]
_PREFIXES = [("", "", 0), ("G", "giga", 9), ("M", "mega", 6), ("k", "kilo", 3), ("c", "centi", -2)]
_PREFIXES += [("m", "milli", -3), ("μ", "micro", -6), ("n", "nano", -9), ("p", "pico", -12)]
_OTHERS = [
    ("in", "inch inches", "length", "0.0254"),
    ("ft", "foot feet", "length", "0.3048"),
    ("yd", "yard", "length", "0.9144"),
    ("mi", "mile", "length", "1609.344"),
    ("Å", "angstrom", "length", "1e-10"),
    ("oz", "ounce", "mass", "28.349523125"),
    ("lb lbs £", "pound", "mass", "453.59237"),
    ("gal", "gallon", "volume", "0.003785411784"),
    ("sec", "secs", "time", "1"),
    ("min mins", "minute", "time", "60"),
    ("h hr hrs", "hour", "time", "3600"),
    ("", "day", "time", "86400"),
    ("", "week", "time", "604800"),
    ("", "month", "calendar", "1"),
    ("yr", "year", "calendar", "12"),
    ("$ USD", "dollar", "dollars", "1"),
    ("¢", "cent", "dollars", "0.01"),
    ("€ EUR", "euro", "euros", "1"),
    ("° deg", "degree", "angle", "1"),
    ("rad", "radian", "radians", "1"),
    ("°C", "celsius", "celsius", "1"),
    ("°F", "fahrenheit", "fahrenheit", "1"),
    ("K", "kelvin", "kelvin", "1"),
]
_KNOWN = {
    spelling: (dimension, Fraction(size) * Fraction(10) ** power)
    for table, prefixes in ((_METRIC, _PREFIXES), (_OTHERS, _PREFIXES[:1]))
    for symbols, names, dimension, size in table
    for letter, prefix, power in prefixes
    for spelling in (
        *(letter + symbol for symbol in symbols.split()),
        *(prefix + name + plural for name in names.split() for plural in ("", "s")),
    )
}
_ABBREVIATIONS = [
    (r"\\mu ?(?:\\text ?\{ ?)?", "μ"),
    (r"\\AA", "Å"),
    (r"\\Omega", "Ω"),
    (r"\\text|[{}*.]", " "),
    (r"\bmph\b", "mi/h"),
    (r"\bkph\b", "km/h"),
    (r"(?:°|degrees?) *(?:(C)(?:elsius)?|(F)(?:ahrenheit)?)\b", r"°\1\2"),
]
_PART = re.compile(r" *(/|per )? *(?:(square|sq|cubic) +)?(°?[^\W\d_]+|[°$€£¢])(?: *\^ *(-?[0-9])| (squared|cubed))?")
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cubed": 3}
# After a number, these make another value of it, or take it back.
_NO_UNIT = re.compile(
    r"\b(?:or|and|not|maybe|perhaps|least|most|than|plus|minus|over|squared|cubed|factorial|root|half|halves"
    r"|thirds?|quarters?|(?!months|lengths|paths)\w+ths|\w*illions?|hundreds?|thousands?|repeating"
    r"|one|two|three|four|five|six|seven|eight|nine|ten|pi|lakhs?|crores?|sqrt|sinh?|cosh?|tanh?|cot|log|arc(?:sin|cos|tan))\b",
    re.IGNORECASE,
)
# Other runs of letters, such as `xy` and `abc`, are products.
_WORD = re.compile(r"(?=.*[aeiou])[a-z]{4,}|[^aeiou][aeiou][^aeiou]|of|the|[^\x00-\x7f\u0370-\u03ff]+", re.IGNORECASE)
# These spell units too, as in `6m` and `2 m g h`.
_VARIABLES = re.compile(r"[a-zA-Z](?:\^.*)?| ?[a-z](?: [a-z])+")


@dataclass(frozen=True)
class Unit:
    """A known unit has a dimension and a size. Of any other, such as `red apples`, only the words are known."""

    dimension: frozenset[tuple[str, int]] = frozenset()
    size: Fraction = Fraction(1)
    words: frozenset[str] = frozenset()

    def converts_to(self, other: "Unit") -> bool:
        """Words may be left out but not changed, so `red balls` are `balls`, and not `blue balls`."""
        return self.dimension == other.dimension and (self.words <= other.words or other.words <= self.words)


def leading_unit(text: str) -> tuple[Unit | None, str]:
    """Return the known unit that a text begins with, and the rest of the text."""
    for pattern, replacement in _ABBREVIATIONS:
        text = re.sub(pattern, replacement, text)
    powers, size, end = Counter[str](), Fraction(1), 0
    while part := _PART.match(text, end):
        name = part[3].lower() if len(part[3]) > 3 else part[3]
        if name not in _KNOWN or (name == "in" and re.match(" +[a-z]", text[part.end() :])):
            break
        power = int(part[4] or _POWERS.get(part[2] or part[5], 1)) * (-1 if part[1] else 1)
        dimension, times = ("length", 3) if _KNOWN[name][0] == "volume" else (_KNOWN[name][0], 1)
        powers[dimension] += power * times
        size, end = size * _KNOWN[name][1] ** power, part.end()
    return Unit(frozenset(powers.items()), size) if end else None, text[end:].strip()


def whole_unit(text: str) -> Unit | None:
    """Read all that follows a number as a unit. Return None if it could be anything else, as in `2x` or `2 or more`."""
    if len(text) > _MOST_CHARACTERS:
        return None
    unit, rest = leading_unit(text)
    if not rest:
        return None if _VARIABLES.fullmatch(text) else unit
    words = re.findall(r"[^\W\d_]+", rest)
    if not words or _NO_UNIT.search(rest) or not re.fullmatch(r"(?:[^\W\d_]|[ /']|-(?=[a-z])|[\^_] *-?[0-9])+", rest):
        return None
    is_upright = not re.search(r"[a-zA-Z]", re.sub(r"\\text ?\{[^{}]*\}", "", text))
    if not is_upright and not all(_WORD.fullmatch(word) or (len(word) > 1 and word in _KNOWN) for word in words):
        return None
    unit = unit or Unit()
    if unit.dimension and re.fullmatch("/ *[a-zA-Z]{1,2}", rest):
        # An unknown symbol still changes the dimension: N/C is not N.
        return replace(unit, dimension=unit.dimension | {(words[0], -1)})
    return replace(unit, words=frozenset(map(_stem, words)))


def _stem(word: str) -> str:
    """A symbol keeps its case, as mA is not MA."""
    return word if len(word) <= 2 else re.sub("e?s$|e$", "", word.casefold())
