"""What observers are told. They must not change what they see, and must ignore events that they do not know."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from miles_core.types.episodes import Group


@dataclass(frozen=True)
class Event:
    step: int


@dataclass(frozen=True)
class RunStarted(Event):
    """Its `step` is the last one done: 0, or that of the checkpoint."""

    total_steps: int
    folder: Path


@dataclass(frozen=True)
class PhaseStarted(Event):
    phase: str
    """It is collecting, training, publishing, evaluating or saving."""


@dataclass(frozen=True)
class GroupsCollected(Event):
    """It comes before the groups are trained on."""

    groups: list[Group]


@dataclass(frozen=True)
class StepFinished(Event):
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class EvalFinished(Event):
    metrics: Mapping[str, float]
    groups: Mapping[str, list[Group]]
