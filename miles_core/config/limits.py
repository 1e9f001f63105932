"""How large a config may be. docs/configuration.md states these limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from miles_core.types.errors import InputError

MAX_BYTES = MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 10_000
MAX_INTERPOLATIONS = 1_000
MAX_INTERPOLATED_CHARACTERS = 50_000
MAX_CHAIN = 16


@dataclass
class Size:
    """This is a running total, which refuses what takes it past a limit."""

    nodes: int = 0
    characters: int = 0
    interpolations: int = 0
    interpolated_characters: int = 0
    """It counts the texts that hold an interpolation, which are slow to parse."""

    def add(self, place: str, **amounts: int) -> None:
        for name, amount in amounts.items():
            setattr(self, name, getattr(self, name) + amount)
        for total, limit, what in (
            (self.nodes, MAX_NODES, "keys and values"),
            (self.characters, MAX_CHARACTERS, "characters"),
            (self.interpolations, MAX_INTERPOLATIONS, "interpolations"),
            (self.interpolated_characters, MAX_INTERPOLATED_CHARACTERS, "characters in texts with interpolations"),
        ):
            if total > limit:
                raise InputError(f"{place} takes the config past its limit of {limit:,} {what}.")

    def add_value(self, place: str, value: Any, depth: int = 0) -> None:
        """Count a value with all that it holds."""
        self.add(place, nodes=1, characters=len(value) if isinstance(value, str) else 0)
        if isinstance(value, Mapping | list | tuple):
            check_depth(place, depth + 1)
            for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
                self.add_value(place, item, depth + 1)


def check_depth(place: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{place} is nested deeper than the limit of {MAX_DEPTH} levels.")
