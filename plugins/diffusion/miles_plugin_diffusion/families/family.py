"""What the providers of the slot `diffusion_family` build."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from miles_core import RunContext

if TYPE_CHECKING:
    from torch import Tensor


class Family:
    """A family says how a pipeline calls its parts. Inherit it, and write `encode` and `velocity`.

    Latents are [image, channel, height, width], scaled as the transformer takes them.
    """

    pipelines: tuple[str, ...] = ()
    """It serves the pipelines with these class names."""
    adapted: tuple[str, ...] = (
        *("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0"),
        *("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out"),
    )
    """LoRA adapts these layers, unless --target-modules names others."""
    patch = 2
    """A token of the transformer is a square of the latent with this side."""
    max_sequence_length = 512
    """The pipeline reads this many tokens of a prompt by default."""
    uses_negative_prompt = True
    """Guidance takes a second pass with the negative prompt."""

    def __init__(self, settings: Any = None, context: RunContext | None = None) -> None:
        """The class itself can be a provider's factory."""

    def encode(self, pipeline: Any, prompt: str, length: int, device: Any) -> Mapping[str, Tensor]:
        """Return what the transformer needs of one prompt, as floating-point tensors with one row."""
        raise NotImplementedError

    def velocity(
        self, transformer: Any, latents: Tensor, sigmas: Tensor, prompt: Mapping[str, Tensor], guidance: Tensor
    ) -> Tensor:
        """Call the transformer once. All have a row for each image, and only `sigmas` and `guidance` are float32."""
        raise NotImplementedError

    def guided(self, positive: Tensor, negative: Tensor, scale: Tensor) -> Tensor:
        """Combine the velocities of the prompt and of the negative prompt."""
        return negative + scale * (positive - negative)

    def embedded_guidance(self, transformer_config: Mapping[str, Any]) -> float | None:
        """Return the default scale of a transformer that takes the scale as an input."""
        return None

    def downscale(self, vae_config: Mapping[str, Any]) -> int:
        """Return how many pixels, along a side, make one element of the latent."""
        return int(2 ** (len(vae_config["block_out_channels"]) - 1))

    def channels(self, vae_config: Mapping[str, Any]) -> int:
        return int(vae_config["latent_channels"])

    def set_timesteps(self, scheduler: Any, steps: int, mu: float) -> None:
        """Give the scheduler its sigmas, as the pipeline does. `mu` is the shift for the image's size."""
        import numpy

        scheduler.set_timesteps(sigmas=numpy.linspace(1, 1 / steps, steps), mu=mu)

    def to_pixels(self, vae: Any, latents: Tensor) -> Tensor:
        """Decode to values from -1 to 1."""
        pixels: Tensor = vae.decode(latents / vae.config.scaling_factor + vae.config.shift_factor).sample
        return pixels

    def to_latents(self, vae: Any, pixels: Tensor) -> Tensor:
        """Undo `to_pixels`."""
        latents: Tensor = vae.encode(pixels).latent_dist.mode() - vae.config.shift_factor
        return latents * float(vae.config.scaling_factor)


def packed(latents: Tensor) -> Tensor:
    """Turn each 2 x 2 square into a token."""
    from torch.nn.functional import pixel_unshuffle

    return pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2).contiguous()


def unpacked(tokens: Tensor, like: Tensor) -> Tensor:
    from torch.nn.functional import pixel_shuffle

    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (like.shape[2] // 2, -1)), 2).contiguous()
