"""A trained position is one prediction of the velocity. These are its records, and the arithmetic of its log-prob.

A sigma is a level of noise, from 1 for pure noise to 0 for the image.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from miles_core import TrainingSequence

if TYPE_CHECKING:
    from torch import Tensor

LATENT, TARGET, STEP = RECORDS = "latent", "target", "step"
"""They hold what the transformer is given, what the log-prob is of, and the `Step`."""
SAMPLED_VELOCITY = "sampled_velocity"
PROMPT, NEGATIVE = "prompt/", "negative/"
"""The records whose names begin like this hold the text encoders' outputs. Only guided positions have the second."""


class Step(NamedTuple):
    """The target is normal, with the mean `of_latent * latent + of_velocity * velocity`.

    The fields are numbers, or tensors with a value for each of several positions.
    """

    sigma: Any
    guidance: Any
    of_latent: Any
    of_velocity: Any
    deviation: Any
    kl_weight: Any
    """The divergence from the reference is this times the mean squared difference of the two velocities."""

    @classmethod
    def of(cls, sequence: TrainingSequence) -> Step:
        return cls(*sequence.recorded(STEP).T)

    def mean(self, latent: Tensor, velocity: Tensor) -> Tensor:
        return by_row(self.of_latent, latent) * latent + by_row(self.of_velocity, latent) * velocity

    def logprob(self, latent: Tensor, velocity: Tensor, target: Tensor) -> Tensor:
        """Return each row's log-density, averaged over the latent's elements."""
        deviation = by_row(self.deviation, latent)
        scaled = (target - self.mean(latent, velocity)) / deviation
        return row_means(-scaled.square() / 2 - deviation.log()) - math.log(2 * math.pi) / 2


def by_row(values: Any, rows: Tensor) -> Tensor:
    """Shape one number, or one for each row, so that it multiplies whole rows."""
    import torch

    return torch.as_tensor(values, dtype=torch.float32, device=rows.device).view(-1, *[1] * (rows.ndim - 1))


def row_means(rows: Tensor) -> Tensor:
    return rows.flatten(1).mean(1)


def sde_step(sigmas: list[float], index: int, noise_level: float, guidance: float) -> Step:
    """Flow-GRPO's step has the marginals of the noiseless one."""
    sigma, length = sigmas[index], sigmas[index] - sigmas[index + 1]
    # The rate would be infinite at pure noise, so the next level stands in there.
    rate = noise_level**2 * sigma / (1 - (sigma if index else sigmas[1]))
    pull = length * rate / (2 * sigma)
    of_velocity = -length - pull * (1 - sigma)
    # Flow-GRPO leaves the step's length out of the divergence, and its recipes' weights count on that.
    return Step(sigma, guidance, 1 - pull, of_velocity, math.sqrt(rate * length), of_velocity**2 / (2 * rate))


def cps_step(sigmas: list[float], index: int, noise_level: float, guidance: float) -> Step:
    """Coefficient-preserving sampling replaces a part of the predicted noise with fresh noise."""
    sigma, after, angle = sigmas[index], sigmas[index + 1], noise_level * math.pi / 2
    deviation, kept = after * math.sin(angle), after * math.cos(angle)
    of_velocity = kept * (1 - sigma) - (1 - after) * sigma
    return Step(sigma, guidance, 1 - after + kept, of_velocity, deviation, of_velocity**2 / (2 * deviation**2))


def regression_step(sigma: float | Tensor, guidance: float) -> Step:
    """The target is the true velocity, so the negative log-prob is half the flow-matching loss, plus a constant."""
    return Step(sigma, guidance, 0.0, 1.0, 1.0, 1.0)


NOISY_STEPS = {"sde": sde_step, "cps": cps_step}
