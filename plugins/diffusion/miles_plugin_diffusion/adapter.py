"""Adding LoRA to a pipeline's transformer."""

from typing import Any

import peft
import torch

from miles_core import Config, InputError, derive_seed
from miles_plugin_diffusion.families.family import Family


def adapted_names(transformer: Any, family: Family, config: Config) -> list[str]:
    """Return the full name of each layer to adapt. The weights may be on `meta`."""
    given = [name.strip() for entry in config.lora.target_modules for name in entry.split(",") if name.strip()]
    linear = [name for name, layer in transformer.named_modules() if isinstance(layer, torch.nn.Linear)]
    if given == ["all-linear"]:
        return [name for name in linear if name != "proj_out"]
    found = {end: {name for name in linear if f".{name}".endswith(f".{end}")} for end in given or family.adapted}
    for end in (end for end in given if not found[end]):
        raise InputError(f"--target-modules {end} is not a linear layer of the transformer of {config.model.path}.")
    return [name for name in linear if any(name in names for names in found.values())]


def add_adapter(transformer: Any, family: Family, config: Config, alpha: float) -> None:
    """Add the adapter in place, with float32 factors, and leave only that to train."""
    # A pattern, since peft takes a listed name for the end of others too.
    layers = "|".join(adapted_names(transformer, family, config))
    lora = peft.LoraConfig(r=config.lora.rank, lora_alpha=alpha, target_modules=layers, init_lora_weights="gaussian")
    # Seeded, since all ranks must start from the same adapter.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(config.run.seed, "adapter"))
        peft.inject_adapter_in_model(lora, transformer)
    for weight in transformer.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
