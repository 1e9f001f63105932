"""What makes a frozen model, as it is loaded, an actor, a critic, a reference or a teacher."""

from typing import Any

import torch
from miles_bundled_vision import vision_settings

from miles_bundled_torch.tower import tower_parameters
from miles_core import Config, InputError


def as_actor(config: Config, module: Any, backbone: Any) -> None:
    _make_trainable(config, module, backbone, config.lora.adapter_path)
    if config.lora.adapter_is_model and config.ref.mode is None and config.ref.load is None:
        from miles_bundled_torch import lora

        lora.keep_start(module)


def as_critic(config: Config, module: Any, backbone: Any) -> None:
    """Its head has one output, which starts at 0."""
    if (head := module.get_output_embeddings()) is None:
        raise InputError(f"{type(module).__name__} has no output layer to replace with a critic's.")
    width = head.weight.shape[1]
    is_the_actors = config.lora.adapter_is_model and config.critic.load is None
    _make_trainable(config, module, backbone, config.lora.adapter_path if is_the_actors else None)
    head = torch.nn.utils.skip_init(torch.nn.Linear, width, 1, dtype=torch.float32)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    module.set_output_embeddings(head)


def as_frozen(adapter: str | None, module: Any, backbone: Any) -> None:
    if adapter is not None:
        from miles_bundled_torch import lora

        lora.merge_adapter(module, adapter)


def _make_trainable(config: Config, module: Any, backbone: Any, adapter: str | None) -> None:
    if not config.lora.rank:
        module.requires_grad_(True)
        for parameter in () if vision_settings(config).train_tower else tower_parameters(module, backbone):
            parameter.requires_grad_(False)
        return
    # Only now, as peft takes seconds to import.
    from miles_bundled_torch import lora

    lora.add_adapter(module, backbone, config, adapter)
    if vision_settings(config).train_tower and not any(own.requires_grad for own in tower_parameters(module, backbone)):
        cause = f"the adapter {adapter} has none" if adapter else "--target-modules names none"
        raise InputError(f"--vision-train-tower needs adapters on layers of the vision tower, but {cause}.")
