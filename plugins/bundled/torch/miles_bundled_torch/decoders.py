"""The running sequences' keys and values, and the forward passes that extend them.

A decoder keeps its sequences in numbered slots. `remove` moves the last one into the gap.
"""

from collections.abc import Container, Sequence
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from miles_bundled_torch.models import CausalModel
from miles_bundled_torch.prefix_tree import PrefixTree, pack

Tokens = tuple[int, ...]
"""This is a prefix key, so attachments tell prompts with equal ids apart."""
_PREFILL_TOKENS = 4096
_CACHE_GROWTH = 64


def cache_bytes_per_token(model: CausalModel) -> int:
    architecture = model.module.config.get_text_config()
    heads = getattr(architecture, "num_attention_heads", 1)
    width = getattr(architecture, "head_dim", None) or architecture.hidden_size // heads
    key_heads = getattr(architecture, "num_key_value_heads", None) or heads
    return int(2 * architecture.num_hidden_layers * key_heads * width * model.module.dtype.itemsize)


class BatchedDecoder:
    """It decodes all slots in one forward pass."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._lengths: list[int] = []
        self._cache: Tensor | None = None  # [slot, layer, key or value, head, position, width]
        self._prefilled: dict[Tokens, tuple[Tensor, Tensor]] = {}

    def admit(self, prompts: Sequence[Tokens], still_waiting: Container[Tokens]) -> Tensor:
        """Put the prompts in new slots, and return their next-token logits. Each distinct one is computed once."""
        self._prefill([prompt for prompt in dict.fromkeys(prompts) if prompt not in self._prefilled])
        cache = self._reserve(len(self._lengths) + len(prompts), max(map(len, prompts)), self._prefilled[prompts[0]][0])
        for prompt in prompts:
            cache[len(self._lengths), :, :, :, : len(prompt)] = self._prefilled[prompt][0]
            self._lengths.append(len(prompt))
        logits = torch.stack([self._prefilled[prompt][1] for prompt in prompts])
        self._prefilled = {prompt: kept for prompt, kept in self._prefilled.items() if prompt in still_waiting}
        return logits

    def admit_resumed(self, prompts: Sequence[Tokens], pasts: Sequence[Tensor]) -> Tensor:
        """Do as `admit` does, for prompts that go on from what `states` gave. Only their new tokens are computed."""
        first = len(self._lengths)
        cache = self._reserve(first + len(prompts), max(map(len, prompts)), pasts[0])
        spans = [
            (first + i, past.shape[3], len(prompt)) for i, (prompt, past) in enumerate(zip(prompts, pasts, strict=True))
        ]
        for (slot, known, length), past in zip(spans, pasts, strict=True):
            cache[slot, :, :, :, :known] = past
            self._lengths.append(length)
        logits, batch = [], []
        for span in spans:
            batch.append(span)
            if span is spans[-1] or sum(length - known for _, known, length in batch) >= _PREFILL_TOKENS:
                logits.append(
                    self._extend(batch, [t for slot, known, _ in batch for t in prompts[slot - first][known:]])
                )
                batch = []
        return torch.cat(logits)

    def _extend(self, spans: list[tuple[int, int, int]], tokens: list[int]) -> Tensor:
        """Each span is a slot, how many positions it holds, and how many it will hold."""
        assert self._cache is not None
        model, cache, counts = self._model, self._cache, [length - known for _, known, length in spans]
        positions = model.tensor([position for _, known, length in spans for position in range(known, length)])
        masks = [
            torch.ones(length - known, length, dtype=torch.bool, device=model.device).tril(known)
            for _, known, length in spans
        ]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            outputs, new = [], torch.cat([key, value]).split(counts, 2)
            for (slot, known, length), queries, states, mask in zip(
                spans, query.split(counts, 2), new, masks, strict=True
            ):
                cache[slot, layer, :, :, known:length] = states
                keys, values = cache[slot, layer, :, None, :, :length]
                if model.numerics:
                    own = torch.arange(known, length, device=model.device)[None]
                    outputs.append(model.numerics.attention(queries, keys, values, own, scale))
                else:
                    outputs.append(
                        scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
                    )
            return torch.cat(outputs, 2).transpose(1, 2).contiguous()

        hidden = model.hidden_states(model.inputs(tokens), positions, attend)
        return model.logits(hidden[[end - 1 for end in accumulate(counts)]])

    def states(self, slot: int) -> Tensor:
        """Return a copy of the slot's keys and values."""
        assert self._cache is not None
        return self._cache[slot, :, :, :, : self._lengths[slot]].clone()

    def _prefill(self, prompts: list[Tokens]) -> None:
        for batch in pack(prompts, range(len(prompts)), _PREFILL_TOKENS, None):
            self._prefill_together([prompts[index] for index in batch])

    def _prefill_together(self, prompts: list[Tokens]) -> None:
        model, tree = self._model, PrefixTree(prompts, self._model)
        layers = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            layers.append(torch.cat([key, value]))
            return tree.attend(layer, query, key, value, scale)

        hidden = model.hidden_states(tree.inputs, tree.positions, attend)
        logits, states = model.logits(hidden[[path[-1] for path in tree.paths]]), torch.stack(layers)
        for prompt, path, row in zip(prompts, tree.paths, logits, strict=True):
            self._prefilled[prompt] = states.index_select(3, model.tensor(path)), row

    def _reserve(self, slots: int, length: int, like: Tensor) -> Tensor:
        """Return a cache of at least that size.

        It grows as it is needed, as most responses end long before their cap.
        """
        old = self._cache
        if old is not None and slots <= old.shape[0] and length <= old.shape[4]:
            return old
        used = max(self._lengths, default=0)
        length = max(length, used)
        # Zeros, since a masked position must still be finite.
        slots, length = self._capacity(slots, length + max(_CACHE_GROWTH, length // 8))
        self._cache = like.new_zeros(slots, *like.shape[:3], length, like.shape[4])
        if old is not None:
            self._cache[: len(self._lengths), :, :, :, :used] = old[: len(self._lengths), :, :, :, :used]
        return self._cache

    def _capacity(self, slots: int, length: int) -> tuple[int, int]:
        return slots, length

    def advance(self, tokens: list[int]) -> Tensor:
        """Append a token to each slot, and return the next-token logits."""
        assert self._cache is not None
        count, length = len(tokens), max(self._lengths) + 1
        self._reserve(count, length, self._cache[0])
        hidden = self._hidden_states(tokens, length)
        self._lengths = [length + 1 for length in self._lengths]
        return self._model.logits(hidden)

    def _hidden_states(self, tokens: list[int], length: int) -> Tensor:
        return self._decode(self._model.tensor([tokens, self._lengths]), length)

    def _decode(self, inputs: Tensor, length: int) -> Tensor:
        """Decode the first slots' tokens at their positions, all below `length`, without waiting for the device."""
        assert self._cache is not None
        model, (tokens, positions), count = self._model, inputs, inputs.shape[1]
        cache, slots = self._cache[:count], torch.arange(count, device=model.device)
        unused = torch.arange(length, device=model.device) > positions[:, None]
        mask = torch.zeros_like(unused, dtype=cache.dtype).masked_fill_(unused, -torch.inf)[:, None, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = cache[:, layer].unbind(1)
            keys[slots, :, positions], values[slots, :, positions] = key[0].transpose(0, 1), value[0].transpose(0, 1)
            if model.numerics:
                known = keys[:, :, :length], values[:, :, :length], positions[:, None]
                output = model.numerics.attention(query.transpose(0, 2), *known, scale)
                return output.reshape(1, count, query.shape[1], -1)
            # The query heads that share a key head go in as its positions, so that it is read once.
            grouped = query[0].transpose(0, 1).reshape(count, key.shape[1], -1, query.shape[-1])
            output = scaled_dot_product_attention(
                grouped, keys[:, :, :length], values[:, :, :length], mask, scale=scale
            )
            return output.reshape(1, count, query.shape[1], -1)

        return model.hidden_states(tokens, positions, attend)

    def remove(self, slot: int) -> None:
        assert self._cache is not None
        length = self._lengths.pop()
        if slot < len(self._lengths):
            self._cache[slot, :, :, :, :length] = self._cache[len(self._lengths), :, :, :, :length]
            self._lengths[slot] = length
        elif not self._lengths:
            self._release()

    def clear(self) -> None:
        self._lengths, self._prefilled = [], {}
        self._release()

    def _release(self) -> None:
        self._cache = None


class OneByOneDecoder:
    """It runs any causal model through its own forward, with its own cache if it returns one."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._slots: list[tuple[list[int], dict[str, Any]]] = []

    def admit(self, prompts: Sequence[Tokens], still_waiting: Container[Tokens]) -> Tensor:
        slots: list[tuple[list[int], dict[str, Any]]] = [([], {}) for _ in prompts]
        self._slots += slots
        return torch.cat([self._extend(*slot, list(prompt)) for slot, prompt in zip(slots, prompts, strict=True)])

    def advance(self, tokens: list[int]) -> Tensor:
        return torch.cat([self._extend(*slot, [token]) for slot, token in zip(self._slots, tokens, strict=True)])

    def _extend(self, history: list[int], caches: dict[str, Any], tokens: list[int]) -> Tensor:
        history += tokens
        logits, output = self._model.own_forward(tokens if caches else history, 1, use_cache=True, **caches)
        caches.update({name: value for name, value in output.items() if isinstance(value, transformers.Cache)})
        return logits

    def remove(self, slot: int) -> None:
        self._slots[slot] = self._slots[-1]
        self._slots.pop()

    def clear(self) -> None:
        self._slots = []
