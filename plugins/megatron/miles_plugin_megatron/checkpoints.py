"""Megatron's distributed checkpoint, of the float32 state in the model's shape, so that any layout can load it.

The optimizer's own state dict is not used: without Transformer Engine it does not load, and it nests by layout.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from megatron.core import dist_checkpointing, parallel_state
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from miles_core import MilesError
from miles_plugin_megatron.model import Model
from miles_plugin_megatron.optimizer import Optimizer, replicas_of
from miles_plugin_megatron.safe_pickles import only_checkpoint_classes

_FOLDER, _AVERAGE_FOLDER = "megatron", "megatron-average"


def _shards(model: Model) -> Iterator[tuple[str, Any]]:
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    for name, shard in model.gpt.sharded_state_dict(metadata={"dp_cp_group": replicas}).items():
        if isinstance(getattr(shard, "data", None), torch.nn.Parameter):
            yield name, shard


def _state(model: Model, kinds: list[str], values: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
    state = {}
    for name, shard in _shards(model):
        typed = {"dtype": torch.float32} if hasattr(shard, "dtype") else {}
        for kind in kinds:
            key, data = f"{kind}.{shard.key}", values(kind, shard.data)
            state[f"{kind}.{name}"] = dataclasses.replace(shard, key=key, data=data, **typed)
    return state


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch's is not an Exception."""
    try:
        yield
    except CheckpointException as error:
        raise MilesError("; ".join(sorted({repr(cause) for cause, _ in error.failures.values()}))) from None


@_plain_errors()
def save(folder: Path, model: Model, optimizer: Optimizer) -> None:
    def values(kind: str, parameter: Tensor) -> Tensor:
        whole = optimizer.read(kind, parameter)
        # Only the first replica's is written, so the others take no host memory.
        return torch.empty(whole.shape) if replicas_of(parameter).rank() else whole.cpu()

    (folder / _FOLDER).mkdir(exist_ok=True)
    state = _state(model, optimizer.kinds, values) | {"updates": optimizer.updates}
    dist_checkpointing.save(state, str(folder / _FOLDER))
    if optimizer.average:
        (folder / _AVERAGE_FOLDER).mkdir(exist_ok=True)
        dist_checkpointing.save(_state(model, ["average"], values), str(folder / _AVERAGE_FOLDER))


@_plain_errors()
def load(folder: Path, model: Model, optimizer: Optimizer) -> None:
    def read(name: str, kinds: list[str]) -> None:
        wanted = _state(model, kinds, lambda kind, parameter: torch.zeros(parameter.shape))
        with only_checkpoint_classes(folder):
            state = dist_checkpointing.load(wanted, str(folder / name))
        if "updates" in state:
            optimizer.go_on_after(state["updates"])
        for key, shard in _shards(model):
            for kind in kinds:
                optimizer.write(kind, shard.data, state.pop(f"{kind}.{key}"))

    read(_FOLDER, optimizer.kinds)
    if optimizer.average and (folder / _AVERAGE_FOLDER).is_dir():
        read(_AVERAGE_FOLDER, ["average"])
    elif optimizer.average:
        logger.warning("The checkpoint has no EMA, so the EMA starts again from the actor.")
        optimizer.keep_average()
