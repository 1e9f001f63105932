"""A PEFT adapter that is given in place of a model stands for its base model and the settings that apply it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core.config.request import Request
from miles_core.config.schema import Config
from miles_core.types.errors import InputError, describe

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_KEYS = {
    "model.path": "lora.adapter_path",
    "ref.load": "ref.lora_adapter_path",
    "teacher.load": "teacher.lora_adapter_path",
}
# A merge adds exactly the adapter's update, but bfloat16 rounds much of a small one away.
_LEAST_COSINE_OF_A_MERGE = 0.3


@dataclass(frozen=True)
class _Adapter:
    path: str
    base: str
    """As the adapter names it."""
    revision: str | None
    rank: int
    alpha: float


def is_hub_name(path: str) -> bool:
    return not Path(path).exists() and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path))


def with_adapters_resolved(values: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """Return the values, with each adapter that stands for a model replaced. It asks no hub: see `fetch_adapters`."""
    values = dict(values)
    given = {key for key in values if key in request.values and request.values[key] is not request.saved.get(key)}
    if "model.path" in given and "run.load" not in values and _is_saved_adapter(values, given):
        # The adapter came with the model that is being replaced.
        del values["lora.adapter_path"], values["lora.adapter_is_model"]
    for key, adapter_key in _ADAPTER_KEYS.items():
        if (path := values.get(key)) is None:
            continue
        # A saved adapter gives way to one that comes with a new model.
        has_adapter = adapter_key in (given if key in given else values)
        if (has_adapter and _holds_model(path)) or (adapter := _read(path)) is None:
            continue
        is_merged = _holds_model(path) and _is_merged(adapter)
        # A run that resumes may have lost the base model that showed the merge.
        if is_merged is None and (key in given or "run.load" not in values):
            raise InputError(
                f"{path} holds both a model and an adapter. They cannot be matched with the adapter's base model "
                f"{adapter.base!r}, so the adapter may be merged already. If it is, remove the adapter_* files. "
                f"If not, give the folder {_remedy(adapter)}."
            )
        if is_merged is not False:
            continue
        base = path if _holds_model(path) else _base_of(adapter)
        if has_adapter and values[adapter_key] != path:
            raise InputError(f"{path} is an adapter, and {adapter_key} names a second one. Merge one of them first.")
        logger.info("{} is taken as an adapter on the model {}.", path, base)
        values |= {key: base, adapter_key: path}
        if key == "model.path":
            values |= _lora_settings(adapter, {name: values[name] for name in given})
    _refuse_misread(values, given)
    return values


def fetch_adapters(config: Config) -> bool:
    """Download the configs of the hub names that are adapters. If there were any, the request resolves otherwise."""
    fetched = False
    for name in (config.model.path, config.ref.load, config.teacher.load):
        if name and is_hub_name(name):
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            # Loading the model says what is wrong with a name or with the connection.
            with suppress(Exception):
                if try_to_load_from_cache(name, ADAPTER_CONFIG) is None:
                    fetched |= bool(hf_hub_download(name, ADAPTER_CONFIG))
    return fetched


def _is_saved_adapter(values: Mapping[str, Any], given: set[str]) -> bool:
    return bool(values.get("lora.adapter_is_model")) and "lora.adapter_path" in values.keys() - given


def _lora_settings(adapter: _Adapter, given: Mapping[str, Any]) -> dict[str, Any]:
    shape = {"lora.rank": adapter.rank, "lora.alpha": adapter.alpha}
    for key in (key for key, value in shape.items() if given.get(key, value) != value):
        raise InputError(
            f"--hf-checkpoint {adapter.path} is an adapter of rank {adapter.rank} and alpha {adapter.alpha:g}, but "
            f"{key} is {given[key]:g}. Leave that out to train the adapter on, or give a merged model."
        )
    return shape | {"lora.adapter_is_model": True}


def _refuse_misread(values: Mapping[str, Any], given: set[str]) -> None:
    """A critic is loaded without the adapter in its folder, and a reward model with it."""
    for key, flag, applies_it in (
        ("critic.load", "--critic-load", False),
        ("reward_model.path", "--reward-model", True),
    ):
        adapter = _read(values[key]) if key in given and _holds_model(values[key]) else None
        if adapter and _is_merged(adapter) in (None, applies_it):
            fault = "may be merged already, and would be applied again" if applies_it else "would not be applied"
            raise InputError(f"{flag} {adapter.path} holds an adapter that {fault}. Give a merged model, without it.")


def _file_at_hand(path: str, name: str) -> Path | None:
    """Return the file if it is in the folder, or in the hub's cache."""
    if not is_hub_name(path):
        return Path(path, name) if Path(path, name).is_file() else None
    from huggingface_hub import try_to_load_from_cache

    return Path(found) if isinstance(found := try_to_load_from_cache(path, name), str) else None


