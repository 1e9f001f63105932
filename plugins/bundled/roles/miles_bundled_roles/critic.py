"""The role `critic`: a model that learns each state's value from the advantage's returns."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import TYPE_CHECKING

from miles_core import (
    InputError,
    ModelSource,
    Role,
    RolePlan,
    RunContext,
    StepBatches,
    Trainer,
    TrainingSequence,
    Update,
    capabilities,
    learning_rate,
)

if TYPE_CHECKING:
    from torch import Tensor


class Critic(Role, capabilities.LearningRole, capabilities.CheckedRole):
    provides = ("values",)

    def __init__(self, settings: None, context: RunContext) -> None:
        self._config, self._settings = context.config, context.config.critic

    def plan(self, inputs: frozenset[str]) -> RolePlan | None:
        config, settings = self._config, self._settings
        if "values" not in inputs:
            if "objective" in config.providers and settings != type(settings)():
                raise InputError(
                    "--critic-*, --value-clip or --num-critic-only-steps is set, but this run has no critic. "
                    "--advantage-estimator ppo has one."
                )
            return None
        path, model = settings.load or config.model.path, None
        if path is not None:
            # Without LoRA, a checkpoint holds all of its weights.
            model = ModelSource(path, "--critic-load", is_trained=True, is_reloaded=config.lora.rank > 0)
        return RolePlan(
            self.provides,
            {"critic": f"the critic of --advantage-estimator {config.providers['advantage'][0]}"},
            model,
            reads_returns=True,
            actor_delay=settings.only_steps,
            rate_key=None if settings.lr is None else "critic.lr",
        )

    def learn(self, trainer: Trainer, step: StepBatches) -> dict[str, float]:
        if not capabilities.implements(trainer, capabilities.CriticTrainer):
            raise InputError("A critic needs a trainer with the method update_critic.")
        optim, peak = self._config.optim, self._settings.lr
        if peak is not None:
            optim = dataclasses.replace(optim, lr=peak, min_lr=min(peak, optim.min_lr))
        loss = partial(value_loss, self._settings.value_clip)
        updates = [
            trainer.update_critic(batch, loss, learning_rate(optim, number, step.total_updates))
            for number, batch in step.batches.items()
        ]
        return Update.means(updates, "train/value_")

    def fault(self, trainer: Trainer, sequences: list[TrainingSequence]) -> str | None:
        scores = zip(trainer.score(sequences, "values"), sequences, strict=True)
        return None if all(own[sequence.mask].isfinite().all() for own, sequence in scores) else "values are not finite"


def value_loss(clip: float, sequence: TrainingSequence) -> tuple[Tensor, dict[str, Tensor]]:
    """Take the larger squared error of the value, and of the value held near the old one."""
    new, old, returns = sequence.new_values.cpu(), sequence.values, sequence.returns
    free, clipped = (new - returns).square(), (old + (new - old).clamp(-clip, clip) - returns).square()
    is_clipped = ((new - old).abs() > clip) & (clipped > free)
    terms = {"loss": clipped.where(is_clipped, free), "clipfrac": is_clipped.float()}
    sums = {name: term.where(sequence.mask, 0).sum() * sequence.share for name, term in terms.items()}
    return sums["loss"], {name: value.detach() for name, value in sums.items()}
