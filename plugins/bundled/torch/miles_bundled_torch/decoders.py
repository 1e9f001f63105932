"""The forward passes that extend the running sequences, all slots at once."""

from collections.abc import Container, Hashable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from miles_bundled_torch.attention import as_mask, attend, hidden_keys
from miles_bundled_torch.family import Attention
from miles_bundled_torch.kv_cache import KvCache, Layout, Past
from miles_bundled_torch.models import CausalModel
from miles_bundled_torch.packing import Mixing, RecurrentLayer
from miles_bundled_torch.prefix_tree import PrefixTree, pack
from miles_bundled_torch.recurrence import State
from miles_bundled_torch.settings import ROUTES

Tokens = tuple[int, ...]
"""This is a prefix key, so attachments tell prompts with equal ids apart."""
Span = tuple[int, int, int]
"""This is a slot, how many positions it holds, and how many it will hold."""
_PREFILL_TOKENS, _QUERIES_PER_CALL = 4096, 256


class BatchedDecoder:
    """It decodes the slots of a packable model in one forward pass."""

    def __init__(self, model: CausalModel, with_routes: bool = False) -> None:
        self.model, self.cache, self._with_routes = model, KvCache(), with_routes
        self._prefilled: dict[Tokens, tuple[Past, Tensor]] = {}
        self._layout: Layout | None = None

    def cache_bytes(self) -> tuple[int, int]:
        """Return the bytes that a sequence takes for each token, and besides."""
        self._prefill_together([(0,)])
        past, _ = self._prefilled.pop((0,))
        per_token = sum(plane.nbytes for plane in past.planes)
        return per_token, past.nbytes - per_token

    def plane(self, name: Hashable) -> Tensor:
        """Return a view of all slots' [head, position, width]."""
        assert self._layout is not None
        group, place = self._layout.places[name]
        return self.cache.planes[group][:, place]

    def routes(self, slot: int, start: int) -> Tensor:
        rows = self.plane(ROUTES)[slot, 0, start : self.cache.lengths[slot]]
        return torch.unflatten(rows, 1, (self.model.architecture.num_hidden_layers, -1))

    def admit(self, prompts: Sequence[Tokens], still_waiting: Container[Tokens]) -> Tensor:
        """Put the prompts in new slots, and return their next-token logits. Each distinct one is computed once."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._prefilled]
        for batch in pack(new, range(len(new)), _PREFILL_TOKENS, None):
            self._prefill_together([new[index] for index in batch])
        self._add([self._prefilled[prompt][0] for prompt in prompts], max(map(len, prompts)))
        logits = torch.stack([self._prefilled[prompt][1] for prompt in prompts])
        self._prefilled = {prompt: kept for prompt, kept in self._prefilled.items() if prompt in still_waiting}
        return logits

    def _prefill_together(self, prompts: list[Tokens]) -> None:
        model, tree = self.model, PrefixTree(prompts, self.model)
        hidden = tree.hidden_states(prompts, prefill := _Prefill(tree))
        if self._with_routes:
            prefill.planes[ROUTES] = model.routers.routes().flatten(1)[None]
        self._layout = self._layout or Layout(prefill.planes)
        logits, planes = model.logits(hidden[[path[-1] for path in tree.paths]]), self._layout.stacked(prefill.planes)
        for index, (prompt, path) in enumerate(zip(prompts, tree.paths, strict=True)):
            nodes = model.tensor(path)
            states = {name: own[tree.recurrence.prompt_rows[index]] for name, own in prefill.states.items()}
            past = Past(len(path), [own.index_select(2, nodes) for own in planes], states)
            self._prefilled[prompt] = past, logits[index]
        prefill.planes.clear()

    def admit_resumed(self, prompts: Sequence[Tokens], pasts: Sequence[Past]) -> Tensor:
        """Do as `admit` does, for prompts that go on from a slot's copy. Only their new tokens are computed."""
        first = len(self.cache.lengths)
        self._add(pasts, max(map(len, prompts)))
        self.cache.lengths[first:] = map(len, prompts)
        logits, batch = [], list[Span]()
        for index, (prompt, past) in enumerate(zip(prompts, pasts, strict=True)):
            batch.append((first + index, past.length, len(prompt)))
            if index == len(prompts) - 1 or sum(length - known for _, known, length in batch) >= _PREFILL_TOKENS:
                logits.append(
                    self._extend(batch, [t for slot, known, _ in batch for t in prompts[slot - first][known:]])
                )
                batch = []
        return torch.cat(logits)

    def _extend(self, spans: list[Span], keys: list[int]) -> Tensor:
        model, extension = self.model, _Extension(self, spans)
        positions = model.tensor([position for _, known, length in spans for position in range(known, length)])
        hidden = model.hidden_states(model.inputs(keys), positions, extension)
        if self._with_routes:
            for (slot, known, length), own in zip(spans, model.routers.routes().split(extension.counts), strict=True):
                self.plane(ROUTES)[slot, 0, known:length] = own.flatten(1)
        return model.logits(hidden[[end - 1 for end in accumulate(extension.counts)]])

    def _add(self, pasts: Sequence[Past], length: int) -> None:
        self._reserve(len(self.cache.lengths) + len(pasts), length, pasts[0])
        for past in pasts:
            self.cache.add(past)

    def _reserve(self, slots: int, length: int, like: Past | None = None) -> None:
        if size := self.cache.needs(slots, length):
            self.cache.resize(*self._capacity(*size), like or self.cache.view(0))

    def _capacity(self, slots: int, length: int) -> tuple[int, int]:
        return slots, length

    def advance(self, tokens: list[int]) -> Tensor:
        """Append a token to each slot, and return the next-token logits."""
        length = max(self.cache.lengths) + 1
        self._reserve(len(tokens), length)
        hidden = self._hidden_states(tokens, length)
        self.cache.lengths = [length + 1 for length in self.cache.lengths]
        return self.model.logits(hidden)

    def _hidden_states(self, tokens: list[int], length: int) -> Tensor:
        return self._decode(self.model.tensor([tokens, self.cache.lengths]), length, min(self.cache.lengths))

    def _decode(self, inputs: Tensor, length: int, shortest: int = 0) -> Tensor:
        """Decode the first slots' tokens at their positions, all below `length`, without waiting for the device."""
        tokens, positions = inputs
        hidden = self.model.hidden_states(tokens, positions, step := _Step(self, positions, shortest, length))
        if self._with_routes:
            self.plane(ROUTES)[step.slots, 0, positions] = self.model.routers.routes().flatten(1)
        return hidden

    def state_of(self, layer: RecurrentLayer, slots: slice) -> State:
        named: dict[Any, Tensor] = self.cache.states
        return {name[1]: own[slots] for name, own in named.items() if name[0] is layer}

    def remove(self, slot: int) -> None:
        self.cache.remove(slot)
        if not self.cache.lengths:
            self._release()

    def clear(self) -> None:
        self.cache.lengths, self._prefilled = [], {}
        self._release()

    def _release(self) -> None:
        self.cache = KvCache()


