"""Arrays by position that an engine captures, such as expert routes or latents."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Record:
    """A record has a row for each position from `start` on. Positions count from the prompt's first token."""

    start: int
    values: Any
    """This is a NumPy array, or what `numpy.array` makes one of. The record keeps a copy."""

    def __post_init__(self) -> None:
        import numpy

        values = numpy.array(self.values)
        if self.start < 0 or values.ndim == 0 or values.dtype.kind not in "biuf":
            raise ValueError("a record needs a start of 0 or more, and an array of numbers with a row per position")
        object.__setattr__(self, "values", values)

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        return {"start": self.start, "dtype": str(self.values.dtype), "values": self.values.tolist()}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Record:
        import numpy

        return cls(content["start"], numpy.array(content["values"], content["dtype"]))
