"""Trying each operation on this machine, at the model's sizes, before a run relies on it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from miles_core import InputError
from miles_plugin_true_on_policy import operations
from miles_plugin_true_on_policy.cpu_kernels import one_thread

_ROWS = 131
_PARTS = (slice(0, 1), slice(63, 66), slice(5, 45), slice(130, 131))


@torch.no_grad()
def check_invariance(module: Any, device: torch.device, dtype: torch.dtype) -> None:
    """A few rows alone, on one thread, must get the bits that they get among many."""
    architecture, generator = module.config, torch.Generator().manual_seed(0)
    hidden, width = architecture.hidden_size, module.base_model.layers[0].self_attn.head_dim

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    states, inner, weight = (
        random(_ROWS, hidden),
        random(_ROWS, architecture.intermediate_size),
        random(hidden, architecture.intermediate_size),
    )
    logits, positions = random(_ROWS, architecture.vocab_size).float(), torch.arange(_ROWS, device=device)[None]
    query = random(2, architecture.num_attention_heads, _ROWS, width)
    key, value = random(2, 2, architecture.num_key_value_heads, _ROWS, width)

    def attend(part: slice) -> Tensor:
        # Alone, it also has fewer keys and no second sequence.
        count = 2 if part.stop is None else 1
        known = key[:count, :, : part.stop], value[:count, :, : part.stop], positions.expand(count, -1)[:, part]
        return operations.attention(query[:count, :, part], *known, width**-0.5)[0].transpose(0, 1)

    trials: dict[str, Callable[[slice], Tensor]] = {
        "matrix product": lambda part: operations.linear(inner[part], weight),
        "normalisation": lambda part: operations.normalise(states[part], 1e-6),
        "activation": lambda part: operations.silu(inner[part]),
        "log-softmax": lambda part: operations.log_softmax(logits[part]),
        "softmax of a router": lambda part: logits[part, :64].softmax(-1),
        "rotary embedding": lambda part: torch.cat(module.base_model.rotary_emb(states.float(), positions[:, part]), 2)[
            0
        ],
        "attention": attend,
    }
    for name, trial in trials.items():
        together = trial(slice(None))
        with one_thread() if device.type == "cpu" else nullcontext():
            if not all(trial(part).equal(together[part]) for part in _PARTS):
                raise InputError(
                    f"On this {'processor' if device.type == 'cpu' else 'GPU'} the {name} depends on the batch, so "
                    "the run cannot be exactly on-policy. On a CPU, --threads 1 or MKL_CBWR=AUTO,STRICT may cure that."
                )
