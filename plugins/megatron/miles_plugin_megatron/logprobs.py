"""Log-probs and entropies from a head that is split by vocabulary. No rank ever holds a token's whole logits."""

from typing import Any

import torch
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def vocabulary_parallel_scores(
    states: Tensor, head: Tensor, targets: Tensor, vocab_size: int, temperature: float, chunk_size: int, group: Any
) -> Tensor:
    """Return the targets' log-probs over the entropies, as [2, tokens], the same on all ranks of the group."""
    first = group.rank() * len(head)
    size = chunk_size if chunk_size > 0 else max(1, len(states))
    chunks = [
        checkpoint(
            _sums,
            part,
            head,
            tokens - first,
            vocab_size - first,
            temperature,
            use_reentrant=False,
            preserve_rng_state=False,
        )
        for part, tokens in zip(states.split(size), targets.split(size), strict=True)
    ]
    peak, total, weighted, chosen, is_here = torch.cat(chunks, 1)
    highest = peak.detach().clone()
    torch.distributed.all_reduce(highest, torch.distributed.ReduceOp.MAX, group)
    shift = peak.detach() - highest
    own = torch.stack([total * shift.exp(), (weighted + shift * total) * shift.exp(), (chosen + shift) * is_here])
    total, weighted, chosen = reduce_from_tensor_model_parallel_region(own, group)
    return torch.stack([chosen - total.log(), total.log() - weighted / total])


def _sums(states: Tensor, head: Tensor, tokens: Tensor, real_rows: int, temperature: float) -> Tensor:
    """Sum over this rank's tokens, less the padding, and relative to its own highest logit."""
    logits = torch.nn.functional.linear(states, head)[:, :real_rows].float() / temperature
    peak = logits.detach().amax(1, keepdim=True)
    logits = logits - peak
    weights, within = logits.exp(), tokens.clamp(0, logits.shape[1] - 1)
    chosen = logits.gather(1, within[:, None])[:, 0]
    return torch.stack([peak[:, 0], weights.sum(1), (weights * logits).sum(1), chosen, (within == tokens).float()])