def _holds_model(path: str) -> bool:
    """Some trainers write the base model's config.json beside an adapter, so the weights decide."""
    return any(Path(path).glob("model*.safetensors")) or any(Path(path).glob("pytorch_model*.bin"))


def _read(path: str) -> _Adapter | None:
    if (file := _file_at_hand(path, ADAPTER_CONFIG)) is None:
        return None
    try:
        fields = json.loads(file.read_bytes())
        if fields["peft_type"] != "LORA":
            raise InputError(f"The adapter {path} is not LoRA, but {fields['peft_type']}.")
        base = str(fields.get("base_model_name_or_path") or "")
        return _Adapter(path, base, fields.get("revision"), int(fields["r"]), float(fields["lora_alpha"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {describe(error)}") from None


def _remedy(adapter: _Adapter) -> str:
    flags = f"--lora-adapter-path {adapter.path} --lora-rank {adapter.rank} --lora-alpha {adapter.alpha:g}"
    return f"to --hf-checkpoint, with {flags} --lora-adapter-is-model (or as a role, with its --*-lora-adapter-path)"


def _base_of(adapter: _Adapter) -> str:
    path, base, remedy = adapter.path, adapter.base, _remedy(adapter)
    if base and Path(base).is_dir():
        return str(Path(base).absolute())
    if not is_hub_name(base):
        raise InputError(f"The adapter {path} names the base model {base!r}, which is not here. Give that {remedy}.")
    if adapter.revision not in (None, "main"):
        raise InputError(f"The adapter {path} is for revision {adapter.revision} of {base}. Give its folder {remedy}.")
    return base


def _is_merged(adapter: _Adapter) -> bool | None:
    """Say whether it is merged into the weights beside it, going by one layer. None means that this cannot be told."""
    if adapter.base and Path(adapter.base).is_dir() and Path(adapter.base).samefile(adapter.path):
        return False
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if not adapter.base or (base := _file_at_hand(adapter.base, "config.json")) is None:
        return None
    try:
        factors = load_file(Path(adapter.path, "adapter_model.safetensors"))
        layer = min(name.removesuffix(".lora_A.weight") for name in factors if name.endswith(".lora_A.weight"))
        update = factors[f"{layer}.lora_B.weight"].float() @ factors[f"{layer}.lora_A.weight"].float()
        name = f"{layer.removeprefix('base_model.model.')}.weight"
        own, original = _weight(Path(adapter.path), name), _weight(base.parent, name)
    except (OSError, SafetensorError, ValueError, KeyError):
        return None
    if own.shape != original.shape:
        return None
    if own.equal(original.to(own.dtype)):
        return False
    change = (own.float() - original.to(own.dtype).float()).flatten()
    # GPT-2 stores its layers transposed.
    updates = [form.flatten() for form in (update, update.T) if form.shape == own.shape]
    return any(torch.cosine_similarity(change, form, 0) > _LEAST_COSINE_OF_A_MERGE for form in updates) or None


def _weight(folder: Path, name: str) -> Any:
    from safetensors import safe_open

    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            if name in file.keys():  # noqa: SIM118
                return file.get_tensor(name)
    raise KeyError(name)
