"""Choosing the next token of each sequence."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from miles_core import Sampling, derive_seed

_BLOCK = 128


def uniform(seed: int, position: int) -> float:
    """Draw from [0, 1). It depends on nothing else, so neither the batch nor an interruption changes the sample."""
    return (derive_seed(seed, position) >> 10) / 2**53


def sample(
    logits: Tensor,
    settings: Sequence[Sampling],
    uniforms: Sequence[float],
    log_softmax: Callable[[Tensor], Tensor] = lambda logits: logits.log_softmax(-1),
) -> tuple[list[int], list[float]]:
    """Return a token per row, and its log-prob after temperature and before truncation."""
    temperatures = logits.new_tensor([row.temperature for row in settings])[:, None]
    is_plain = all(row.temperature in (0, 1) for row in settings)
    logprobs = log_softmax(logits if is_plain else logits / temperatures.where(temperatures > 0, 1))
    weights = logprobs.exp()
    if truncated := [index for index, row in enumerate(settings) if row.top_p < 1 or row.top_k > 0]:
        weights[truncated] = _truncate(weights[truncated], [settings[index] for index in truncated])
    tokens = _draw(weights, logits.new_tensor(uniforms, dtype=torch.float64)[:, None])
    if any(row.temperature == 0 for row in settings):
        tokens = tokens.where(temperatures > 0, logits.argmax(-1, keepdim=True))
    return tokens[:, 0].tolist(), logprobs.gather(-1, tokens)[:, 0].tolist()


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a block of tokens, then one of those. Running sums must be float64, which is slow over a vocabulary."""
    rows, vocabulary = weights.shape
    blocks = (pad(weights, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else weights).view(rows, -1, _BLOCK)
    block, within = _invert(blocks.sum(-1), uniforms)
    place, _ = _invert(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], within)
    return (block * _BLOCK + place).clamp_(max=vocabulary - 1)


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry that each draw falls in, and how far into it."""
    edges = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    targets = uniforms.clamp(max=1 - 2**-52) * edges[:, -1:]
    # Weights that are not finite find no entry. The caller sees them in the log-prob.
    upper = torch.searchsorted(edges, targets, right=True).clamp_(1, weights.shape[1])
    low, high = edges.gather(1, upper - 1), edges.gather(1, upper)
    return upper - 1, (targets - low) / (high - low)


def _truncate(probabilities: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Apply top-k, and then top-p to what is left."""
    vocabulary = probabilities.shape[-1]
    top_k = [min(row.top_k, vocabulary) if row.top_k > 0 else vocabulary for row in settings]
    ranked, order = probabilities.topk(max(top_k))
    ranked = ranked * (torch.arange(max(top_k), device=order.device) < order.new_tensor(top_k)[:, None])
    cumulative = ranked.cumsum(-1, dtype=torch.float64)
    wanted = cumulative.new_tensor([row.top_p for row in settings])[:, None] * cumulative[:, -1:]
    return torch.zeros_like(probabilities).scatter_(-1, order, ranked * (cumulative - ranked < wanted))
