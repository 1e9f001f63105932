"""What makes a frozen model, as it is loaded, an actor, a critic, a reference or a teacher."""

from typing import Any

import torch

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
        # Text never reaches a vision tower, which weight decay would only wear away.
        has_towers = module.config.get_text_config() is not module.config
        for part in (backbone, module.get_output_embeddings()) if has_towers else (module,):
            part.requires_grad_(True)
        return
    # Only now, as peft takes seconds to import.
    from miles_bundled_torch import lora

    lora.add_adapter(module, backbone, config, adapter)
