"""The arithmetic that a gradient pass needs, and the rate at which the device can do it."""

import time
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_LEAST_SECONDS = 0.01


@dataclass
class Work:
    tokens: int = 0
    attended: int = 0
    """It counts the pairs of a token and one that it sees."""
    logit_rows: int = 0

    def flops(self, model: Any) -> float:
        """Count forward and backward, without what is recomputed. A frozen weight has no gradient to compute."""
        architecture, module = model.architecture, model.module
        embedding, head = module.get_input_embeddings().weight, module.get_output_embeddings().weight
        total = (4.0 + 2 * head.requires_grad) * head.numel() * self.logit_rows
        for name, weight in model.backbone.named_parameters():
            if weight.ndim >= 2 and weight is not embedding and weight is not head:
                is_stacked = weight.ndim == 3 and ".experts." in name
                share = getattr(architecture, "num_experts_per_tok", 1) / len(weight) if is_stacked else 1
                total += (4 + 2 * weight.requires_grad) * weight.numel() * share * self.tokens
        heads = getattr(architecture, "num_attention_heads", 0)
        width = getattr(architecture, "head_dim", None) or architecture.hidden_size // max(1, heads)
        return float(total + 12 * architecture.num_hidden_layers * heads * width * self.attended)


@cache
def best_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """Measure the FLOP/s of a large matrix product, since no table has every device."""
    size = 128
    while True:
        # Not constants, on which a GPU draws less power and runs faster.
        matrix = torch.randn(size, size, generator=torch.Generator(device), device=device, dtype=dtype)
        times = []
        for _ in range(3):
            started = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            times.append(time.perf_counter() - started)
        if min(times) >= _LEAST_SECONDS or size >= 8192:
            return 2 * size**3 / min(times)
        size *= 2
