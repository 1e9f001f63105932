"""The trainer `diffusion_fsdp`: each rank takes a share of the positions, and FSDP2 gives it a share of the weights."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from miles_bundled_torch.optimizer import Optimizer
from miles_bundled_torch.sharded_model import gathered
from miles_bundled_torch.sharded_optimizer import ShardedOptimizer
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from miles_core import TrainingSequence, capabilities
from miles_plugin_diffusion.trainer import DiffusionTrainer, trained_indices

T = TypeVar("T")


class ShardedTrainer(DiffusionTrainer, capabilities.DistributedTrainer):
    distributed = True

    def _placed(self, transformer: Any) -> Any:
        mesh = init_device_mesh(self._device.type, (distributed.get_world_size(),))
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        blocks = [own for own in transformer.modules() if type(own).__name__ in transformer._no_split_modules]
        for unit in (*blocks, transformer):
            # It moves each unit to the device as it shards it, so no device ever holds the whole model.
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            # Each position's share of the loss is fixed, so the ranks' gradients are summed.
            sharded.set_force_sum_reduction_for_comms(True)
            sharded.set_gradient_divide_factor(1.0)
        return transformer

    def _optimizer_of(self, transformer: Any) -> Optimizer:
        return ShardedOptimizer(transformer, self._context)

    def _from_all_ranks(self, own: T) -> list[T]:
        distributed.all_gather_object(gathering := [own] * distributed.get_world_size(), own)
        return gathering

    def _passes(self, model: Any, sequences: list[TrainingSequence]) -> Iterator[dict[int, tuple[Tensor, Tensor]]]:
        indices, count = trained_indices(sequences), distributed.get_world_size()
        by_rank = [self._micro_batches(sequences, indices[rank::count]) for rank in range(count)]
        own = by_rank[distributed.get_rank()]
        for batch in own:
            yield self._forward(model, sequences, batch)
        # Each pass is a collective, so a rank with less to do repeats a position, with no gradient to add.
        for _ in range(max(map(len, by_rank)) - len(own)):
            ((_, velocity),) = self._forward(model, sequences, indices[:1]).values()
            if velocity.requires_grad:
                velocity.backward(torch.zeros_like(velocity))

    def _masters(self, wanted: Callable[[str], object] = bool) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._actor.named_parameters():
            if wanted(name) and (whole := gathered(parameter, parameter.dtype)) is not None:
                yield name, whole
