"""Low-rank adapters, through peft."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from miles_bundled_vision import vision_settings
from safetensors.torch import load_file, save_file
from torch import Tensor

from miles_bundled_torch.optimizer import in_text_only_class
from miles_core import Config, InputError, derive_seed

_NAME, _PREFIX = "default", "base_model.model."
# Mamba's mixers read these layers' weights without calling them.
_WITH_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_READ_DIRECTLY = (".out_proj", ".dt_proj")


def add_adapter(module: Any, backbone: Any, config: Config, start: str | None) -> None:
    """Add the adapter in place, and leave only that to train."""
    settings = config.lora
    names = [name.strip() for entry in settings.target_modules for name in entry.split(",") if name.strip()]
    lora = (
        _read_config(start)
        if start
        else peft.LoraConfig(task_type="CAUSAL_LM", r=settings.rank, lora_alpha=settings.alpha)
    )
    if (lora.r, lora.lora_alpha) != (settings.rank, settings.alpha):
        raise InputError(f"The adapter {start} needs --lora-rank {lora.r} --lora-alpha {lora.lora_alpha}.")
    if lora.init_lora_weights not in (True, False):
        raise InputError(f"The adapter {start} changes its base model ({lora.init_lora_weights}). Convert it to LoRA.")
    if lora.layer_replication:
        raise InputError(f"The adapter {start} adds layers to its base model (layer_replication), so it is not merged.")
    if names or not start:
        with_tower = vision_settings(config).train_tower
        is_all = names in ([], ["all-linear"])
        lora.target_modules = _all_linear(module.base_model if with_tower else backbone) if is_all else set(names)
        if module.config.get_text_config() is not module.config and not with_tower:
            # The vision tower's layers may have the same names.
            inside = next(name for name, part in module.named_modules() if part is backbone)
            lora.exclude_modules = rf"(?!{re.escape(inside)}\.|lm_head$).*"
    # Seeded, since all ranks must start from the same adapter.
    with torch.random.fork_rng(devices=[]), _reading(start):
        torch.manual_seed(derive_seed(config.run.seed, "adapter"))
        wrapped = peft.get_peft_model(module, lora)
    layers = adapted_layers(module)
    for name in set(names) - {"all-linear"}:
        if not any(f".{layer}".endswith(f".{name}") for layer in layers):
            raise InputError(f"--target-modules {name} is not a linear layer of the model {config.model.path}.")
    plain = {f"{layer}.lora_{part}.{_NAME}.weight" for layer in layers for part in "AB"}
    others = [name for name, parameter in module.named_parameters() if parameter.requires_grad and name not in plain]
    if others := others + [name for name, layer in layers.items() if layer.lora_variant]:
        cause = f"Merge the adapter {start} into its base model, and train that" if start else "See --target-modules"
        raise InputError(f"Only plain LoRA on linear layers can be trained, and {others[0]} is not. {cause}.")
    _refuse_tied(module, layers)
    if start:
        # peft stores the embedding and the head with an adapter that adapts them, or that came with new tokens.
        module.stored_with_adapter = {name.removeprefix(_PREFIX) for name in _load_weights(wrapped, start)}


def _all_linear(backbone: Any) -> str | set[str]:
    """Name each layer with its parent where peft would adapt stacked experts and routers too, or would refuse one."""
    is_mamba = backbone.config.model_type in _WITH_MAMBA
    if not (is_mamba or any(own.ndim == 3 and ".experts." in name for name, own in backbone.named_parameters())):
        return "all-linear"
    layers = (name for name, part in backbone.named_modules() if isinstance(part, torch.nn.Linear))
    return {re.sub(r"^.*\.\d+\.", "", name) for name in layers if not (is_mamba and name.endswith(_READ_DIRECTLY))}


def merge_adapter(module: Any, path: str) -> None:
    """Merge the adapter into a frozen model, in place."""
    lora = _read_config(path)
    with torch.random.fork_rng(devices=[]), _reading(path):
        wrapped = peft.get_peft_model(module, lora)
    _refuse_tied(module, adapted_layers(module))
    _load_weights(wrapped, path)
    with _reading(path):
        wrapped.merge_and_unload().requires_grad_(False)


@contextmanager
def _reading(path: str | None) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # Of GPT-2's transposed layers, which it sees to by itself.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            yield
    except MemoryError:
        raise
    except Exception as error:
        subject = f"load the adapter {path}" if path else "adapt --target-modules"
        raise InputError(f"Cannot {subject}: {str(error)[:400]}") from error


def _read_config(path: str) -> Any:
    if Path(path).is_dir() and not (Path(path) / "adapter_config.json").is_file():
        hint = next((f" Try {found.parent}." for found in Path(path).glob("**/adapter_config.json")), "")
        raise InputError(f"The adapter folder {path} has no adapter_config.json.{hint}")
    with _reading(path):
        lora = peft.PeftConfig.from_pretrained(path)
    if not isinstance(lora, peft.LoraConfig):
        raise InputError(f"The adapter {path} is not LoRA, but {type(lora).__name__.removesuffix('Config')}.")
    if lora.task_type not in (None, "CAUSAL_LM"):
        raise InputError(f"The adapter {path} is for the task {lora.task_type}, not for a causal language model.")
    if lora.init_lora_weights in ("gaussian", "eva", "orthogonal"):
        # These left the base model as it was, and what they drew is replaced by the adapter's weights.
        lora.init_lora_weights = True
    lora.inference_mode, lora.base_model_name_or_path = False, None
    return lora


def _load_weights(wrapped: Any, path: str) -> list[str]:
    """Load strictly, as peft only warns of weights that are missing or left over, and return their names."""
    with _reading(path):
        weights = peft.utils.load_peft_weights(path, device="cpu")
        # An adapter may have been made for the text-only class of a vision model.
        own = {
            in_text_only_class(name): name
            for name in peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        }
        weights = {own.get(name, name): tensor for name, tensor in weights.items()}
        report = peft.set_peft_model_state_dict(wrapped, weights)
    trained = {name for name, parameter in wrapped.named_parameters() if parameter.requires_grad}
    if odd := sorted({*report.unexpected_keys, *trained.intersection(report.missing_keys)}):
        raise InputError(f"The adapter {path} does not fit the model and its adapted layers: see {odd[0]}.")
    return list(weights)


def _refuse_tied(module: Any, layers: Mapping[str, Any]) -> None:
    embedding = module.get_input_embeddings().weight
    for name in (name for name, layer in layers.items() if layer.base_layer.weight is embedding):
        raise InputError(f"{name} is tied to the embedding, so an adapter on it cannot be merged.")


def adapted_layers(module: Any) -> dict[str, Any]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, peft.tuners.lora.Linear)}


def keep_start(module: Any) -> None:
    """Copy the adapter as it is, to stay on when the trained one is `switched_off`."""
    for layer in adapted_layers(module).values():
        layer.register_buffer("start_A", layer.lora_A[_NAME].weight.detach().clone(), persistent=False)
        layer.register_buffer("start_B", layer.lora_B[_NAME].weight.detach().clone(), persistent=False)


@contextmanager
def switched_off(module: Any) -> Iterator[None]:
    """Switch the adapter off by its scale, since peft's own switch changes `requires_grad`, which FSDP2 reads once."""
    with ExitStack() as afterwards:
        for layer in adapted_layers(module).values():
            afterwards.callback(layer.scaling.update, dict(layer.scaling))
            if hasattr(layer, "start_A"):
                afterwards.enter_context(layer.register_forward_hook(partial(_add_start, layer.scaling[_NAME])))
            layer.scaling[_NAME] = 0.0
        yield


