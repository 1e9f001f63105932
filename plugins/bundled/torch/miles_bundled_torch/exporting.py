"""The trained model as others know it: without adapters' layers, and as a Hugging Face folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor


def _has_adapter(module: Any) -> bool:
    return bool(getattr(module, "peft_config", None))


def adapter_scales(module: Any) -> dict[str, dict[str, float]]:
    from miles_bundled_torch.lora import adapted_layers

    return {name: layer.scaling for name, layer in adapted_layers(module).items()}


def plain_weights(module: Any, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    if not _has_adapter(module):
        return weights
    from miles_bundled_torch.lora import merged

    return merged(module, weights)


def write_model(folder: Path, module: Any, weights: dict[str, Tensor]) -> None:
    """Write float32, since most of an update at a small learning rate is below bfloat16's resolution."""
    plain = {name: weight.float() for name, weight in plain_weights(module, iter(weights.items()))}
    buffers = dict(module.named_buffers())
    kept = {name: buffers[name].cpu() for name in module.state_dict().keys() & buffers.keys()}
    module.save_pretrained(folder, state_dict=plain | kept)
    # The module has a blank one. The slot `model` copies the original.
    (folder / "generation_config.json").unlink(missing_ok=True)
    if _has_adapter(module):
        from miles_bundled_torch.lora import write_adapter

        write_adapter(folder / "adapter", module, weights)
