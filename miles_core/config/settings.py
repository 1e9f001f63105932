"""Declaring a setting once, and checking values against the declaration."""

from __future__ import annotations

import dataclasses
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeVar

from miles_core.config.limits import Size
from miles_core.types.errors import InputError

T = TypeVar("T")
Kind = Literal["plain", "input_path", "output_path", "dotted_path"]
Condition = tuple[str, Callable[[Any], bool]]
"""It says in words, and as a test of the `Config`, when a setting is read."""

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class FrozenDict(dict[str, Any]):
    """A read-only dict that, unlike a mapping proxy, can be pickled and written as JSON."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("The config is read-only.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def setting(
    default: T,
    help: str,
    *,
    flag: str | None = None,
    choices: tuple[str, ...] = (),
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    kind: Kind = "plain",
    only_if: Condition | None = None,
    fixed: bool = False,
    sticky: bool = False,
) -> T:
    """Declare a field of a frozen settings dataclass.

    The type is bool, int, float, str, `tuple[X, ...]` or `Mapping[str, X]` of those, optionally with `| None`.

    flag: the command-line flag, by default `--SECTION-FIELD`. The flag of a bool turns its default around.
        On a `Mapping[str, object]`, `--PREFIX-*` takes each `--PREFIX-NAME` that no other setting has, as the key NAME.
    above: an exclusive lower bound.
    kind: an `input_path` or `dotted_path` in a config file is also looked for beside that file.
    only_if: in words and as a test, when the setting is read. Setting it in any other run is refused.
    fixed: the setting may not change when a run is resumed.
    sticky: a stored run keeps the value that it had, where a later release's `miles_defaults` would give it another.
    """
    limits = {"choices": choices, "minimum": minimum, "maximum": maximum, "above": above}
    details = {"help": help, "flag": flag, "kind": kind, "only_if": only_if, "fixed": fixed, "sticky": sticky}
    return dataclasses.field(default_factory=lambda: default, metadata={"miles": details | limits})


@dataclass(frozen=True)
class Setting:
    section: str
    name: str
    container: type | None
    scalar: type
    optional: bool
    default: Any
    flag: str
    help: str = ""
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    kind: Kind = "plain"
    only_if: Condition | None = None
    fixed: bool = False
    sticky: bool = False

    @property
    def key(self) -> str:
        return f"{self.section}.{self.name}"

    @property
    def label(self) -> str:
        return f"{self.flag} ({self.key})"

    @property
    def is_switch(self) -> bool:
        return self.scalar is bool and self.container is None

    @property
    def is_open(self) -> bool:
        """It takes every flag that begins like its own."""
        return self.flag.endswith("-*")

    def is_read(self, config: Any) -> bool:
        return self.only_if is None or self.only_if[1](config)

    def convert(self, value: Any) -> Any:
        """Check a value from YAML, Python or the command line, and give it the declared type."""
        if value is None:
            return None if self.optional else self.default
        if self.container is tuple:
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(self._convert_scalar(item) for item in items)
        if self.container is not None:
            pairs = self.entries(value)
            if self.is_open:
                # An entry of null takes back what a config file set.
                pairs = {str(name).replace("_", "-"): item for name, item in pairs.items()}
                return FrozenDict({name: item for name, item in pairs.items() if item is not None})
            return FrozenDict({str(name): self._convert_scalar(item) for name, item in pairs.items()})
        return self._convert_scalar(value)

    def entries(self, words: Any) -> Mapping[str, Any]:
        """Return a map's entries, not yet converted, from a mapping, a JSON object or pairs of words."""
        if isinstance(words, Mapping):
            return words
        if isinstance(words, list | tuple) and len(words) == 1 and str(words[0]).startswith("{"):
            try:
                entries = dict(json.loads(words[0]))
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self.label} is not valid JSON: {error}.") from None
            Size().add_value(self.label, entries)
            return entries
        if not isinstance(words, list | tuple) or len(words) % 2:
            raise InputError(f"{self.label} takes pairs of NAME VALUE, but got {words!r:.200}.")
        pairs = dict(zip(map(str, words[::2]), words[1::2], strict=True))
        if 2 * len(pairs) != len(words):
            raise InputError(f"{self.label} has the same name twice: {words!r:.200}.")
        return pairs

    def _convert_scalar(self, value: Any) -> Any:
        converted = _as_scalar(value, self.scalar)
        if converted is None:
            hint = " Put it in quotes." if self.scalar is str and isinstance(value, int | float) else ""
            raise InputError(f"{self.label} must be {_SCALARS[self.scalar]}, but is {value!r:.200}.{hint}")
        if self.choices and converted not in self.choices:
            raise InputError(f"{self.label} must be one of {', '.join(self.choices)}, but is {value!r:.200}.")
        if self.minimum is not None and converted < self.minimum:
            raise InputError(f"{self.label} must be at least {self.minimum}, but is {value}.")
        if self.above is not None and converted <= self.above:
            raise InputError(f"{self.label} must be above {self.above}, but is {value}.")
        if self.maximum is not None and converted > self.maximum:
            raise InputError(f"{self.label} must be at most {self.maximum}, but is {value}.")
        if self.kind != "plain" and not converted:
            raise InputError(f"{self.label} is empty.")
        return converted


