"""Attention under an additive mask, of every kind that a family can describe."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from miles_bundled_torch.family import Attention


def is_fusable(attention: Attention) -> bool:
    """Say whether torch's fused kernels can compute it."""
    return attention.soft_cap is None and attention.sinks is None


def as_mask(is_hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)


def hidden_keys(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Mark, from their positions in one sequence, the keys that each query does not see."""
    distance = queries[..., None] - keys
    return distance < 0 if window is None else (distance < 0) | (distance >= window)


def as_wide_as(key: Tensor, value: Tensor) -> Tensor:
    """Pad values that are narrower than their keys, as in MLA, since fused kernels need equal widths."""
    return pad(value, (0, key.shape[-1] - value.shape[-1])) if value.shape[-1] < key.shape[-1] else value


def attend(attention: Attention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """All are [sequence, head, token, width]. The mask is [query, key] or [sequence, 1, query, key]."""
    (sequences, heads, count, _), key_heads = query.shape, key.shape[1]
    if count > 1 and is_fusable(attention):
        if query.is_cuda:
            # CUDA's only fused kernel that takes a mask wants as many key heads as query heads.
            key, value = (own.repeat_interleave(heads // key_heads, 1) for own in (key, value))
        options = {"scale": attention.scale, "enable_gqa": heads != key.shape[1]}
        return scaled_dot_product_attention(query, key, as_wide_as(key, value), mask, **options)[..., : value.shape[-1]]  # type: ignore[arg-type]
    # The query heads that share a key head go in as its positions, so that it is read once.
    grouped = query.reshape(sequences, key_heads, -1, query.shape[-1])
    if is_fusable(attention) and key.shape[-1] == value.shape[-1]:
        output = scaled_dot_product_attention(grouped, key, value, mask, scale=attention.scale)
    else:
        weights = _weights(attention, (grouped @ key.mT).view(sequences, heads, count, -1), mask)
        output = weights.to(value.dtype).reshape(sequences, key_heads, -1, key.shape[2]) @ value
    return output.reshape(sequences, heads, count, -1)


def _weights(attention: Attention, products: Tensor, mask: Tensor) -> Tensor:
    if (cap := attention.soft_cap) is None:
        scores = torch.add(mask, products.float(), alpha=attention.scale)
    else:
        scores = torch.add(mask, (products.float() * (attention.scale / cap)).tanh(), alpha=cap)
    if attention.sinks is None:
        return scores.softmax(-1)
    sinks = attention.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def attend_both_ways(attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Do as `attend` does, for the queries of the last keys, which also see those of them that come later."""
    positions = torch.arange(key.shape[2], device=key.device)
    is_too_far = positions[-query.shape[2] :, None] - positions >= (attention.window or len(positions))
    return attend(attention, query, key, value, as_mask(is_too_far, query.dtype))


def attend_causally(attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Do as `attend` does, for the queries of the last keys, with no window, soft cap or sinks."""
    if query.is_cuda:
        key, value = (own.repeat_interleave(query.shape[1] // own.shape[1], 1) for own in (key, value))
    output = causal(
        query, key, as_wide_as(key, value), scale=attention.scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return output[..., : value.shape[-1]]


def causal(query: Tensor, key: Tensor, value: Tensor, **options: bool | float) -> Tensor:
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
