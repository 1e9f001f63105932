"""Making Megatron's routers choose recorded experts, and counting what they choose."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megatron.core.transformer.moe.router import TopKRouter
from miles_bundled_torch.routes import RoutingTally
from torch import Tensor


@dataclass
class Routing:
    """It is one micro-batch's, for this rank's tokens.

    It travels with the batch's layout, since a pipeline recomputes a batch after later ones have gone forward.
    """

    routes: Tensor | None
    """They are [tokens, layers, experts per token], and -1 leaves the choice free."""
    is_real: Tensor
    choices: dict[int, tuple[int, Tensor, Tensor]] = field(default_factory=dict)

    def count(self, tally: RoutingTally) -> None:
        for layer, (experts, used, own) in self.choices.items():
            tally.add(layer, experts, used[self.is_real], own[self.is_real])


class _Chooser:
    """Megatron asks it for the top-k. The router's own softmax then applies, and keeps its gradient."""

    routing: Routing

    def __init__(self, layer: int) -> None:
        self._layer = layer

    def before_layer(self, _: Any, __: Any, keywords: dict[str, Any]) -> None:
        self.routing = keywords["packed_seq_params"].routing

    def get_replay_topk(
        self, scores: Tensor, count: int, groups: Any, per_group: Any, own_choice: Callable[..., tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        used = own = own_choice(scores, count, groups, per_group)[1]
        if self.routing.routes is not None:
            recorded = self.routing.routes[:, self._layer].long()
            used = recorded.where(recorded >= 0, own)
        self.routing.choices[self._layer] = scores.shape[1], used, own
        return scores.gather(1, used), used


def watch_routers(gpt: Any) -> None:
    for layer in gpt.decoder.layers:
        for router in (part for part in layer.modules() if isinstance(part, TopKRouter)):
            router.router_replay = _Chooser(layer.layer_number - 1)
            layer.register_forward_pre_hook(router.router_replay.before_layer, with_kwargs=True)