def _add_start(scale: float, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Add the starting adapter in the type that the trained one computes in, so that they agree until that changes."""
    states, dtype = inputs[0], layer.lora_A[_NAME].weight.dtype
    for factor in (layer.start_A, layer.start_B):
        states = torch.nn.functional.linear(states.to(dtype), factor.to(dtype))
    return (output + states * scale).to(output.dtype)


def merged(module: Any, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the plain model's weights, from the adapted one's in their own order. Merged ones are float32."""
    layers, held = adapted_layers(module), list[Tensor]()
    for name, weight in weights:
        owner = name.partition(".base_layer.")[0].partition(".lora_")[0]
        if owner not in layers or name.endswith(".bias"):
            yield name.replace(".base_layer.", "."), weight
            continue
        # The factors' masters may be on the host.
        held.append(weight.to(held[0].device if held else weight.device, torch.float32))
        if len(held) == 3:
            (base, down, up), layer, held = held, layers[owner], []
            factors = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
            yield f"{owner}.weight", torch.addmm(base, *factors, alpha=layer.scaling[_NAME])


def is_in_adapter(module: Any, name: str) -> bool:
    return ".lora_" in name or name in getattr(module, "stored_with_adapter", ())


def as_published(module: Any, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the adapter's weights as engines take them, with the scale in B."""
    layers = adapted_layers(module)
    for name, weight in weights:
        layer, is_up, _ = name.partition(".lora_B.")
        scaled = weight.float() * layers[layer].scaling[_NAME] if is_up else weight
        yield name.replace(f".{_NAME}.", ".").replace(".base_layer.", "."), scaled


def published_factors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the same from an exported adapter."""
    lora = _read_config(str(folder))
    for name, weight in load_file(folder / "adapter_model.safetensors").items():
        layer, is_up, _ = (name := name.removeprefix(_PREFIX)).partition(".lora_B.")
        alpha = lora.alpha_pattern.get(peft.utils.other.get_pattern_key(lora.alpha_pattern, layer), lora.lora_alpha)
        if ".lora_" in name:
            rank = weight.shape[1] ** (0.5 if lora.use_rslora else 1)
            yield name, weight.float() * (alpha / rank) if is_up else weight


def write_adapter(folder: Path, module: Any, weights: Mapping[str, Tensor]) -> None:
    """Write the adapter's part of the module's weights, as `PeftModel.from_pretrained` reads it."""
    module.peft_config[_NAME].save_pretrained(folder)
    named = {_PREFIX + name.replace(f".{_NAME}.", "."): own.contiguous() for name, own in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
