"""A model whose float32 weights FSDP2 shards over the ranks, by rows."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from miles_bundled_torch.models import CausalModel, Prepare
from miles_core import Numerics, RunContext

T = TypeVar("T")


class _Root(nn.Module):
    """Embeddings and head are whole while its forward runs, however the work reaches them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class ShardedModel(CausalModel):
    def __init__(
        self,
        path: str,
        context: RunContext,
        dtype: torch.dtype,
        numerics: Numerics | None,
        prepare: Prepare,
        all_trained: bool,
    ) -> None:
        self._computes_in = dtype
        # In the files' own type the ranks of a machine share one mapping of them, instead of each having a copy.
        lossless = not all_trained or _is_stored_in_bfloat16(path)
        super().__init__(path, context, dtype if lossless else torch.float32, numerics, prepare=prepare)

    def _place(self) -> None:
        module = self.module
        for buffer in module.buffers():
            buffer.data = buffer.data.to(self.device)
        # A vision tower stays in the root, which every rank gathers, whether or not it has an image.
        layers = [m for m in self.backbone.modules() if _is_a_layer(m, module)]
        inner = {part for layer in layers for part in layer.modules() if part is not layer}
        self._root: Any = _Root(module)
        mesh = init_device_mesh(self.device.type, (torch.distributed.get_world_size(),))
        policy = MixedPrecisionPolicy(self._computes_in, torch.float32, cast_forward_inputs=False)
        placed: set[nn.Module] = set()
        for unit in [*(layer for layer in layers if layer not in inner), self._root]:
            for owner in set(unit.modules()) - placed:
                placed.add(owner)
                for parameter in owner.parameters(recurse=False):
                    dtype = torch.float32 if parameter.requires_grad else parameter.dtype
                    parameter.data = parameter.data.to(self.device, dtype, copy=True)
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=unit is not self._root)
            # The loss is a plain sum over all ranks.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        if also_unused := getattr(self._root, "set_reduce_scatter_unused_params", None):
            # An expert may get no token on one rank.
            also_unused(True)

    def move(self, device: torch.device) -> None:
        self._root.to(device)

    def with_full_weights(self, work: Callable[[], T]) -> T:
        result: T = self._root(partial(self._reaching_the_tower, work))
        if not torch.is_grad_enabled():
            self._root.reshard()
        return result

    def _reaching_the_tower(self, work: Callable[[], Any]) -> Any:
        """Give a trained tower a gradient on a rank with no image too, since all ranks must reduce the same weights."""
        result = work()
        trained = [own for own in self.tower.parameters() if own.requires_grad] if torch.is_grad_enabled() else []
        return result + 0 * sum(own.flatten()[0].float() for own in trained) if trained else result


def _is_a_layer(part: nn.Module, module: Any) -> bool:
    named = type(part).__name__ in (module._no_split_modules or ())
    return named or isinstance(part, transformers.GradientCheckpointingLayer)


def _is_stored_in_bfloat16(path: str) -> bool:
    types = set()
    with suppress(OSError, SafetensorError):
        folder = Path(transformers.utils.cached_file(path, "config.json")).parent
        for name in folder.glob("*.safetensors"):
            with safe_open(name, "pt") as file:
                types |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return types == {"BF16"}


def own_rows(parameter: Any) -> Tensor:
    # Detached again, or its base would keep the GPU's memory after an offload.
    rows: Tensor = parameter.detach().to_local().detach()
    return rows


def row_range(total: int) -> range:
    """This rank's, as `torch.chunk` divides them."""
    each = -(-total // torch.distributed.get_world_size())
    return range(total)[torch.distributed.get_rank() * each :][:each]


def gathered(parameter: Any, dtype: torch.dtype) -> Tensor | None:
    """Return the whole weight on the first rank, on the device that its rows are on."""
    return gather_rows(own_rows(parameter).to(dtype), len(parameter), 0)


def gather_rows(rows: Tensor, total: int, owner: int) -> Tensor | None:
    """Return the whole tensor of `total` rows on that rank."""
    count = torch.distributed.get_world_size()
    padded = rows.new_zeros(-(-total // count), *rows.shape[1:])
    padded[: len(rows)] = rows
    whole = padded.new_empty(count, *padded.shape) if torch.distributed.get_rank() == owner else None
    torch.distributed.gather(padded, None if whole is None else list(whole), dst=owner)
    return None if whole is None else whole.flatten(0, 1)[:total]


def scatter_rows(whole: Tensor | None, rows: Tensor, total: int, owner: int) -> None:
    """Undo `gather_rows`, into each rank's rows."""
    count = torch.distributed.get_world_size()
    padded, shares = rows.new_empty(-(-total // count), *rows.shape[1:]), None
    if whole is not None:
        shares = padded.new_zeros(count, *padded.shape)
        shares.flatten(0, 1)[:total] = whole
    torch.distributed.scatter(padded, None if shares is None else list(shares), src=owner)
    rows.copy_(padded[: len(rows)])
