"""The one way in which the engine and the trainer compute a velocity."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from miles_plugin_diffusion.families.family import Family
from miles_plugin_diffusion.positions import NEGATIVE, PROMPT, Step, by_row


def predict(
    family: Family, transformer: Any, dtype: torch.dtype, latents: Tensor, step: Step, texts: Mapping[str, Tensor]
) -> Tensor:
    """Return the guided velocity in float32. `step` and the encoded `texts` have one row, or one for each latent."""
    count = len(latents)
    sigmas, guidance = (by_row(own, latents).flatten().expand(count) for own in (step.sigma, step.guidance))

    def velocity(prefix: str) -> Tensor:
        prompt = {
            name.removeprefix(prefix): own.to(latents.device, dtype).expand(count, *own.shape[1:])
            for name, own in texts.items()
            if name.startswith(prefix)
        }
        return family.velocity(transformer, latents.to(dtype), sigmas, prompt, guidance).float()

    if not any(name.startswith(NEGATIVE) for name in texts):
        return velocity(PROMPT)
    return family.guided(velocity(PROMPT), velocity(NEGATIVE), by_row(guidance, latents))
