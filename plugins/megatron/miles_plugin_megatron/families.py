"""From a Hugging Face architecture to Megatron's. To add a family with Llama's tensor names, add it to `FAMILIES`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from miles_core import InputError
from miles_plugin_megatron.settings import MegatronSettings


def _qwen3_moe(model: Any) -> dict[str, Any]:
    sparse = [
        int(layer not in model.mlp_only_layers and (layer + 1) % model.decoder_sparse_step == 0)
        for layer in range(model.num_hidden_layers)
    ]
    return {
        "qk_layernorm": True,
        "num_moe_experts": model.num_experts,
        "moe_layer_freq": sparse,
        "moe_ffn_hidden_size": model.moe_intermediate_size,
        "moe_router_topk": model.num_experts_per_tok,
        # A softmax over the chosen experts is the same as one over all, normalised again.
        "moe_router_pre_softmax": not model.norm_topk_prob,
    }


# How each differs from Llama, as fields of Megatron's TransformerConfig.
FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": lambda model: {},
    "qwen2": lambda model: {"add_qkv_bias": True},
    "qwen3": lambda model: {"qk_layernorm": True},
    "qwen3_moe": _qwen3_moe,
}


def head_width(model: Any) -> int:
    return int(getattr(model, "head_dim", None) or model.hidden_size // model.num_attention_heads)


def shape_of(model: Any) -> dict[str, Any]:
    """Return the model's shape, or refuse what Megatron would compute differently."""
    if model.model_type not in FAMILIES:
        raise InputError(
            f"The trainer megatron has no mapping for {model.model_type} models, only for {', '.join(FAMILIES)}. "
            "--train-backend fsdp takes any."
        )
    rope = model.rope_parameters["rope_type"]
    layer_types = getattr(model, "layer_types", None) or ["sliding_attention"]
    faults = {
        f"the activation {model.hidden_act}": model.hidden_act != "silu",
        f"{rope} position scaling": rope not in ("default", "linear", "llama3"),
        "partial rotary positions": model.rope_parameters.get("partial_rotary_factor", 1) != 1,
        "sliding-window attention": getattr(model, "sliding_window", None) and "sliding_attention" in layer_types,
        "attention that is not causal": getattr(model, "is_causal", True) is False,
        "attention_bias": getattr(model, "attention_bias", False),
        "mlp_bias": getattr(model, "mlp_bias", False),
        "quantised weights": getattr(model, "quantization_config", None),
        "code of its own": not type(model).__module__.startswith("transformers.models."),
    }
    for fault in filter(faults.get, faults):
        raise InputError(f"The trainer megatron cannot train {model.name_or_path}, which has {fault}.")
    return {
        "num_layers": model.num_hidden_layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.intermediate_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.num_key_value_heads,
        "kv_channels": head_width(model),
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        **FAMILIES[model.model_type](model),
    }


def check_division(shape: dict[str, Any], settings: MegatronSettings) -> None:
    if "num_moe_experts" not in shape and settings.expert > 1:
        raise InputError("--expert-model-parallel-size is set, but the model has no experts.")
    divisions = [
        ("--tensor-model-parallel-size", settings.tensor, shape["num_query_groups"], "key-value heads"),
        ("--tensor-model-parallel-size", settings.tensor, shape["ffn_hidden_size"], "feed-forward units"),
        ("--expert-model-parallel-size", settings.expert, shape.get("num_moe_experts", 0), "experts"),
        (
            "--expert-tensor-parallel-size",
            settings.expert_tensor or settings.tensor,
            shape.get("moe_ffn_hidden_size", 0),
            "units of an expert",
        ),
    ]
    for flag, size, count, what in divisions:
        if count % size:
            raise InputError(f"{flag} {size} does not divide the model's {count} {what}.")
    given = [count for count in (settings.first_stage_layers, settings.last_stage_layers) if count]
    layers, stages = shape["num_layers"] - sum(given), settings.pipeline - len(given)
    if (layers < stages or layers % stages) if stages else layers:
        raise InputError(
            f"{layers} of the model's {shape['num_layers']} layers cannot be shared equally by {stages} pipeline "
            "stages. Even them out with --decoder-last-pipeline-num-layers."
        )


def rotary_frequencies(model: Any) -> Tensor:
    """Return transformers' own, as Megatron fixes some of Llama 3's scaling constants."""
    frequencies: Tensor = LlamaRotaryEmbedding(model).inv_freq.clone()
    return frequencies