def _as_scalar(value: Any, scalar: type) -> Any:
    """Return the value as that type, or None if that would change its meaning."""
    if scalar is object:
        return value
    if scalar is bool:
        return {"true": True, "false": False}.get(str(value).lower())
    if scalar is str:
        return str(value) if isinstance(value, str) or hasattr(value, "__fspath__") else None
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        if scalar is int and str(value).lstrip("+-").isdecimal():
            return int(value)
        number = float(value)
    except (ValueError, OverflowError):
        return None
    if not math.isfinite(number) or (scalar is int and not number.is_integer()):
        return None
    return scalar(number)


def settings_of(section: str, settings_class: type) -> list[Setting]:
    """Read the declarations of a settings dataclass."""
    if not isinstance(settings_class, type):
        raise InputError(f"Settings are declared by their class, not by the instance {settings_class!r}.")
    name = settings_class.__name__
    if not dataclasses.is_dataclass(settings_class) or not settings_class.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        raise InputError(f"The settings class {name} must be a @dataclass(frozen=True).")
    hints = typing.get_type_hints(settings_class)
    found = []
    for field in dataclasses.fields(settings_class):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if default is dataclasses.MISSING:
            raise InputError(f"The setting {name}.{field.name} needs a default.")
        container, scalar, optional = _take_apart(hints[field.name])
        if scalar not in _SCALARS and not (scalar is object and container is dict):
            raise InputError(
                f"The setting {name}.{field.name} has the type {hints[field.name]}. "
                "Use bool, int, float, str, or a tuple[X, ...] or Mapping[str, X] of them."
            )
        if isinstance(default, dict):
            default = FrozenDict(default)
        details = dict(field.metadata.get("miles", {}))
        details["flag"] = details.get("flag") or f"--{section}-{field.name}".replace("_", "-")
        found.append(Setting(section, field.name, container, scalar, optional, default, **details))
        if found[-1].is_open and (container, scalar) != (dict, object):
            raise InputError(
                f"The setting {name}.{field.name} has a flag with *, so it must be a Mapping[str, object]."
            )
    return found


def _take_apart(hint: Any) -> tuple[type | None, Any, bool]:
    optional = False
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        others = [member for member in typing.get_args(hint) if member is not types.NoneType]
        if len(others) == 1:
            hint, optional = others[0], True
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple and arguments[1:] == (...,):
        return tuple, arguments[0], optional
    if origin in (dict, Mapping) and arguments:
        return dict, arguments[1], optional
    return None, hint, optional
