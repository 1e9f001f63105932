"""The engine's weights as others send them: under a checkpoint's names, or as an adapter."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

from miles_bundled_torch.checkpoint_form import Destinations
from miles_bundled_torch.models import CausalModel, digests, stored_buffers
from miles_core import MilesError

_FACTORS = (".lora_A.weight", ".lora_B.weight")


class EngineWeights:
    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._adapters: dict[str, dict[str, Tensor]] = {}
        """For each adapted layer, it holds the two factors."""
        self._expected: dict[str, bytes] | None = None

    @cached_property
    def _destinations(self) -> Destinations:
        module = self._model.module
        own = dict(module.named_parameters(remove_duplicate=False)) | stored_buffers(module)
        return Destinations({name: tensor.detach() for name, tensor in own.items()}, self._model.in_checkpoint_form)

    @cached_property
    def _layers(self) -> dict[str, torch.nn.Module]:
        named = self._model.module.named_modules()
        return {self._model.checkpoint_name(name): part for name, part in named if _could_be_adapted(part)}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Change nothing unless every tensor has its place."""
        for name, tensor in tensors.items():
            if not self._has_place(name, tensor):
                raise MilesError(f"The engine has no weight {name} of the shape {tuple(tensor.shape)}.")
        for name, tensor in tensors.items():
            if name.endswith(_FACTORS):
                self._set_factor(name, tensor.detach())
            else:
                self._destinations.write(name, tensor.detach())

    def _has_place(self, name: str, tensor: Tensor) -> bool:
        if name.endswith(_FACTORS):
            return name.rsplit(".", 2)[0] in self._layers
        return self._destinations.shapes.get(name) == tensor.shape

    def _set_factor(self, name: str, tensor: Tensor) -> None:
        layer, factor, _ = name.rsplit(".", 2)
        if layer not in self._adapters:
            self._layers[layer].register_forward_hook(partial(_add_adapter, self._adapters.setdefault(layer, {})))
        if (own := self._adapters[layer].get(factor)) is None:
            self._adapters[layer][factor] = tensor.to(self._model.device, self._model.dtype, copy=True)
        else:
            # In place, since a recorded graph holds its address.
            own.copy_(tensor)

    def begin_check(self, folder: Path, only_adapter: bool) -> None:
        model = self._model
        if only_adapter:
            from miles_bundled_torch.lora import published_factors

            factors = published_factors(folder / "adapter")
            self._expected = digests((model.checkpoint_name(name), own.to(model.dtype)) for name, own in factors)
            self._factors_are_checked = True
            return
        self._factors_are_checked = False
        self._expected = digests(model.family.load(str(folder), model.dtype).named_parameters())
        for parameter in model.module.parameters():
            parameter.fill_(math.nan)

    def end_check(self) -> list[str]:
        if self._expected is None:
            raise MilesError("its process was replaced while its weights were being checked.")
        factors = ((f"{layer}.{name}.weight", own[name]) for layer, own in self._adapters.items() for name in own)
        found = digests(factors if self._factors_are_checked else self._model.module.named_parameters())
        return [name for name in found | self._expected if found.get(name) != self._expected.get(name)]


def _could_be_adapted(part: torch.nn.Module) -> bool:
    return getattr(getattr(part, "weight", None), "ndim", 0) == 2


def _add_adapter(factors: dict[str, Tensor], _: object, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + linear(linear(inputs[0].to(factors["lora_A"].dtype), factors["lora_A"]), factors["lora_B"])
