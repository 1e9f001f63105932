"""The family `qwen_image`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from miles_plugin_diffusion.families.family import Family, packed, unpacked

if TYPE_CHECKING:
    from torch import Tensor


class QwenImage(Family):
    """Its VAE is one for videos, to which an image is one frame."""

    pipelines = ("QwenImagePipeline",)

    def encode(self, pipeline: Any, prompt: str, length: int, device: Any) -> dict[str, Tensor]:
        # A prompt that is encoded alone has no padding, and so needs no mask.
        return {"encoder_hidden_states": pipeline.encode_prompt(prompt, device, max_sequence_length=length)[0]}

    def velocity(
        self, transformer: Any, latents: Tensor, sigmas: Tensor, prompt: Mapping[str, Tensor], guidance: Tensor
    ) -> Tensor:
        shapes = [[(1, latents.shape[2] // 2, latents.shape[3] // 2)]] * len(latents)
        (tokens,) = transformer(packed(latents), timestep=sigmas, img_shapes=shapes, **prompt, return_dict=False)
        return unpacked(tokens, latents)

    def guided(self, positive: Tensor, negative: Tensor, scale: Tensor) -> Tensor:
        """Each token keeps the norm that it has without guidance."""
        tokens = packed(super().guided(positive, negative, scale))
        norms = packed(positive).norm(dim=-1, keepdim=True) / tokens.norm(dim=-1, keepdim=True)
        return unpacked(tokens * norms, positive)

    def downscale(self, vae_config: Mapping[str, Any]) -> int:
        return int(2 ** len(vae_config["temperal_downsample"]))

    def channels(self, vae_config: Mapping[str, Any]) -> int:
        return int(vae_config["z_dim"])

    def to_pixels(self, vae: Any, latents: Tensor) -> Tensor:
        mean, deviation = _statistics(vae, latents)
        pixels: Tensor = vae.decode((latents * deviation + mean)[:, :, None]).sample[:, :, 0]
        return pixels

    def to_latents(self, vae: Any, pixels: Tensor) -> Tensor:
        mean, deviation = _statistics(vae, pixels)
        latents: Tensor = vae.encode(pixels[:, :, None]).latent_dist.mode()[:, :, 0]
        return (latents - mean) / deviation


def _statistics(vae: Any, like: Tensor) -> list[Tensor]:
    return [like.new_tensor(own).view(-1, 1, 1) for own in (vae.config.latents_mean, vae.config.latents_std)]
