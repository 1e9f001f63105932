"""Attention over a prefix tree, as a few calls of torch's fused kernels, in memory that is linear in each branch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from miles_bundled_torch.models import CausalModel

# Short branches share a masked call of about this many queries. Fewer waste less on masked pairs, but take more calls.
BLOCK_SIZE = {"cpu": 192, "cuda": 512}

Branch = tuple[list[int], int]
"""This is a sequence's nodes, and how many of them earlier sequences have."""


class TreeAttention:
    def __init__(self, branches: list[Branch], subtree_ends: list[int], model: CausalModel) -> None:
        self._calls: list[Callable[..., Tensor]] = []
        self._query_counts, self._key_counts = list[int](), list[int]()
        ends, visible = model.tensor(subtree_ends), []
        for run in _runs(branches, BLOCK_SIZE[model.device.type]):
            # The ancestors of a run's nodes lie in the run, or are ancestors of its first node.
            (path, shared), last = run[0], run[-1][0][-1]
            keys = model.tensor([*path[:shared], *range(path[shared], last + 1)])
            queries = keys[shared:, None]
            if len(run) == 1:
                self._calls.append(_causal)
            else:
                hidden = (keys > queries) | (queries >= ends[keys])
                mask = torch.zeros_like(hidden, dtype=model.module.dtype).masked_fill_(hidden, -torch.inf)
                self._calls.append(partial(scaled_dot_product_attention, attn_mask=mask))
            visible.append(keys)
            self._query_counts.append(len(queries))
            self._key_counts.append(len(keys))
        self._visible = torch.cat(visible)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if query.is_cuda:
            # CUDA's only fused kernel that takes a mask wants as many key heads as query heads.
            key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
        keys, values = (t.index_select(2, self._visible).split(self._key_counts, 2) for t in (key, value))
        calls = zip(self._calls, query.split(self._query_counts, 2), keys, values, strict=True)
        grouped = query.shape[1] != key.shape[1]
        return torch.cat([call(*states, scale=scale, enable_gqa=grouped).transpose(1, 2) for call, *states in calls], 1)


def _runs(branches: list[Branch], size: int) -> Iterator[list[Branch]]:
    """Yield neighbours that add at most that many nodes together, or one branch alone."""
    run: list[Branch] = []
    nodes = 0
    for path, shared in branches:
        if run and nodes + len(path) - shared > size:
            yield run
            run, nodes = [], 0
        run.append((path, shared))
        nodes += len(path) - shared
    yield run


def _causal(query: Tensor, key: Tensor, value: Tensor, **options: bool | float) -> Tensor:
    """The queries are those of the last keys. No mask is held in full."""
    attention: Callable[..., Tensor] = partial(scaled_dot_product_attention, key=key, value=value, **options)  # type: ignore[arg-type]
    count, length = query.shape[2], key.shape[2]
    if query.is_cuda:
        from torch.nn.attention.bias import causal_lower_right

        # Made at its real size, it would reserve host memory for every pair.
        bias = causal_lower_right(1, 1)
        bias.seq_len_q, bias.seq_len_kv = count, length
        return attention(query, attn_mask=bias)
    if (shared := length - count) <= count:
        return attention(pad(query, (0, 0, shared, 0)), is_causal=True)[:, :, shared:]
    # With the queries reversed, each row of the mask is the one before it shifted, so all are views of one.
    edge = pad(query.new_zeros(length), (0, count - 1), value=-torch.inf)
    return attention(query.flip(2), attn_mask=edge.as_strided((count, length), (1, 1))).flip(2)
