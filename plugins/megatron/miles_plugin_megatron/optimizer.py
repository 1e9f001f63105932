"""Megatron's optimizer, and its float32 state in the shape of the model's own shards."""

import math
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from miles_core import Config, MilesError
from miles_plugin_megatron.model import Model


class Optimizer:
    def __init__(self, model: Model, config: Config) -> None:
        settings, self._model = config.optim, model
        # Megatron distributes only Adam.
        self._is_adam = settings.optimizer == "adam"
        wrapping = DistributedDataParallelConfig(use_distributed_optimizer=self._is_adam, grad_reduce_in_fp32=True)
        model.runnable = DistributedDataParallel(model.config, wrapping, model.gpt)
        for parameter in model.gpt.parameters():
            # Megatron's own hook is on the autograd node, which torch replaces when offloading changes the device.
            parameter.register_post_accumulate_grad_hook(_into_the_buffer)
        optimizing = OptimizerConfig(
            optimizer=settings.optimizer,
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.beta1,
            adam_beta2=settings.beta2,
            adam_eps=settings.eps,
            sgd_momentum=0.0,
            clip_grad=settings.clip_grad,
            bf16=model.config.bf16,
            params_dtype=model.dtype,
            use_distributed_optimizer=self._is_adam,
        )
        self._optimizer = get_megatron_optimizer(optimizing, [model.runnable])
        for group in self._optimizer.param_groups:
            # Megatron leaves this to its scheduler, without which norms and biases would decay too.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
        self.updates = 0
        self.kinds = ["master", "exp_avg", "exp_avg_sq"] if self._is_adam else ["master"]
        self.average: dict[Tensor, Tensor] = {}
        """It holds the EMA of this rank's masters, by parameter."""
        self._spread: dict[Tensor, tuple[Any, slice]] = {}
        """The distributed optimizer has a stretch of some weights on each replica."""
        self._parts = [part for part in self._optimizer.chained_optimizers if part.optimizer is not None]
        for part in self._parts if self._is_adam else ():
            for bucket in (
                bucket for buffer in part.gbuf_ranges for of_a_type in buffer.values() for bucket in of_a_type
            ):
                for parameter, ranges in bucket["param_map"].items():
                    self._spread[parameter] = part, slice(ranges["param"].start, ranges["param"].end)

    def zero_grad(self) -> None:
        self._model.runnable.zero_grad_buffer()
        self._optimizer.zero_grad()

    def step(self, lr: float) -> float:
        """Apply the gradient, and return its norm before clipping."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        # Megatron would apply any gradient, and the weights are to be saved if this one is refused.
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm() or 0)
        if not math.isfinite(norm):
            raise MilesError("the gradient is not finite, so it was not applied. Check the loss, or lower --lr.")
        self._optimizer.step()
        self.updates += 1
        return norm

    def keep_average(self) -> None:
        self.average = {p: self._own("master", p)[0].clone() for p in self._model.gpt.parameters()}

    def update_average(self, decay: float) -> None:
        for parameter, mean in self.average.items():
            mean.lerp_(self._own("master", parameter)[0], 1 - decay)

    def swap_average(self) -> None:
        """Exchange it with the weights."""
        for parameter in self.average:
            mean, master = self.read("average", parameter), self.read("master", parameter)
            self.write("master", parameter, mean)
            self.write("average", parameter, master)

    def _own(self, kind: str, parameter: Tensor) -> tuple[Tensor, slice]:
        if kind == "average":
            return self.average[parameter], self._own("master", parameter)[1]
        if not self._is_adam:
            return getattr(parameter, "main_param", parameter).detach().view(-1), slice(None)
        if parameter not in self._spread:
            return parameter.new_empty(0, dtype=torch.float32), slice(0)
        part, stretch = self._spread[parameter]
        group, place = part.model_param_group_index_map[parameter]
        master = part.optimizer.param_groups[group]["params"][place]
        return (master if kind == "master" else part.optimizer.state[master][kind]).detach(), stretch

    def read(self, kind: str, parameter: Tensor) -> Tensor:
        """All replicas of the parameter must ask together."""
        values, stretch = self._own(kind, parameter)
        whole = values.new_zeros(parameter.shape)
        whole.view(-1)[stretch] = values
        if self._is_adam:
            # As integers, so that adding the others' zeros changes no bit.
            torch.distributed.all_reduce(whole.view(torch.int32), group=replicas_of(parameter))
        return whole

    @torch.no_grad()
    def write(self, kind: str, parameter: Tensor, whole: Tensor) -> None:
        values, stretch = self._own(kind, parameter)
        values.copy_(whole.flatten()[stretch])
        if kind == "master":
            parameter.copy_(whole)

    def go_on_after(self, updates: int) -> None:
        """The moments are then there to be written."""
        self.zero_grad()
        self.step(0.0)
        self.updates = updates
        for part in self._parts:
            # torch's Adam counts for each weight, and Transformer Engine's for each group.
            for counting in (*part.optimizer.state.values(), *part.optimizer.param_groups):
                if "step" in counting:
                    counting["step"] += updates - counting["step"]


def _into_the_buffer(parameter: Any) -> None:
    if parameter.grad is not None:
        parameter.main_grad.add_(parameter.grad)
        parameter.grad = None


def replicas_of(parameter: Tensor) -> Any:
    """Return the ranks that hold the same shard."""
    if getattr(parameter, "allreduce", True):
        return parallel_state.get_data_parallel_group(with_context_parallel=True)
    return parallel_state.get_expert_data_parallel_group()
