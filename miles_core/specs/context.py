"""What every factory is given."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from miles_core.config.schema import Config
from miles_core.specs.launcher import Launcher
from miles_core.specs.optimizer import Stepper, WeightKind
from miles_core.specs.rollout import Rewards
from miles_core.specs.text import ModelInfo, Renderer
from miles_core.specs.trainer import Numerics
from miles_core.types.episodes import Sampling

if TYPE_CHECKING:
    from torch import Tensor


class Blobs(Protocol):
    """The run's store holds the bytes of each attachment once, under their digest. Every process can read it."""

    def put(self, content: bytes) -> str:
        """Store the bytes for as long as the run's folder lasts, and return their digest."""

    def get(self, digest: str) -> bytes:
        """Return the bytes, or raise `InputError` if they are missing or damaged."""


@runtime_checkable
class RunContext(Protocol):
    """It gives a factory the rest of the run. A process that is sent one gets its own, with the plugins loaded."""

    config: Config
    folder: Path | None
    """This is the run folder, if there is one. What is named `.partial-*` in it is removed when a run starts."""
    for_evaluation: bool
    """What is built serves evaluations alone."""
    started: datetime
    """The run first started at this time, however often it has been resumed."""

    @property
    def model(self) -> ModelInfo:
        """It loads the tokenizer on first use, and raises `InputError` if the model has none."""

    @property
    def sampling(self) -> Sampling:
        """The run's episodes sample like this."""

    @property
    def renderer(self) -> Renderer: ...

    @property
    def blobs(self) -> Blobs: ...

    def check_attachments(self, kind: str) -> None:
        """Raise `InputError` unless the run's engine and trainer read that kind. A renderer asks this first."""

    @property
    def records(self) -> frozenset[str]:
        """The run's providers need these records from the engine."""

    @property
    def trainer_inputs(self) -> frozenset[str]:
        """The trainer is started with these loss inputs, which decide the models that it holds."""

    @property
    def launcher(self) -> Launcher:
        """An engine can have a cluster place its processes through this."""

    @property
    def numerics(self) -> Numerics | None:
        """Engines and trainers compute with this, if the run has one."""

    def built(self, slot: str) -> list[Any]:
        """Return what the chosen providers built for a slot, such as one that a plugin added. The core closes it."""

    def stepper(self, weights: Mapping[str, Tensor], kinds: Mapping[str, WeightKind]) -> Stepper:
        """Put the optimizer to work on these float32 weights. A command that trains nothing has no optimizer."""

    @property
    def rewards(self) -> Rewards:
        """`await score(group)` sets its episodes' rewards, and `check_prompt(prompt, origin)` vets a row."""

    @property
    def flags(self) -> dict[str, Any]:
        """It holds the value of every setting, by its flag. A switch is true if its flag is in effect."""
