"""What the providers of the slot `role` build."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from miles_core.specs.context import RunContext
from miles_core.specs.model import ModelSource
from miles_core.specs.providers import names_in
from miles_core.specs.trainer import Trainer
from miles_core.types.sequences import TrainingSequence

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class RolePlan:
    """It says what a role needs of the run."""

    trainer_inputs: Collection[str] = ()
    """`Trainer.start` gets these beside the actor's own."""
    features: Mapping[str, str] = field(default_factory=dict)
    """The trainer's provider must have each of these features. The value is the flag that a refusal names."""
    model: ModelSource | None = None
    """If it loads a model, the core checks that against the actor, and again on resume."""
    reads_returns: bool = False
    """It learns from `sequence.returns`, so the advantage must have them."""
    actor_delay: int = 0
    """The actor is not trained in this many first steps."""
    rate_key: str | None = None
    """This setting holds its learning rate, if that is not the actor's. A run that diverges is told to lower it."""
    is_published: bool = False
    """Engines get its weights in place of the actor's. It must be a `WeightsRole`."""


@dataclass(frozen=True)
class StepBatches:
    """It holds what the actor was trained on in one step."""

    step: int
    """It counts from 1."""
    batches: Mapping[int, list[TrainingSequence]]
    """Each update's sequences stand under its number, which counts from 0 through the whole run."""
    total_updates: int


class Role:
    """A role is a model beside the actor, or anything else that gives the loss an input. Inherit it.

    It is built in the driver, for `plan`, and in each rank of the trainer, where every rank gets each call.
    """

    provides: Collection[str] = ()
    """Loss providers may name these in their `inputs`, and then find them as attributes of a sequence.

    A plugin's role takes an input over from the bundled role that provides it.
    """

    def __init__(self, settings: Any = None, context: RunContext | None = None) -> None:
        """The class itself can be a provider's factory."""

    def plan(self, inputs: frozenset[str]) -> RolePlan | None:
        """Return its needs in a run whose loss reads these inputs, or None if it is idle. It may raise `InputError`."""
        return RolePlan() if inputs & names_in(self.provides) else None

    def start(self, trainer: Trainer) -> None:
        """Prepare the trainer, before that is started."""

    def score(self, trainer: Trainer, sequences: list[TrainingSequence], name: str) -> list[Tensor]:
        """Return one of its inputs for each sequence: a CPU tensor with a row per position of the response."""
        return trainer.score(sequences, name)
