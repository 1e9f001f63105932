"""A mixture of experts in which a token's result does not depend on the other tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from miles_plugin_true_on_policy import operations


class _InvariantRouting(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear:
            return operations.linear(*args)
        if function is Tensor.sum and kwargs == {"dim": -1, "keepdim": True}:
            return _in_order(args[0].split(1, -1))
        return function(*args, **kwargs or {})


def route(forward: Callable[[Tensor], Any], states: Tensor) -> Any:
    with _InvariantRouting():
        return forward(states)


def run_experts(experts: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    order, count = chosen.flatten().argsort(stable=True), chosen.shape[1]
    sizes = chosen.flatten().bincount(minlength=len(experts.down_proj)).tolist()
    outputs = []
    parts = states.index_select(0, order // count).split(sizes)
    for rows, first, second in zip(parts, experts.gate_up_proj.unbind(), experts.down_proj.unbind(), strict=True):
        if len(rows):
            gate, up = operations.linear(rows, first).chunk(2, -1)
            outputs.append(operations.linear(operations.silu(gate) * up, second))
    by_token = torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, (-1, count))
    return _in_order((by_token * weights[..., None]).unbind(1)).to(states.dtype)


def _in_order(terms: tuple[Tensor, ...]) -> Tensor:
    """torch's own sum chooses its order by the shape."""
    return sum(terms[1:], terms[0])
