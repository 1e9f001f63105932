"""What the providers of the slot `model` build."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miles_core.specs.context import RunContext
from miles_core.specs.text import ModelInfo
from miles_core.types.episodes import Sampling

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ModelSource:
    """It says where a model of the run is loaded from."""

    path: str
    flag: str
    """Messages name this flag as the one that gives the path."""
    adapter: str | None = None
    is_trained: bool = False
    """Checkpoints hold what was trained from it, so a resume never accepts other weights."""
    is_reloaded: bool = True
    """A resume loads it again, and so checks that it has not changed."""
    is_relative: bool = True
    """It derives from the actor, so its folder may hold weights alone."""


class ModelKind:
    """It says what kind of policy a run trains. Inherit it: the defaults suit one with no tokenizer and no files."""

    def __init__(self, settings: Any, context: RunContext) -> None:
        self.config = context.config

    def info(self) -> ModelInfo | None:
        """Return the tokenizer and limits, which only a model of tokens has."""
        return None

    def sampling(self) -> Sampling:
        """Return the `sampling` of each training episode, or raise `InputError`."""
        settings = self.config.rollout
        stops = settings.stop, settings.stop_token_ids
        return Sampling(settings.max_response_len, settings.temperature, settings.top_p, settings.top_k, *stops)

    def admit(self, source: ModelSource) -> None:
        """Raise `InputError` if a role's model cannot read the actor's sequences. No weights are loaded yet."""

    def files(self, source: ModelSource, is_actor: bool) -> dict[str, Path]:
        """Return, by name, the files that define a model. A resume refuses one whose files have changed."""
        return {}

    def logprob_fault(self, logprobs: Tensor) -> str | None:
        """Say how log-probs of recent samples show that the weights have diverged, as in "logits are not finite"."""
        return None if logprobs.isfinite().all() else "log-probs are not finite"

    def finish_export(self, folder: Path) -> None:
        """Add what a trainer's export needs beside the weights, such as a tokenizer."""

    def export_fault(self, folder: Path) -> str | None:
        """Say what a finished export lacks, as in "it has no weights". This runs in the trainer's first rank."""
        return None if any(folder.iterdir()) else "it is empty"
