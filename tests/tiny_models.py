"""The kit's tiny model, in more architectures."""

import json

import torch

from miles_core.testing import make_tiny_model
from miles_core.testing.tiny import load_plain

_DROPOUT = {"attention_dropout": 0.3}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
ARCHITECTURES = {
    "llama": ("llama", _DROPOUT),
    "qwen2": ("qwen2", _DROPOUT | {"tie_word_embeddings": False}),
    "qwen3": ("qwen3", _DROPOUT | {"head_dim": 16}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "mistral": ("mistral", _DROPOUT | {"sliding_window": None}),
    "sliding": ("mistral", _DROPOUT | {"sliding_window": 4}),
    "gemma2": ("gemma2", _DROPOUT | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 3.0}),
    "qwen3_moe": ("qwen3_moe", _DROPOUT | {"tie_word_embeddings": False, "head_dim": 16, **_EXPERTS}),
    "mamba": ("mamba", {"state_size": 4}),
    "bloom": ("bloom", {}),
    "gpt_neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 4}),
}
FAST = ["llama", "qwen2", "qwen3", "gpt2", "mistral", "sliding", "gemma2", "qwen3_moe"]
# The engine takes padded batches for these.
SLOW = ["bloom", "gpt_neo", "mamba"]


def make_model(folder, architecture="llama", *, dtype=torch.float32, generation=None, **changes):
    model_type, fields = ARCHITECTURES[architecture]
    make_tiny_model(folder, model_type, **(fields | changes))
    if dtype != torch.float32:
        load_plain(folder).to(dtype).save_pretrained(folder)
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def make_uneven_model(folder, architecture="llama", *, dtype=torch.float32, **changes):
    """Norms of all ones and biases of all zeros would hide a tensor that is put in another's place."""
    model = load_plain(make_model(folder, architecture, **changes)).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    model.to(dtype).save_pretrained(folder)
    return folder
