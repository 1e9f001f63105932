"""Hugging Face weights into the ranks' shards, and back out through the first rank."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from megatron.core import parallel_state as ranks
from torch import Tensor

from miles_core import InputError
from miles_plugin_megatron.mapping import Origin, from_shards, origin_of, to_shard
from miles_plugin_megatron.model import Model
from miles_plugin_megatron.model_files import ModelFiles
from miles_plugin_megatron.optimizer import Optimizer, replicas_of

_HEAD, _EMBEDDING = Origin("vocabulary", ("lm_head.weight",)), "model.embed_tokens.weight"


class ShardedWeights:
    def __init__(self, model: Model) -> None:
        self._model, self.files = model, ModelFiles(model.path)
        self._is_tied = model.architecture.tie_word_embeddings
        if (
            self._is_tied
            and _HEAD.names[0] in self.files
            and not self.files[_HEAD.names[0]].equal(self.files[_EMBEDDING])
        ):
            raise InputError(f"The model {model.path} ties its head to its embedding, yet holds another head.")
        first_layer = model.gpt.decoder.layers[0].layer_number - 1
        each = (model.config.num_moe_experts or 0) // model.config.expert_model_parallel_size
        first_expert = each * ranks.get_expert_model_parallel_rank()
        self._own: dict[Origin, Any] = {
            origin_of(name, first_layer, first_expert): parameter for name, parameter in model.gpt.named_parameters()
        }
        for origin, parameter in self._own.items():
            # Megatron marks this only as it initialises, and would count one rank's shard in the gradient norm.
            parameter.tensor_model_parallel = origin.kind != "whole"

    @torch.no_grad()
    def load(self, optimizer: Optimizer | None = None) -> None:
        """Through the optimizer, its masters get the bits that a bfloat16 model has no room for."""
        for origin, parameter in self._own.items():
            shard = self._read(origin)
            if shard.shape != parameter.shape:
                raise InputError(f"{origin.names[0]} of the model {self._model.path} does not fit its config.json.")
            if optimizer is None:
                parameter.copy_(shard)
            else:
                optimizer.write("master", parameter, shard)

    def _read(self, origin: Origin) -> Tensor:
        names = [_EMBEDDING] if origin == _HEAD and self._is_tied else origin.names
        group = _sharers_of(origin)
        tensors = [self.files[name] for name in names]
        return to_shard(origin.kind, tensors, group.rank(), group.size(), self._model.architecture)

    @cached_property
    def _senders(self) -> dict[Origin, tuple[torch.Size, list[int]]]:
        """Return, for each weight of the model, the shape of its shards and the ranks that hold them, in order."""
        own = {
            origin: (_sharers_of(origin).rank(), parameter.shape)
            for origin, parameter in self._own.items()
            if replicas_of(parameter).rank() == 0
            and (origin.kind != "whole" or _sharers_of(origin).rank() == 0)
            and not (origin == _HEAD and self._is_tied)
        }
        everyone = [own] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(everyone, own)
        holders: dict[Origin, dict[int, int]] = defaultdict(dict)
        for rank, held in enumerate(everyone):
            for origin, (place, _) in held.items():
                holders[origin].setdefault(place, rank)
        return {o: (everyone[by[0]][o][1], [by[place] for place in sorted(by)]) for o, by in holders.items()}

    def stream(self, values: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Only the first rank yields, and it holds one weight at a time. Every holder is asked for its `values`."""
        own_rank, like = torch.distributed.get_rank(), values(next(iter(self._own.values()))).new_empty(0)
        for origin, (shape, senders) in self._senders.items():
            own = values(self._own[origin]) if origin in self._own else like
            if own_rank == 0:
                shards = [own if sender == 0 else _received(like.new_empty(shape), sender) for sender in senders]
                yield from zip(origin.names, from_shards(origin.kind, shards, self._model.architecture), strict=True)
            elif own_rank in senders:
                torch.distributed.send(own, 0)


def _received(buffer: Tensor, sender: int) -> Tensor:
    torch.distributed.recv(buffer, sender)
    return buffer


def _sharers_of(origin: Origin) -> Any:
    """Return the ranks that split it."""
    return (
        ranks.get_expert_tensor_parallel_group() if origin.is_of_an_expert else ranks.get_tensor_model_parallel_group()
    )
