"""The family `sd3`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from miles_plugin_diffusion.families.family import Family

if TYPE_CHECKING:
    from torch import Tensor


class Sd3(Family):
    pipelines = ("StableDiffusion3Pipeline",)
    max_sequence_length = 256

    def encode(self, pipeline: Any, prompt: str, length: int, device: Any) -> dict[str, Tensor]:
        tokens, _, pooled, _ = pipeline.encode_prompt(
            prompt, None, None, device, do_classifier_free_guidance=False, max_sequence_length=length
        )
        return {"encoder_hidden_states": tokens, "pooled_projections": pooled}

    def velocity(
        self, transformer: Any, latents: Tensor, sigmas: Tensor, prompt: Mapping[str, Tensor], guidance: Tensor
    ) -> Tensor:
        velocity: Tensor = transformer(latents, timestep=1000 * sigmas, **prompt, return_dict=False)[0]
        return velocity

    def set_timesteps(self, scheduler: Any, steps: int, mu: float) -> None:
        scheduler.set_timesteps(steps, mu=mu)
