"""What observers are told. They must not change what they see, and must ignore events that they do not know."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from loguru import logger

from miles_core.errors import describe
from miles_core.plugins.parts import Part
from miles_core.rollout.episodes import Group


@dataclass(frozen=True)
class Event:
    step: int


@dataclass(frozen=True)
class RunStarted(Event):
    """`step` is the last one done: 0, or that of the checkpoint."""

    total_steps: int
    folder: Path


@dataclass(frozen=True)
class PhaseStarted(Event):
    phase: str
    """collecting, training, publishing, evaluating or saving."""


@dataclass(frozen=True)
class GroupsCollected(Event):
    """Before they are trained on."""

    groups: list[Group]


@dataclass(frozen=True)
class StepFinished(Event):
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class EvalFinished(Event):
    metrics: Mapping[str, float]
    groups: Mapping[str, list[Group]]


class Observer(Protocol):
    def __call__(self, event: Event, /) -> None: ...


def notify(observers: list[Part[Observer]], event: Event) -> None:
    for observer in observers:
        try:
            observer.value(event)
        except (Exception, SystemExit) as error:
            logger.warning("{} failed on {}: {}", observer.label, type(event).__name__, describe(error))
