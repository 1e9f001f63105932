"""One spelling for what LaTeX, Markdown and Unicode can write in several ways."""

import re
import unicodedata
from collections.abc import Callable

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|exp|ln|lg|log|sqrt"
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\u00d7·⋅", "*")
    | {"\u2044": "/", "÷": "/", "~": " ", "\u2019": "'", "\u2032": "'", "π": r"\pi ", "∞": r"\infty "}
    | {"√": r"\sqrt ", "±": r"\pm ", "∓": r"\mp ", "\u222a": r"\cup ", "∈": r"\in ", "∅": r"\{\}"}
)
_COMMANDS = {
    name: spelling
    for names, spelling in {
        "left right big Big bigl bigr Bigl Bigr bigg Bigg displaystyle textstyle rm bf": "",
        "small large Large LARGE huge Huge": "",
        "quad qquad": " ",
        "dfrac tfrac cfrac sfrac nicefrac": r"\frac",
        "dbinom tbinom": r"\binom",
        "mbox mathrm textrm textbf textit textsf texttt textnormal operatorname": r"\text",
        "mathbf mathit mathsf mathtt boldsymbol bm underline": "",
        "times cdot ast": "*",
        "div": "/",
        "le leq leqslant": "≤",
        "ge geq geqslant": "≥",
        "ne neq": "≠",
        "lt": "<",
        "gt": ">",
        "approx sim simeq": "≈",
        "equiv": "=",
        "degree": "°",
        "vert lvert rvert": "|",
        "lbrace": r"\{",
        "rbrace": r"\}",
        "emptyset varnothing": r"\{\}",
        "backslash": r"\setminus",
        "euro": "€",
        "pounds": "£",
    }.items()
    for name in names.split()
}
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"\\\\|\\([a-zA-Z]+)", lambda match: _COMMANDS.get(match[1], match[0])),
    (r"(?<=\\\\)\[[0-9.]+ ?(?:pt|ex|em|mm)\]|\\text ?\{ ?\. ?\}$", ""),
    (r"(?<=[0-9.])\\dot ?\{?([0-9])\}?([0-9]*)\\dot ?(?:\{([0-9])\}|([0-9]))", r"\\overline{\1\2\3\4}"),
    (r"(?<=[0-9.])\\(?:overline|bar|dot) ?(?:\{([0-9]+)\}|([0-9]))", r"\\overline{\1\2}"),
    (r"(?<=[0-9])\{,\}(?=[0-9]{1,2}(?![0-9])|[0-9]{4})", "."),
    (r"\{,\}|,\\! *", ","),
    (r"\\\\|\\([,;:! ()\[\]])", lambda match: {None: match[0], "!": ""}.get(match[1], " ")),
    (r"(?<!\\)\$|`", ""),
    (r"\\([$%])", r"\1"),
    (r"(?<=[0-9a-z)])\*\*(?=[0-9(]|-[0-9])", "^"),
    (r"\*\*|\{ ?\}(?=\^)|\\(?:text)?color\{[a-z]+\}", ""),
    (r"[ \t]+", " "),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\}|°)", "°"),
    (r"\^ ?(?:\\prime|\{ ?\\prime ?\})", "'"),
    (r"\\(frac|binom) ?([0-9])", r"\\\1{\2}"),
    (r"(\\(?:frac|binom) ?\{[^{}]*\}) ?([0-9])", r"\1{\2}"),
    (rf"\\text ?\{{ ?({FUNCTIONS}) ?\}}(?= ?[({{\\a-z0-9_])", r"\\\1 "),
    (r"\\text ?\{ ?([eid]) ?\}", r" \1"),
    (r"\\text ?\{ ?(or|and|,) ?\}", r" \1 "),
    (r" +", " "),
]


def tidy(text: str) -> str:
    """Drop what only sets the type, such as `\\left` and `$...$`, and spell each operator in one way."""
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+", lambda match: f"^{{{match[0].translate(_RAISED)}}}", text)
        # Without the space, one and a half would become 11/2.
        text = unicodedata.normalize("NFKC", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text))
        text = re.sub("√([0-9.]+)", r"√{\1}", text)
    text = text.translate(_SIGNS)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def without_commands(text: str) -> str:
    """Return words without the LaTeX around them, as in `\\text{Paris}`."""
    return re.sub(r"\\(?!sqrt)[a-zA-Z]+\s*\{|[{}]", "", text)
