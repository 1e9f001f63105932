"""The provider: it puts the operations into a model, once it has seen that they hold on this machine."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from miles_core import Gap, InputError, MilesError, RunContext, capabilities
from miles_plugin_true_on_policy import experts, operations
from miles_plugin_true_on_policy.reporting import describe_layer, describe_token
from miles_plugin_true_on_policy.self_check import check_invariance

_FAMILIES = (
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "olmoe",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)


class InvariantNumerics:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._was_deterministic = torch.are_deterministic_algorithms_enabled()

    def adapt(self, module: Any, device: torch.device, dtype: torch.dtype) -> None:
        architecture = module.config
        if architecture.model_type not in _FAMILIES or architecture.hidden_act != "silu":
            raise InputError(
                f"true_on_policy has the operations of {', '.join(_FAMILIES)} models with SiLU, and "
                f"{architecture.name_or_path} is a {architecture.model_type} model, or has another activation."
            )
        check_invariance(module, device, dtype)
        if device.type == "cuda":
            # Only for gradient passes: in that mode, a write to the engine's cache would copy all of it.
            module.base_model.register_forward_pre_hook(
                lambda *_: torch.use_deterministic_algorithms(torch.is_grad_enabled())
            )
        for name, part in module.named_modules():
            if isinstance(part, torch.nn.Linear):
                part.forward = partial(_linear, part)  # type: ignore[method-assign]
            elif type(part).__name__.endswith("RMSNorm"):
                part.forward = partial(_norm, part)
            elif name.endswith((".act_fn", ".activation_fn")):
                part.forward = operations.silu
            elif name.endswith(".experts"):
                part.forward = partial(experts.run_experts, part)
            elif type(part).__name__.endswith("TopKRouter"):
                part.forward = partial(experts.route, part.forward)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, scale: float) -> Tensor:
        return operations.attention(query, key, value, positions, scale)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return operations.log_softmax(logits)

    def close(self) -> None:
        if torch.are_deterministic_algorithms_enabled() != self._was_deterministic:
            torch.use_deterministic_algorithms(self._was_deterministic)


class ExactNumerics(InvariantNumerics, capabilities.GapWatching):
    async def on_gap(self, gap: Gap) -> None:
        text = self._context.model.tokenizer.decode(gap.sequence.response_ids[gap.place])
        raise MilesError(f"{describe_token(gap, text)} {await describe_layer(gap)}")


def _linear(layer: Any, states: Tensor) -> Tensor:
    output = operations.linear(states, layer.weight)
    return output if layer.bias is None else output + layer.bias


def _norm(layer: Any, states: Tensor) -> Tensor:
    scaled: Tensor = layer.weight * operations.normalise(states, layer.variance_epsilon)
    return scaled
