"""The family `flux`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from miles_plugin_diffusion.families.family import Family, packed, unpacked

if TYPE_CHECKING:
    from torch import Tensor


class Flux(Family):
    pipelines = ("FluxPipeline",)
    uses_negative_prompt = False

    def encode(self, pipeline: Any, prompt: str, length: int, device: Any) -> dict[str, Tensor]:
        tokens, pooled, _ = pipeline.encode_prompt(prompt, device=device, max_sequence_length=length)
        return {"encoder_hidden_states": tokens, "pooled_projections": pooled}

    def velocity(
        self, transformer: Any, latents: Tensor, sigmas: Tensor, prompt: Mapping[str, Tensor], guidance: Tensor
    ) -> Tensor:
        import torch

        grid = (torch.arange(count, device=latents.device) for count in (1, *(side // 2 for side in latents.shape[2:])))
        places = torch.cartesian_prod(*grid).float()
        (tokens,) = transformer(
            packed(latents),
            timestep=sigmas,
            guidance=guidance if transformer.config.guidance_embeds else None,
            img_ids=places,
            txt_ids=places.new_zeros(prompt["encoder_hidden_states"].shape[1], 3),
            **prompt,
            return_dict=False,
        )
        return unpacked(tokens, latents)

    def embedded_guidance(self, transformer_config: Mapping[str, Any]) -> float | None:
        return 3.5 if transformer_config.get("guidance_embeds") else None