class _Prefill(Mixing):
    """It runs a tree of prompts, and keeps what their slots will need."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree, self.planes, self.states = tree, dict[Hashable, Tensor](), dict[Hashable, Tensor]()

    def attend(self, layer: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.planes |= {(layer, "key"): key[0], (layer, "value"): value[0]}
        return self._tree.attend(layer, attention, query, key, value)

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        output, state = self._tree.recurrence(layer, hidden)
        self.states |= {(layer, name): own for name, own in state.items()}
        return output


def _recur_in_place(layer: RecurrentLayer, hidden: Tensor, state: State) -> Tensor:
    output, new = layer.run(hidden, state)
    for name in (name for name in state if new[name] is not state[name]):
        state[name].copy_(new[name])
    return output.flatten(0, 1)


class _Extension(Mixing):
    """It adds several tokens to each of some slots."""

    def __init__(self, decoder: BatchedDecoder, spans: list[Span]) -> None:
        self._decoder, self._spans, self.counts = decoder, spans, [length - known for _, known, length in spans]

    def attend(self, layer: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._decoder.plane((layer, "key")), self._decoder.plane((layer, "value"))
        outputs, window, numerics = [], attention.window, self._decoder.model.numerics
        pieces = zip(self._spans, *(own.split(self.counts, 2) for own in (query, key, value)), strict=True)
        for (slot, known, length), queries, new_keys, new_values in pieces:
            keys[slot, :, known:length], values[slot, :, known:length] = new_keys[0], new_values[0]
            positions = torch.arange(length, device=query.device)
            # In blocks, since a soft cap or sinks need all of a call's scores at once.
            for start in range(known, length, _QUERIES_PER_CALL):
                stop = min(length, start + _QUERIES_PER_CALL)
                span = slice(max(0, start - window + 1) if window and not numerics else 0, stop)
                own = (
                    queries[:, :, start - known : stop - known],
                    keys[slot, None, :, span],
                    values[slot, None, :, span],
                )
                if numerics:
                    outputs.append(numerics.attention(*own, positions[None, start:stop], attention.scale))
                else:
                    mask = as_mask(hidden_keys(positions[start:stop], positions[span], window), query.dtype)
                    outputs.append(attend(attention, *own, mask))
        return torch.cat(outputs, 2).transpose(1, 2).contiguous()

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        states = (self._decoder.state_of(layer, slice(slot, slot + 1)) for slot, _, _ in self._spans)
        pieces = zip(hidden.split(self.counts), states, strict=True)
        return torch.cat([_recur_in_place(layer, own[None], state) for own, state in pieces])


class _Step(Mixing):
    """It adds one token to each of the first slots, whose positions are from `shortest` up to `length`."""

    def __init__(self, decoder: BatchedDecoder, positions: Tensor, shortest: int, length: int) -> None:
        self._decoder, self._positions, self._shortest, self._length = decoder, positions, shortest, length
        self.slots = torch.arange(len(positions), device=positions.device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        positions, count, window = self._positions, len(self.slots), attention.window
        keys, values = self._decoder.plane((layer, "key")), self._decoder.plane((layer, "value"))
        keys[self.slots, :, positions], values[self.slots, :, positions] = (
            key[0].transpose(0, 1),
            value[0].transpose(0, 1),
        )
        span = slice(max(0, self._shortest - window + 1) if window else 0, self._length)
        seen = query.transpose(0, 2), keys[:count, :, span], values[:count, :, span]
        if numerics := self._decoder.model.numerics:
            output = numerics.attention(*seen, positions[:, None], attention.scale)
        else:
            if window not in self._masks:
                is_hidden = hidden_keys(positions, torch.arange(span.start, span.stop, device=positions.device), window)
                self._masks[window] = as_mask(is_hidden, query.dtype)[:, None, None]
            output = attend(attention, *seen, self._masks[window])
        return output.reshape(1, count, query.shape[1], -1)

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        return _recur_in_place(layer, hidden[:, None], self._decoder.state_of(layer, slice(len(self.slots))))
