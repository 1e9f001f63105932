"""Recording the experts that a model's routers choose, and making them choose recorded ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from miles_bundled_torch.routes import RoutingTally


class _Choosing(TorchFunctionMode):
    """It answers a router's top-k over all experts with the given ones and their live scores.

    The router's own softmax, bias and scaling then apply to them, and it keeps its gradient.
    """

    def __init__(self, experts: Tensor, width: int) -> None:
        super().__init__()
        self._experts, self._width, self.own = experts, width, list[Tensor]()
        self._masked: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, wanted = function(*args, **kwargs or {}), self._experts
        if function is Tensor.masked_fill:
            self._masked = result, args[0]
        if function not in (torch.topk, Tensor.topk) or args[0].shape != (len(wanted), self._width):
            return result
        self.own.append(result[1])
        # A router that first chooses groups has masked the others' scores, and a given expert may be among those.
        scores = self._masked[1] if self._masked and self._masked[0] is args[0] else args[0]
        experts = wanted.where(wanted >= 0, result[1])
        return torch.return_types.topk((scores.gather(-1, experts), experts))


@torch.no_grad()
def widths_of(routers: dict[int, Any], architecture: Any) -> dict[int, int]:
    """Return each router's number of experts, or nothing unless all can be replayed. Weights may be on `meta`."""
    widths = {}
    for layer, router in routers.items():
        try:
            logits, _, chosen = router(states := next(router.parameters()).new_zeros(3, architecture.hidden_size))
            with _Choosing(chosen, logits.shape[-1]) as choosing:
                router(states)
        except Exception:
            return {}
        if len(choosing.own) != 1 or chosen.is_floating_point():
            return {}
        widths[layer] = logits.shape[-1]
    return widths


class Routers:
    """Routes are [tokens, layers, experts per token]. A dense layer's are zero, and -1 leaves the choice free."""

    def __init__(self, routers: dict[int, Any], architecture: Any) -> None:
        self._layers, self._widths = getattr(architecture, "num_hidden_layers", 0), widths_of(routers, architecture)
        self.replayed: Tensor | None = None
        """While it is set, the routers follow it. It must stay until the backward pass has recomputed them."""
        self._chosen, self._own = dict[int, Tensor](), dict[int, Tensor]()
        for layer in self._widths:
            routers[layer].forward = partial(self._route, layer, routers[layer].forward)

    def __bool__(self) -> bool:
        return bool(self._widths)

    def _route(self, layer: int, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self.replayed is None:
            result = forward(*arguments, **keywords)
            self._own[layer] = result[2]
        else:
            with _Choosing(self.replayed[:, layer], self._widths[layer]) as choosing:
                result = forward(*arguments, **keywords)
            (self._own[layer],) = choosing.own
        self._chosen[layer] = result[2]
        return result

    def routes(self) -> Tensor:
        """Return those of the last pass."""
        dense = torch.zeros_like(next(iter(self._chosen.values())))
        return torch.stack([self._chosen.get(layer, dense) for layer in range(self._layers)], 1).short()

    def count(self, tally: RoutingTally, rows: Tensor) -> None:
        """Add these tokens of the last pass."""
        for layer, width in self._widths.items():
            tally.add(layer, width, self._chosen[layer][rows], self._own[layer][rows])
