"""Small checkpoints of current model families, with random weights and the test kit's tokenizer."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from miles_core import model_class
from miles_core.testing.tiny import BOS, EOS, make_tokenizer

IDS = dict(eos_token_id=EOS, bos_token_id=BOS, pad_token_id=0)
BASE = IDS | dict(
    vocab_size=320, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=1024, initializer_range=0.1,
)  # fmt: skip
HEAD = dict(head_dim=16)
MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
ROUTED = dict(
    n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, n_shared_experts=1, first_k_dense_replace=1,
    n_group=1, topk_group=1,
)  # fmt: skip
DELTA = dict(
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=16,
    layer_types=["linear_attention"] * 3 + ["full_attention"], head_dim=16,
)  # fmt: skip
WINDOW = dict(sliding_window=16, layer_types=["sliding_attention", "full_attention"] * 2)  # shorter than a sequence
MROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2], mrope_interleaved=True))
MROPE_35 = dict(rope_parameters={**MROPE["rope_parameters"], "partial_rotary_factor": 1.0})
QWEN_VISION = dict(
    depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64, num_position_embeddings=16
)
QWEN_IDS = dict(image_token_id=300, video_token_id=301, vision_start_token_id=302, vision_end_token_id=303)

TEXT = {
    "qwen3": ("qwen3", HEAD),
    "qwen3_moe": ("qwen3_moe", HEAD | MOE),
    "qwen3_next": ("qwen3_next", MOE | DELTA | dict(shared_expert_intermediate_size=32)),
    "qwen3_5_text": ("qwen3_5_text", DELTA | MROPE_35),
    "gemma2": ("gemma2", HEAD | WINDOW | dict(query_pre_attn_scalar=16)),
    "gemma3_text": ("gemma3_text", HEAD | WINDOW | dict(query_pre_attn_scalar=16)),
    "gpt_oss": ("gpt_oss", HEAD | WINDOW | dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64, max_position_embeddings=131072)),
    "glm4_moe": ("glm4_moe", HEAD | ROUTED),
    "deepseek_v3": ("deepseek_v3", ROUTED | dict(num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16)),
    "mixtral": ("mixtral", dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=32)),
    "olmoe": ("olmoe", dict(num_key_value_heads=4, num_experts=4, num_experts_per_tok=2, intermediate_size=32)),
    "phi3": ("phi3", dict(original_max_position_embeddings=1024)),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", WINDOW),
    "smollm3": ("smollm3", {}),
    "granite": ("granite", dict(logits_scaling=4.0, embedding_multiplier=12.0, residual_multiplier=0.22, attention_multiplier=0.1)),
    "granite4_hybrid": ("granitemoehybrid", dict(layer_types=["mamba", "attention"] * 2, mamba_n_heads=8, mamba_d_state=16, mamba_chunk_size=32, num_local_experts=4, num_experts_per_tok=2, shared_intermediate_size=64, intermediate_size=32)),
    "lfm2": ("lfm2", dict(layer_types=["conv", "full_attention"] * 2)),
}  # fmt: skip
VISION = {  # Qwen3.5, and Gemma 3 from 4B up, are published only in this form.
    "qwen3_5_vl": ("qwen3_5", dict(text_config=BASE | DELTA | MROPE_35, vision_config=QWEN_VISION, **QWEN_IDS)),
    "gemma3_vl": ("gemma3", dict(
        text_config=BASE | HEAD | WINDOW, mm_tokens_per_image=4, image_token_index=300, boi_token_index=302, eoi_token_index=303,
        vision_config=dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=14, vision_use_head=False))),
    "qwen3_vl": ("qwen3_vl", dict(text_config=BASE | HEAD | MROPE, vision_config=QWEN_VISION | dict(deepstack_visual_indexes=[0]), **QWEN_IDS)),
    "smolvlm": ("idefics3", dict(
        text_config=BASE | HEAD | dict(model_type="llama"), image_token_id=300, scale_factor=2, pad_token_id=0,
        vision_config=dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8, initializer_range=0.1))),
}  # fmt: skip
VISION_MOE = {
    "qwen3_vl_moe": ("qwen3_vl_moe", VISION["qwen3_vl"][1] | dict(text_config=BASE | HEAD | MROPE | MOE)),
    "qwen3_5_moe_vl": ("qwen3_5_moe", VISION["qwen3_5_vl"][1] | dict(text_config=BASE | DELTA | MROPE_35 | MOE | dict(shared_expert_intermediate_size=32))),
}  # fmt: skip
# Published configs have these, and SGLang needs them.
AS_PUBLISHED = {name: dict(full_attention_interval=4) for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_vl")}
AS_PUBLISHED["gemma2"] = dict(hidden_act="gelu_pytorch_tanh")
YARN = dict(
    rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256, beta_fast=32.0, beta_slow=1.0
)
AS_PUBLISHED["deepseek_v3"] = dict(
    moe_layer_freq=1,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0),
)
AS_PUBLISHED["olmo3"] = dict(rope_parameters=None, rope_theta=5e5)
# These were picked after the fast path was written, and only the benchmark and a few tests use them.
LATER = {
    "cohere2": ("cohere2", HEAD | WINDOW),
    "exaone4": ("exaone4", HEAD | WINDOW),
    "ernie4_5_moe": ("ernie4_5_moe", dict(moe_num_experts=4, moe_k=2, moe_intermediate_size=32, moe_num_shared_experts=1)),
    "minimax_m2": ("minimax_m2", HEAD | dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=32)),
    "falcon_h1": ("falcon_h1", HEAD | dict(mamba_d_ssm=128, mamba_n_heads=8, mamba_d_head=16, mamba_d_state=16, mamba_chunk_size=32)),
}  # fmt: skip
WIDENED = ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size",
           "shared_intermediate_size", "out_hidden_size")  # fmt: skip


FAMILIES = TEXT | VISION
# The tests hold each family to these lists, and docs/generate.py makes the table of models from them.
MIXTURES = [name for name, (_, settings) in TEXT.items() if "num_experts_per_tok" in settings]
EXACT = ["qwen3", "qwen3_moe", "mixtral", "olmoe", "phi3", "olmo2", "smollm3", "granite"]
ON_MEGATRON = ["qwen3", "qwen3_moe"]
ON_SGLANG = dict.fromkeys(TEXT, "Trains") | dict.fromkeys(["smollm3", "smolvlm"], "No model")
ON_SGLANG |= {"qwen3_vl": "Trains", "qwen3_5_vl": "Loads", "gemma3_vl": "Text only"}
ON_SGLANG |= dict.fromkeys(["gpt_oss", "deepseek_v3", "qwen3_next", "qwen3_5_text", "granite4_hybrid", "lfm2"], "Loads")


def _widened(settings):
    return {
        key: _widened(value) if isinstance(value, dict) else value * 4 if key in WIDENED else value
        for key, value in settings.items()
    }


def make_family(folder, name, *, wide=False, **changes):
    """A wide one has a hidden size of 256 and is as transformers initialises it.

    In the others, norms of all ones and biases of all zeros would hide a tensor that is put in another's place.
    """
    model_type, own = (FAMILIES | LATER | VISION_MOE)[name]
    settings = (own if "text_config" in own else BASE | own) | changes
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_widened(settings) if wide else settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(config).from_config(config).requires_grad_(False)
        for tensor in () if wide else model.state_dict().values():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += 0.1 * torch.randn(tensor.shape)
        if name == "gemma3_vl":
            # transformers starts it at zero, which would make all images alike.
            model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.1)
    model.generation_config = transformers.GenerationConfig(**IDS)
    model.save_pretrained(folder)
    if name == "gemma3_vl":
        named = load_file(file := folder / "model.safetensors").items()
        as_published = {key.replace("vision_tower.", "vision_tower.vision_model."): own.clone() for key, own in named}
        save_file(as_published, file, {"format": "pt"})
    stored = json.loads((folder / "config.json").read_text())
    stored.get("text_config", stored).update({} if wide else AS_PUBLISHED.get(name, {}))
    (folder / "config.json").write_text(json.dumps(stored))
    make_tokenizer().save_pretrained(folder)
    return folder


def load_family(folder, dtype=torch.float32):
    """Plain transformers, with the attention that leaves nothing out."""
    config = transformers.AutoConfig.from_pretrained(folder)
    return model_class(config).from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def some_for_ci(names):
    """One of each kind of layer is in `make test-all`, and the others are left to `make acceptance`."""
    kinds = ("qwen3_moe", "qwen3_next", "gemma2", "gpt_oss", "deepseek_v3", "granite4_hybrid", "qwen3_vl", "gemma3_vl")
    return [name if name in kinds else pytest.param(name, marks=pytest.mark.acceptance) for name in names]


def some_for_make_test(names, *quick):
    """The others are left to `make test-all`."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.integration) for name in names]
