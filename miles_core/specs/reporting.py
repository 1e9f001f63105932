"""What the providers of the slots `evaluator` and `observer` build, and are given."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from miles_core.specs.rollout import Player
from miles_core.types.episodes import Group
from miles_core.types.events import Event


@dataclass(frozen=True)
class EvalPoint:
    step: int
    player: Player
    """It plays groups on these weights."""
    snapshot: Callable[[], Awaitable[Path]]
    """It gives a Hugging Face folder of these weights, which lasts until the evaluators have returned."""
    folder: Path | None = None
    """Under --eval-mode snapshot that folder is written beforehand, and this is it."""


class EvalSkip(Exception):
    """Raise it with a reason of a word or two to log `eval/skipped_REASON` in place of a result."""


@dataclass(frozen=True)
class EvalResult:
    metrics: Mapping[str, float]
    """Each is logged as `eval/NAME`."""
    groups: Mapping[str, list[Group]] = field(default_factory=dict)
    """Observers are shown what was played, by set."""


class Evaluator(Protocol):
    def __call__(self, point: EvalPoint, /) -> EvalResult | Awaitable[EvalResult]: ...


class Observer(Protocol):
    """An observer must not change what it sees, and must ignore events that it does not know."""

    def __call__(self, event: Event, /) -> None: ...
