"""The slot `family`: what the engine and the trainers need to know of an architecture. Importing it loads no torch."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from miles_core import RunContext, loading_model

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Attention:
    """It says how one layer attends. Its heads and widths are those of the tensors that the layer passes."""

    scale: float
    window: int | None = None
    """A token sees this many positions, its own included."""
    soft_cap: float | None = None
    """Scores become `soft_cap * tanh(score / soft_cap)`."""
    sinks: Tensor | None = None
    """Each head has one more score, whose share of the softmax goes nowhere."""


class Family:
    """This generic family derives everything from transformers' config and modules.

    Inherit it, name the `model_types`, and override what differs. The result is still compared with the model's own
    forward pass before it is used.
    """

    model_types: Collection[str] = ()
    sees_images: bool = False
    """Set it once the members on images are right for the model. Start-up compares only its text."""
    bidirectional_images: bool = False
    """The tokens of one image see each other in both directions."""

    def __init__(self, settings: Any, context: RunContext) -> None:
        self.config = context.config

    def load(self, path: str, dtype: torch.dtype) -> Any:
        """Return the transformers model on the CPU, in the class that its checkpoint names."""
        from miles_bundled_torch.loading import load_pretrained

        with loading_model(path):
            return load_pretrained(path, self.config.model.trust_remote_code, dtype)

    def backbone(self, model: Any) -> Any:
        """Return the module that turns tokens into the hidden states that the head reads."""
        decoder = model.get_decoder()
        return model.base_model if decoder is model else decoder

    def hidden_states(self, backbone: Any, inputs: Tensor, positions: Tensor) -> Tensor:
        """Run one row of packed token ids or embeddings, each at its own position, and return [tokens, hidden].

        With images, the positions have the axes of `image_positions`, and the embeddings the width of `image_features`.
        """
        named = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs[None]}
        states: Tensor = backbone(**named, position_ids=positions.unsqueeze(-2), use_cache=False).last_hidden_state[0]
        return states

    def image_features(self, model: Any, pixels: Mapping[str, Tensor]) -> Tensor:
        """Run the vision tower on the processor's tensors of one image, and return [placeholders, width]."""
        return as_rows(model.base_model.get_image_features(**pixels, return_dict=True).pooler_output)

    def image_positions(self, model: Any, token_ids: Tensor, grid: Tensor | None) -> Tensor | None:
        """Return [axes, tokens] for an image that starts at position 0, or None if it is numbered as text is."""
        return None

    def attention(self, layer: Any, scale: float, arguments: Mapping[str, Any]) -> Attention:
        """Describe an attention module, from it and the keywords that it passes to transformers' attention."""
        window = arguments["sliding_window"] if "sliding_window" in arguments else _window_in_config(layer)
        return Attention(scale, window or None, arguments.get("softcap") or None, arguments.get("s_aux"))

    def recurrent_layers(self, backbone: Any) -> list[Any]:
        """Return the modules that mix positions through a state of fixed size, which a transformers cache holds."""
        import torch

        indexed = (part for part in backbone.modules() if hasattr(part, "layer_idx"))
        return [part for part in indexed if any(isinstance(child, torch.nn.Conv1d) for child in part.children())]

    def routers(self, backbone: Any) -> dict[int, Any]:
        """Return each layer's router by the layer's number. One gives logits, weights and experts, through a `topk`."""
        named = (
            (name, part)
            for name, part in backbone.named_modules()
            if type(part).__name__.lower().endswith("topkrouter")
        )
        return {int(re.findall(r"\.(\d+)\.", f".{name}")[0]): part for name, part in named}

    def checkpoint_weights(self, model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yield the model's weights as its checkpoint names and lays them out, as views wherever that is possible."""
        from miles_bundled_torch.checkpoint_form import in_checkpoint_form

        return in_checkpoint_form(model, weights)


def _window_in_config(layer: Any) -> int | None:
    config = getattr(layer, "config", None)
    kinds = getattr(config, "layer_types", None)
    is_sliding = not kinds or kinds[layer.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if is_sliding else None


def as_rows(features: Any) -> Tensor:
    """Flatten a tower's output, which is one tensor or one for each image, to [tokens, width]."""
    import torch

    return torch.cat([own.flatten(0, -2) for own in ([features] if isinstance(features, torch.Tensor) else features)])
