"""The role `ema`: an exponential moving average of the trained weights, which the trainer keeps."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from miles_core import InputError, Role, RolePlan, RunContext, StepBatches, Trainer, capabilities


def decay_after(step: int, settings: Any) -> float:
    """Return the decay of the update that follows that step, counted from 1."""
    ramped = step - settings.decay_flat_steps
    return float(min(ramped * settings.decay_ramp, settings.decay_max) if ramped > 0 else settings.decay_init)


def _keeping_it(trainer: object) -> capabilities.EmaTrainer:
    if not capabilities.implements(trainer, capabilities.EmaTrainer):
        raise InputError("--use-ema needs a trainer with the methods update_average and swap_average.")
    return trainer


@contextmanager
def ema_swapped_in(trainer: Trainer) -> Iterator[None]:
    _keeping_it(trainer).swap_average()
    try:
        yield
    finally:
        _keeping_it(trainer).swap_average()


class Ema(Role, capabilities.LearningRole, capabilities.WeightsRole):
    def __init__(self, settings: None, context: RunContext) -> None:
        self._settings = context.config.ema
        if not self._settings.enabled:
            raise InputError("The role ema needs --use-ema.")

    def plan(self, inputs: frozenset[str]) -> RolePlan:
        return RolePlan(features={"ema": "--use-ema"}, is_published=self._settings.is_published)

    def learn(self, trainer: Trainer, step: StepBatches) -> dict[str, float]:
        _keeping_it(trainer).update_average(decay := decay_after(step.step, self._settings))
        return {"train/ema_decay": decay}

    def swapped_in(self, trainer: Trainer) -> AbstractContextManager[None]:
        return ema_swapped_in(trainer)
