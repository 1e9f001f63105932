"""The bundled families that see images. Importing it loads no torch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from miles_bundled_torch.family import Family, as_rows

if TYPE_CHECKING:
    from torch import Tensor


class SmolVlm(Family):
    model_types: Collection[str] = ("idefics3",)
    sees_images = True


class Gemma3(Family):
    model_types: Collection[str] = ("gemma3",)
    sees_images = bidirectional_images = True


class Qwen35(Family):
    """Its M-RoPE gives an image's tokens their time, row and column as positions."""

    model_types: Collection[str] = ("qwen3_5", "qwen3_5_moe")
    sees_images = True

    def image_positions(self, model: Any, token_ids: Tensor, grid: Tensor | None) -> Tensor:
        positions: Tensor = model.base_model.get_rope_index(token_ids[None], token_ids[None] * 0 + 1, grid)[0][:, 0]
        return positions


class Qwen3Vl(Qwen35):
    """Its DeepStack adds further features after each of the first layers. They travel beside the embeddings."""

    model_types: Collection[str] = ("qwen3_vl", "qwen3_vl_moe")

    def image_features(self, model: Any, pixels: Mapping[str, Tensor]) -> Tensor:
        import torch

        output = model.base_model.get_image_features(**pixels, return_dict=True)
        return torch.cat([as_rows(own) for own in (output.pooler_output, *output.deepstack_features)], 1)

    def hidden_states(self, backbone: Any, inputs: Tensor, positions: Tensor) -> Tensor:
        if not inputs.is_floating_point():
            return super().hidden_states(backbone, inputs, positions)
        embeddings, *deep = inputs.split(backbone.config.hidden_size, 1)
        output = backbone(
            inputs_embeds=embeddings.contiguous()[None],
            position_ids=positions.unsqueeze(-2),
            # A text token's are zero.
            visual_pos_masks=inputs.new_ones(1, len(inputs)).bool(),
            deepstack_visual_embeds=deep,
            use_cache=False,
        )
        states: Tensor = output.last_hidden_state[0]
        return states


VISION_FAMILIES = (SmolVlm, Gemma3, Qwen35, Qwen3Vl)
