"""The learning rate is a function of the update's number, so a resume has no scheduler to restore."""

import math

from miles_core.config.schema import OptimizerSettings


def learning_rate(settings: OptimizerSettings, update: int, total_updates: int) -> float:
    """Return the rate of an update, counted from 0, under settings such as `config.optim`."""
    if update < settings.warmup_iters:
        return settings.lr * (update + 1) / settings.warmup_iters
    if settings.decay_style == "constant":
        return settings.lr
    span = max(1, (settings.decay_iters or total_updates) - settings.warmup_iters)
    progress = min(1.0, (update - settings.warmup_iters) / span)
    remaining = 1 - progress if settings.decay_style == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return settings.min_lr + (settings.lr - settings.min_lr) * remaining
