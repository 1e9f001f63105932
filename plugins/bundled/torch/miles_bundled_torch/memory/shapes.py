"""The sizes of a model that decide its memory, from its config.json alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from miles_bundled_vision import vision_settings

from miles_bundled_torch.family_choice import family_of
from miles_bundled_torch.loading import without_weights
from miles_bundled_torch.tower import tower_parameters
from miles_bundled_torch.weight_kinds import weight_kinds
from miles_core import RunContext, WeightKind, position_limit

# transformers' plain code for a recurrent layer keeps about this many values for each that it projects.
_KEPT_BY_DELTA_RULE, _KEPT_BY_STATE_SPACE, _KEPT_BY_CONVOLUTION = 12, 24, 2


@dataclass(frozen=True)
class Shape:
    """Counts are of values, not bytes, and those of activations and of the KV cache are for one token."""

    parameters: int
    trained: int
    """This many are trained without LoRA."""
    sizes: Mapping[WeightKind, tuple[int, ...]]
    """It holds the size of each of those weights, by kind."""
    adapted_widths: int
    """An adapter has this many parameters for each of its rank."""
    largest_layer: int
    tower: int
    hidden: int
    vocabulary: int
    context: int | None
    kv: int
    kv_of_a_layer: int
    state: int
    """Each sequence has this many values in recurrent layers."""
    state_of_a_layer: int
    recurrent_working: int
    """A recurrent layer works with this many."""
    unfused_heads: int
    """This many heads have a soft cap or sinks, so that their scores are held in memory."""
    activations: tuple[int, ...]
    """Each layer keeps this many for its backward pass."""
    widest: int
    """This is the widest activation in any layer."""


def shape_of(path: str, context: RunContext) -> Shape:
    model, family = without_weights(path, context.config.model.trust_remote_code), family_of(path, context)
    backbone, architecture = family.backbone(model), model.config.get_text_config()
    hidden = model.get_input_embeddings().weight.shape[1]
    layers, recurrent = layers_of(backbone) or [backbone], family.recurrent_layers(backbone)
    query, key, value = _attention_widths(architecture, hidden)
    activations, widest, attending = [], query, 0
    for layer in layers:
        mixers = [part for part in layer.modules() if part in recurrent or type(part).__name__.endswith("Attention")]
        mixing = {id(weight) for part in mixers for weight in part.parameters()}
        attends = any(part not in recurrent for part in mixers)
        inner, routed = _feed_forward(layer, mixing, hidden, architecture)
        # The norms' inputs and outputs; queries, keys and values by query head, and outputs; the gated MLP.
        kept = 4 * hidden + attends * (6 * query + key) + 4 * inner + 3 * routed * hidden
        activations.append(kept + sum(_kept_by(part, hidden) for part in mixers if part in recurrent))
        widest, attending = max(widest, inner, routed * hidden), attending + attends
    tower, trains_tower = tower_parameters(model, backbone), vision_settings(context.config).train_tower
    trained = set(model.parameters()) - set(() if trains_tower else tower)
    adapted = [*layers, *(own for own in model.base_model.children() if trains_tower and own is not backbone)]
    kinds, sizes = weight_kinds(model), dict[WeightKind, tuple[int, ...]]()
    for name, weight in model.named_parameters():
        if weight in trained:
            sizes[kinds[name]] = (*sizes.get(kinds[name], ()), weight.numel())
    has_sinks = any(name.endswith(".sinks") for name, _ in backbone.named_parameters())
    has_soft_cap = getattr(architecture, "attn_logit_softcapping", None)
    return Shape(
        parameters=sum(own.numel() for own in model.parameters()),
        trained=sum(own.numel() for own in trained),
        sizes=sizes,
        adapted_widths=sum(_adapted_widths(adapted, context.config.lora.target_modules)),
        largest_layer=max(sum(own.numel() for own in layer.parameters()) for layer in layers),
        tower=sum(own.numel() for own in tower),
        hidden=hidden,
        vocabulary=architecture.vocab_size,
        context=position_limit(architecture),
        kv=attending * (key + value),
        kv_of_a_layer=2 * query,
        state=sum(map(_state_of, recurrent)),
        state_of_a_layer=max(map(_state_of, recurrent), default=0),
        recurrent_working=max((_kept_by(own, hidden) for own in recurrent), default=0),
        unfused_heads=architecture.num_attention_heads if has_sinks or has_soft_cap else 0,
        activations=tuple(activations),
        widest=widest,
    )


def layers_of(backbone: Any) -> list[Any]:
    """Return the outermost modules that transformers would recompute."""
    if isinstance(backbone, transformers.GradientCheckpointingLayer):
        return [backbone]
    return [layer for child in backbone.children() for layer in layers_of(child)]


def _attention_widths(architecture: Any, hidden: int) -> tuple[int, int, int]:
    """Return those of a token's queries, keys and values, over all heads."""
    heads = getattr(architecture, "num_attention_heads", None) or 1
    if getattr(architecture, "kv_lora_rank", None):
        width = architecture.qk_nope_head_dim + architecture.qk_rope_head_dim
        return heads * width, heads * width, heads * architecture.v_head_dim
    width = getattr(architecture, "head_dim", None) or hidden // heads
    key_heads = getattr(architecture, "num_key_value_heads", None) or heads
    return heads * width, key_heads * width, key_heads * width


def _feed_forward(layer: Any, mixing: set[int], hidden: int, architecture: Any) -> tuple[int, int]:
    """Return the width of the MLPs that a token goes through, and how many of them are routed experts."""
    weights = [own for own in layer.parameters() if id(own) not in mixing and hidden in own.shape]
    stacked = sum(own[0].numel() for own in weights if own.ndim == 3)
    names = ("num_experts_per_tok", "moe_k", "top_k_experts")
    routed = next(filter(None, (getattr(architecture, name, None) for name in names)), 1) if stacked else 0
    return (sum(own.numel() for own in weights if own.ndim == 2) + routed * stacked) // (3 * hidden), routed


def _kept_by(layer: Any, hidden: int) -> int:
    projected: int = sum(own.numel() for own in layer.parameters()) // hidden
    if hasattr(layer, "head_k_dim"):
        return _KEPT_BY_DELTA_RULE * projected
    return (_KEPT_BY_STATE_SPACE if hasattr(layer, "ssm_state_size") else _KEPT_BY_CONVOLUTION) * projected


def _state_of(layer: Any) -> int:
    """The recurrent part is float32, and counts twice."""
    convolved = sum(own.weight.numel() for own in layer.children() if type(own).__name__ == "Conv1d")
    if hasattr(layer, "head_k_dim"):
        return int(convolved + 2 * layer.num_v_heads * layer.head_k_dim * layer.head_v_dim)
    return int(convolved + 2 * getattr(layer, "intermediate_size", 0) * getattr(layer, "ssm_state_size", 0))


def _adapted_widths(layers: list[Any], targets: tuple[str, ...]) -> Iterator[int]:
    names = tuple({f".{name.strip()}" for entry in targets for name in entry.split(",")} - {".all-linear"})
    for layer in layers:
        for name, weight in layer.named_parameters():
            if weight.ndim == 2 and (not names or f".{name}".removesuffix(".weight").endswith(names)):
                yield sum(weight.shape)
