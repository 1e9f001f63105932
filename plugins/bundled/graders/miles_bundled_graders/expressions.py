"""Reading one tidied LaTeX expression into SymPy, with every number exact. Only a grading process imports this."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import sympy  # type: ignore[import-untyped]

from miles_bundled_graders.notation import FUNCTIONS
from miles_bundled_graders.quantities import quantity

PERCENT, DEGREE, LOG_BASE = sympy.symbols("% ° log_base", positive=True)
"""These stay symbols, as each has two readings."""

_GREEK = (
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|rho|sigma|tau|upsilon|phi|chi|psi|omega"
)
_NAME = re.compile(rf"[a-zA-Z]|\\(?:var)?(?i:{_GREEK})|\\(?:hbar|ell|angle|triangle)")
_TOKEN = re.compile(
    r"(?:[0-9]*\.[0-9]*\\overline\{[0-9]+\}|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|\\[a-zA-Z]+|\S"
)
_ACCENTS = (r"\dot", r"\ddot", r"\hat", r"\bar", r"\vec", r"\tilde", r"\overline", r"\text", r"\mathbb", r"\mathcal")
_CONSTANTS = {"e": sympy.E, "i": sympy.I, r"\pi": sympy.pi, r"\infty": sympy.oo}
_BRACKETS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "(": (")", sympy.sympify),
    "[": ("]", sympy.sympify),
    "{": ("}", sympy.sympify),
    r"\lfloor": (r"\rfloor", sympy.floor),
    r"\lceil": (r"\rceil", sympy.ceiling),
    "|": ("|", sympy.Abs),
}
_ENDS_A_PRODUCT = {"", "+", "-", "*", "/", ":", ")", "]", "}", r"\rfloor", r"\rceil", r"\choose", r"\over", ","}
_OF_SEVERAL = {r"\max": sympy.Max, r"\min": sympy.Min, r"\gcd": sympy.igcd, r"\lcm": sympy.ilcm}


def expression(text: str) -> Any:
    """Raise ValueError for a text that is not one expression from its start to its end."""
    text = re.sub(rf"(?<![\\a-zA-Z])(?:(?:np|math)\.)?({FUNCTIONS}|pi)(?![a-zA-Z])", r"\\\1", text)
    text = re.sub(r"(?<![\\a-zA-Z])inf(?:inity)?\b", r"\\infty", text)
    text = re.sub(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))|\$", "", re.sub("[\u0391-\u03c9]", _greek_command, text))
    reader = _Reader(_TOKEN.findall(text))
    value = reader.sum()
    reader.expect("")
    return value


def _greek_command(letter: re.Match[str]) -> str:
    name = unicodedata.name(letter[0], "?").split()[-1].replace("LAMDA", "LAMBDA")
    return f"\\{name.lower() if letter[0].islower() else name.title()} "


def _is_number(token: str) -> bool:
    return bool(re.match(r"\.?[0-9]|\.\\", token))


def _is_function(token: str) -> bool:
    return token != r"\sqrt" and bool(re.fullmatch(rf"\\(?:{FUNCTIONS})", token))


class _Reader:
    """Each method reads one level of precedence."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens, self._at, self._in_bars = tokens, 0, False

    def _peek(self, count: int = 1) -> str:
        return "".join(self._tokens[self._at : self._at + count])

    def _next(self) -> str:
        if not (token := self._peek()):
            raise ValueError("it ends too early")
        self._at += 1
        return token

    def _take(self, *tokens: str) -> str | None:
        return self._next() if self._peek() in tokens else None

    def expect(self, token: str) -> None:
        if self._peek() != token:
            raise ValueError(f"it has {self._peek()!r} in place of {token!r}")
        self._at += 1

    def sum(self) -> Any:
        value = self._product()
        while self._peek() in ("+", "-"):
            value += self._product()
        if self._take(r"\over"):
            return value / self.sum()
        return sympy.binomial(value, self.sum()) if self._take(r"\choose") else value

    def _product(self) -> Any:
        value = self._signed(self._adjacent)
        while operator := self._take("*", "/", ":"):
            value *= self._signed(self._adjacent) ** (1 if operator == "*" else -1)
        return value

    def _signed(self, read: Callable[[], Any]) -> Any:
        if sign := self._take("+", "-"):
            return self._signed(read) * (1 if sign == "+" else -1)
        return read()

    def _adjacent(self, until_a_function: bool = False) -> Any:
        if re.fullmatch(r"[0-9]+\\frac\{[0-9]+\}\{[0-9]+\}", self._peek(8)):
            value = self._atom() + self._atom()
        else:
            value = self._power()
        while (token := self._peek()) not in _ENDS_A_PRODUCT and not (token == "|" and self._in_bars):
            if until_a_function and _is_function(token):
                break
            if _is_number(token) and _is_number(self._tokens[self._at - 1]):
                raise ValueError("it has two numbers in a row")
            value *= self._power()
        return value

    def _power(self) -> Any:
        value = self._atom()
        while operator := self._take("^", "!", "%", "°"):
            if operator == "^":
                value **= self._exponent()
            elif operator == "!":
                value = sympy.factorial2(value) if self._take("!") else sympy.factorial(value)
            else:
                value *= PERCENT if operator == "%" else DEGREE
        return value

    def _exponent(self) -> Any:
        value = self._signed(self._atom)
        return value ** self._exponent() if self._take("^") else value

    def _atom(self) -> Any:
        token = self._next()
        if _is_number(token) and (number := quantity(token)):
            return sympy.Rational(number.number)
        if token in _BRACKETS:
            closing, function = _BRACKETS[token]
            outer, self._in_bars = self._in_bars, token == "|"
            value, self._in_bars = self.sum(), outer
            self.expect(closing)
            return function(value)
        if token == r"\frac":
            return self._atom() / self._atom()
        if token == r"\binom":
            return sympy.binomial(self._atom(), self._atom())
        if token == r"\sqrt":
            degree, radicand = self._atom() if self._peek() == "[" else sympy.Integer(2), self._atom()
            is_real = degree.is_odd and radicand.is_negative
            return -sympy.root(-radicand, degree) if is_real else sympy.root(radicand, degree)
        if token in _OF_SEVERAL:
            self.expect("(")
            arguments = [self.sum()]
            while self._take(","):
                arguments.append(self.sum())
            self.expect(")")
            return _OF_SEVERAL[token](*arguments)
        if _is_function(token):
            return self._function(token[1:])
        if token in _CONSTANTS and self._peek() != "_":
            return _CONSTANTS[token]
        return self._variable(token)

    def _function(self, name: str) -> Any:
        base = self._atom() if name == "log" and self._take("_") else {"ln": sympy.E, "lg": 10}.get(name, LOG_BASE)
        power = self._exponent() if self._take("^") else 1
        argument = self._atom() if self._peek() in ("(", "{", "[") else self._adjacent(until_a_function=True)
        if name in ("log", "ln", "lg"):
            return (sympy.log(argument) / sympy.log(base)) ** power
        if power == -1 and not name.startswith(("arc", "exp")):
            name, power = f"arc{name}", 1
        return getattr(sympy, name.replace("arc", "a"))(argument.subs(DEGREE, sympy.pi / 180)) ** power

    def _variable(self, token: str) -> Any:
        if token in _ACCENTS:
            name = token + self._as_written()
        elif _NAME.fullmatch(token):
            name = token.replace(r"\var", "\\")
        else:
            raise ValueError(f"it has {token!r}")
        while mark := self._take("_", "'"):
            name += mark + (self._as_written() if mark == "_" else "")
        # `f(x)` is a function's value, and `n(n+1)` a product.
        if re.fullmatch(r"\((?:[0-9]+|\\?[a-zA-Z]+)\)", self._peek(3)):
            name += self._next() + self._next() + self._next()
        return sympy.Symbol(name, real=True)

    def _as_written(self) -> str:
        tokens = [self._next()]
        while tokens.count("{") > tokens.count("}"):
            tokens.append(self._next())
        return "".join(token for token in tokens if token not in ("{", "}", r"\text"))
