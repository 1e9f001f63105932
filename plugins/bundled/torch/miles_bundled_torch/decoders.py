"""The forward passes that extend sequences in the KV cache."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from miles_bundled_torch.attention import as_mask, attend, attend_both_ways, attend_causally, hidden_keys, is_fusable
from miles_bundled_torch.family import Attention
from miles_bundled_torch.kv_cache import PAGE_SIZE, Layout, PagePool, Past
from miles_bundled_torch.models import CausalModel
from miles_bundled_torch.packing import Mixing, RecurrentLayer
from miles_bundled_torch.paged_attention import BundledReader, Reader, Rows
from miles_bundled_torch.prefix_tree import PrefixTree, pack
from miles_bundled_torch.sampling import Choice
from miles_bundled_torch.settings import ROUTES

Tokens = tuple[int, ...]
"""This is a prefix key, so attachments tell prompts with equal ids apart."""
Pass = Callable[[], Tensor]
PREFILL_TOKENS, QUERIES_PER_CALL = 4096, 256


class PagedDecoder:
    """It runs a packable model. Its caller opens the pool, and gives each past the pages for what is added to it."""

    pool: PagePool

    def __init__(self, model: CausalModel, with_routes: bool = False) -> None:
        self.model, self._with_routes = model, with_routes
        self.reader: type[Reader] = Reader if model.numerics or model.device.type == "cuda" else BundledReader
        self.tokens_read = 0
        """In decode passes, a layer that sees the most has read the keys and values of this many positions."""
        probe = _Probe(PrefixTree([(0,)], model))
        probe.tree.hidden_states([(0,)], probe)
        if with_routes:
            probe.planes[ROUTES] = model.routers.routes().flatten(1)
        self.layout, self.layers = Layout(probe.planes, probe.states), probe.layers

    def open(self, pages: int, states: int) -> PagePool:
        self.pool = PagePool(self.layout, pages, states, self.model.device)
        return self.pool

    def open_for(self, lengths: Sequence[int]) -> list[Past]:
        """Open a pool that just holds sequences of these lengths, and return their pasts."""
        pool = self.open(sum(-(-own // PAGE_SIZE[self.model.device.type]) for own in lengths), len(lengths))
        return [pool.new(own) for own in lengths]

    def close(self) -> None:
        vars(self).pop("pool", None)
        self.model.forget_pass()

    def routes(self, past: Past, start: int) -> Tensor:
        rows = self.pool.rows[ROUTES][self.pool.places(past, min(start, past.length), past.length), 0]
        return torch.unflatten(rows, 1, (self.model.architecture.num_hidden_layers, -1))

    def fill(self, pasts: Sequence[Past], keys: Sequence[Tokens]) -> Tensor:
        """Compute what each past lacks of its keys, which must be something, and return the next-token logits."""
        self.pool.wipe_new_pages()
        # In pieces, so that a long sequence needs no more working memory than a short one.
        size = max(map(len, keys)) if self.model.rope_varies else PREFILL_TOKENS
        cold, last = [index for index, past in enumerate(pasts) if not past.length], dict[int, Tensor]()
        starts = [self._up_to(keys[index], size) for index in cold]
        for batch in pack(starts, cold, PREFILL_TOKENS, None):
            states = self._prefill([pasts[cold[own]] for own in batch], [starts[own] for own in batch])
            last |= {cold[own]: state for own, state in zip(batch, states, strict=True)}
        while unfinished := [index for index, past in enumerate(pasts) if past.length < len(keys[index])]:
            longer, room = dict[int, Tokens](), size
            for index in (index for index in unfinished if room > 0):
                longer[index] = self._up_to(keys[index], pasts[index].length + room)
                room -= len(longer[index]) - pasts[index].length
            last |= zip(longer, self._extend([pasts[index] for index in longer], list(longer.values())), strict=True)
        for past, own in zip(pasts, keys, strict=True):
            past.shift = self.model.sight.shift(own)
        return self.model.logits(torch.stack([last[index] for index in range(len(pasts))]))

    def _up_to(self, keys: Tokens, stop: int) -> Tokens:
        """Cut the keys there, or after the image that attends across that place."""
        return keys[: next((block.stop for block in self.model.sight.blocks(keys) if stop - 1 in block), stop)]

    def _prefill(self, pasts: list[Past], prompts: list[Tokens]) -> Tensor:
        tree = PrefixTree(prompts, self.model)
        hidden = tree.hidden_states(prompts, prefill := _Prefill(self, tree, pasts))
        self._keep_routes(prefill.places, prefill.nodes)
        for past, prompt in zip(pasts, prompts, strict=True):
            past.length = len(prompt)
        return hidden[[path[-1] for path in tree.paths]]

    def _extend(self, pasts: list[Past], keys: list[Tokens]) -> Tensor:
        model, extension = self.model, _Extension(self, pasts, keys)
        spans = [(own, past.length, len(own)) for past, own in zip(pasts, keys, strict=True)]
        hidden = model.run_spans(spans, model.tensor([at for _, *span in spans for at in range(*span)]), extension)
        self._keep_routes(extension.places)
        for past, own in zip(pasts, keys, strict=True):
            past.length = len(own)
        return hidden[[end - 1 for end in accumulate(extension.counts)]]

    def _keep_routes(self, places: Tensor, nodes: Tensor | slice = slice(None)) -> None:
        if self._with_routes:
            self.pool.rows[ROUTES].index_copy_(0, places, self.model.routers.routes().flatten(1)[nodes, None])

    def advance(self, pasts: Sequence[Past], tokens: Sequence[int]) -> Tensor:
        """Append a token to each past, and return the next-token logits."""
        self.pool.wipe_new_pages()
        logits = self._logits(self._rows(pasts, tokens), pasts)
        for past in pasts:
            past.length += 1
        return logits

    def decode(self, pasts: Sequence[Past], tokens: Sequence[int], choice: Choice, uniforms: Tensor) -> Tensor:
        """Append the tokens, and sample on for each row of `uniforms`. Return [pass, the choice's value, sequence].

        The host waits for the device only at the end.
        """
        self.pool.wipe_new_pages()
        draws, one_pass = self._prepare(pasts, tokens, choice)
        uniforms = uniforms.to(self.model.device)
        results = uniforms.new_empty(len(uniforms), choice.width, len(pasts))
        for own, result in zip(uniforms, results, strict=True):
            draws[: len(pasts)] = own
            result.copy_(one_pass()[:, : len(pasts)])
            for past in pasts:
                past.length += 1
        return results.cpu()

    def _rows(self, pasts: Sequence[Past], tokens: Sequence[int]) -> Rows:
        rows = Rows.of(pasts, tokens, len(pasts), max(len(past.pages) for past in pasts))
        return Rows(*(own.to(self.model.device) for own in rows))

    def _prepare(self, pasts: Sequence[Past], tokens: Sequence[int], choice: Choice) -> tuple[Tensor, Pass]:
        """Return a tensor for the draws, and a pass that reads it and moves every sequence on by a token."""
        rows = self._rows(pasts, tokens)
        draws = rows.tokens.new_empty(len(pasts), dtype=torch.float64)
        return draws, partial(self._pass, rows, pasts, choice.to(self.model.device), draws)

    def _pass(self, rows: Rows, pasts: Sequence[Past], choice: Choice, draws: Tensor) -> Tensor:
        result = choice(self._logits(rows, pasts), draws, self.model.log_softmax)
        rows.tokens.copy_(result[0])
        rows.positions.add_(1)
        return result

    def _logits(self, rows: Rows, pasts: Sequence[Past]) -> Tensor:
        reader = self.reader(rows, pasts, self.pool, self.model.numerics)
        positions = rows.positions + rows.shifts if self.model.family.sees_images else rows.positions
        hidden = self.model.hidden_states(rows.tokens, positions, step := _Step(self.pool, rows, reader))
        self.tokens_read += reader.tokens_read if pasts else 0
        self._keep_routes(step.places)
        return self.model.logits(hidden)


class _Probe(Mixing):
    """It runs one token, to see what the layers remember."""

    def __init__(self, tree: PrefixTree) -> None:
        self.tree, self.planes, self.states = tree, dict[Hashable, Tensor](), dict[Hashable, Tensor]()
        self.layers: dict[Any, tuple[Attention, torch.Size]] = {}
        """It holds how each attends, and the [head, width] of its queries."""

    def attend(self, layer: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.planes |= {(layer, "key"): key[0, :, 0], (layer, "value"): value[0, :, 0]}
        self.layers[layer] = attention, query[0, :, 0].shape
        return self.tree.attend(layer, attention, query, key, value)

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        output, state = self.tree.recurrence(layer, hidden)
        self.states |= {(layer, name): own[0] for name, own in state.items()}
        return output


def _store(pool: PagePool, layer: Any, places: Tensor, key: Tensor, value: Tensor) -> None:
    pool.rows[layer, "key"].index_copy_(0, places, key[0].transpose(0, 1))
    pool.rows[layer, "value"].index_copy_(0, places, value[0].transpose(0, 1))


def _recur(pool: PagePool, layer: RecurrentLayer, hidden: Tensor, rows: Tensor) -> Tensor:
    """Take [sequences, tokens, hidden] on from the states in these rows."""
    named: dict[Any, Tensor] = pool.states
    kept = {name[1]: own for name, own in named.items() if name[0] is layer}
    output, state = layer.run(hidden, {name: own.index_select(0, rows) for name, own in kept.items()})
    for name, own in kept.items():
        own.index_copy_(0, rows, state[name].to(own.dtype))
    return output.flatten(0, 1)


class _Prefill(Mixing):
    """It runs a tree of prompts into empty pasts."""

    def __init__(self, decoder: PagedDecoder, tree: PrefixTree, pasts: list[Past]) -> None:
        self._pool, self._tree, self._states = decoder.pool, tree, decoder.model.tensor([past.state for past in pasts])
        self.nodes = decoder.model.tensor([node for path in tree.paths for node in path])
        paths = zip(pasts, tree.paths, strict=True)
        self.places = torch.cat([decoder.pool.places(past, 0, len(path)) for past, path in paths])

    def attend(self, layer: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for places, nodes in zip(self.places.split(PREFILL_TOKENS), self.nodes.split(PREFILL_TOKENS), strict=True):
            _store(self._pool, layer, places, key.index_select(2, nodes), value.index_select(2, nodes))
        return self._tree.attend(layer, attention, query, key, value)

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        output, state = self._tree.recurrence(layer, hidden)
        for name, own in state.items():
            self._pool.states[layer, name].index_copy_(0, self._states, own[self._tree.recurrence.prompt_rows])
        return output


class _Extension(Mixing):
    """It adds to each of some pasts the keys that it lacks."""

    def __init__(self, decoder: PagedDecoder, pasts: list[Past], keys: list[Tokens]) -> None:
        self._model, self._pool, pairs = decoder.model, decoder.pool, list(zip(pasts, keys, strict=True))
        self.counts = [len(own) - past.length for past, own in pairs]
        self._states = decoder.model.tensor([past.state for past in pasts]).split(1)
        self._all = [self._pool.places(past, 0, len(own)) for past, own in pairs]
        self._images = [[b for b in self._model.sight.blocks(own) if b.start >= past.length] for past, own in pairs]
        self.places = torch.cat([own[-count:] for own, count in zip(self._all, self.counts, strict=True)])

    def attend(self, layer: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        _store(self._pool, layer, self.places, key, value)
        outputs, planes = [], [self._pool.rows[layer, kind] for kind in ("key", "value")]
        for places, own, images in zip(self._all, query.split(self.counts, 2), self._images, strict=True):
            keys, values = (t.index_select(0, places).transpose(0, 1)[None] for t in planes)
            outputs.append(torch.cat(self._attend(attention, own, keys, values), 2))
            for block in images:
                rows = slice(block.start - (known := len(places) - own.shape[2]), block.stop - known)
                seen = (t[:, :, : block.stop] for t in (keys, values))
                outputs[-1][:, :, rows] = attend_both_ways(attention, own[:, :, rows], *seen)
        return torch.cat(outputs, 2).transpose(1, 2).contiguous()

    def _attend(self, attention: Attention, query: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        window, length, known = attention.window, keys.shape[2], keys.shape[2] - query.shape[2]
        positions = torch.arange(length, device=query.device)
        if numerics := self._model.numerics:
            return [numerics.attention(query, keys, values, positions[None, known:], attention.scale)]
        if is_fusable(attention) and (window or length) >= length and self._model.has_causal_kernel:
            return [attend_causally(attention, query, keys, values)]
        # In blocks, since a mask, a soft cap or sinks take memory for each pair of query and key.
        outputs = []
        for start in range(known, length, QUERIES_PER_CALL):
            stop = min(length, start + QUERIES_PER_CALL)
            span = slice(max(0, start - window + 1) if window else 0, stop)
            mask = as_mask(hidden_keys(positions[start:stop], positions[span], window), query.dtype)
            own = query[:, :, start - known : stop - known]
            outputs.append(attend(attention, own, keys[:, :, span], values[:, :, span], mask))
        return outputs

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        pieces = zip(hidden.split(self.counts), self._states, strict=True)
        return torch.cat([_recur(self._pool, layer, own[None], row) for own, row in pieces])


class _Step(Mixing):
    """It adds one token to each row."""

    def __init__(self, pool: PagePool, rows: Rows, reader: Reader) -> None:
        self._pool, self._rows, self._reader, size = pool, rows, reader, pool.page_size
        self.places = rows.table.gather(1, rows.positions[:, None] // size)[:, 0] * size + rows.positions % size

    def attend(self, layer: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        _store(self._pool, layer, self.places, key, value)
        planes = self._pool.planes[layer, "key"], self._pool.planes[layer, "value"]
        return self._reader(attention, query[0].transpose(0, 1), *planes)[None].contiguous()

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        return _recur(self._pool, layer, hidden[:, None], self._rows.states)
