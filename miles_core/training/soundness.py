"""Whether the trainer's weights are worth keeping."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING

from miles_core.errors import MilesError
from miles_core.training.sequences import TrainingSequence

if TYPE_CHECKING:
    from torch import Tensor

# A working model's logits lie within hundreds of each other.
_WIDEST_LOGIT_GAP = 1e4
# Above that of a uniform choice from any real vocabulary.
_UNIFORM_LOGPROB = -5.0


class Diverged(MilesError):
    def __init__(self, step: int, role: str, symptom: str) -> None:
        super().__init__(step, role, symptom)
        self.role = role

    def __str__(self) -> str:
        return "The weights of step {} have diverged: the {}'s {}.".format(*self.args)


def fault_of_values(values: Tensor) -> str | None:
    return None if values.isfinite().all() else "values are not finite"


def fault_of_logprobs(logprobs: Tensor, temperature: float) -> str | None:
    """Huge weights can still give finite logits: all zero, once the squares in a norm overflow, or else huge too."""
    if not logprobs.isfinite().all():
        return "logits are not finite"
    if (logprobs * temperature < -_WIDEST_LOGIT_GAP).any():
        return f"logits are more than {_WIDEST_LOGIT_GAP:g} apart"
    if len(logprobs) > 3 and logprobs.min() == logprobs.max() < _UNIFORM_LOGPROB:
        return "logits are the same for every token"
    return None


def within_budget(sequences: list[TrainingSequence], tokens: int) -> list[TrainingSequence]:
    """The first of those with trained tokens that make up one micro-batch. The first is taken however long it is."""
    trained = [sequence for sequence in sequences if sequence.mask.any()]
    totals = accumulate(len(sequence.prompt_ids) + len(sequence.response_ids) for sequence in trained)
    return [sequence for sequence, total in zip(trained, totals, strict=True) if total <= tokens] or trained[:1]
