"""LoRA adapters as SGLang takes them. It ignores the factors of a layer that it does not adapt, without a word."""

import base64
import hashlib
import pickle
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from miles_core import Config
from miles_plugin_sglang.layout import Layout

_ATTENTION = ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj")
_FEED_FORWARD = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")
# SGLang joins each of these into one layer, and needs factors for all of its parts.
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_TOWERS = {"visual", "vision_tower", "vision_model", "multi_modal_projector"}
_A, _B = ".lora_A.weight", ".lora_B.weight"


def _kind(name: str) -> str:
    """Return the last part of the name of a tensor's layer."""
    return name.removesuffix(_A).removesuffix(_B).removesuffix(".weight").rpartition(".")[2]


def _is_of_the_tower(name: str) -> bool:
    return not _TOWERS.isdisjoint(name.split("."))


def _joined(kind: str) -> str:
    return next((whole for whole, parts in _JOINED.items() if kind in parts), kind)


def adaptable(layout: Layout) -> list[str]:
    """Return the kinds of layer that a server adapts. Beside experts it would take feed-forward factors for theirs."""
    has_experts = any(".experts." in name for name in layout.shapes)
    found = {_kind(name) for name in layout.shapes if not _is_of_the_tower(name)}
    return [kind for kind in (*_ATTENTION, *(() if has_experts else _FEED_FORWARD)) if kind in found]


def server_options(config: Config, layout: Layout) -> dict[str, object]:
    if not (config.lora.rank and (kinds := adaptable(layout))):
        return {}
    return {
        "enable-lora": True,
        "max-lora-rank": config.lora.rank,
        "lora-target-modules": kinds,
        "max-loras-per-batch": 1,
    }


def what_stops(adapter: Mapping[str, Tensor], layout: Layout, rank: int, kinds: Collection[str]) -> str | None:
    """Say why a server with adapters of up to that rank, on those kinds of layer, cannot apply this one."""
    if any(map(_is_of_the_tower, adapter)):
        # It would take the factors of a tower's q_proj for those of the language layer with that number.
        return "SGLang does not adapt a vision tower. Leave out --vision-train-tower."
    possible = adaptable(layout)
    if odd := [name for name in adapter if not name.endswith((_A, _B)) or _kind(name) not in possible]:
        advice = f" Use --target-modules {','.join(possible)}." if possible else ""
        return f"SGLang does not adapt this model's {_kind(odd[0])}.{advice}"
    served = set(map(_joined, kinds))
    if _rank(adapter) > rank or not ("all" in served or served.issuperset(_joined(_kind(name)) for name in adapter)):
        options = f"--max-lora-rank {_rank(adapter)} --lora-target-modules {' '.join(possible)}"
        return f"Start the SGLang servers with --enable-lora {options}."
    return None


def _rank(adapter: Mapping[str, Tensor]) -> int:
    return max(len(factor) for name, factor in adapter.items() if name.endswith(_A))


def load_request(name: str, adapter: Mapping[str, Tensor], layout: Layout) -> dict[str, Any]:
    """Return the body of /load_lora_adapter_from_tensors for one rank. The server checks each factor's digest."""
    rank, factors = _rank(adapter), {}
    zeros = next(iter(adapter.values())).new_zeros
    for layer in _with_siblings(own.removesuffix(_A) for own in adapter if own.endswith(_A)):
        if layer + _A in adapter:
            down, up = adapter[layer + _A], adapter[layer + _B]
        else:
            outputs, inputs = layout.shapes[f"{layer}.weight"]
            down, up = zeros(0, inputs), zeros(outputs, 0)
        factors[f"base_model.model.{layer}{_A}"] = pad(down, (0, 0, 0, rank - len(down)))
        factors[f"base_model.model.{layer}{_B}"] = pad(up, (0, rank - len(down)))
    kinds = sorted(set(map(_kind, factors)))
    return {
        "lora_name": name,
        "config_dict": {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": kinds},
        "serialized_named_tensors": [base64.b64encode(pickle.dumps(factors)).decode()],
        "expected_checksums": {
            key: hashlib.sha256(factor.flatten().view(torch.uint8).numpy().data).hexdigest()
            for key, factor in factors.items()
        },
    }


def _with_siblings(layers: Iterable[str]) -> list[str]:
    found = set()
    for parent, _, kind in (layer.rpartition(".") for layer in layers):
        siblings = next((parts for parts in _JOINED.values() if kind in parts), (kind,))
        found |= {f"{parent}.{sibling}" for sibling in siblings}
    return sorted(found)
