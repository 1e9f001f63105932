"""Digests of what each module computes, to find where engine and trainer part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def tracing(module: Any) -> Iterator[dict[str, list[int]]]:
    """Collect the digests of one sequence, whose positions may come in several passes."""
    trace: dict[str, list[int]] = {}

    def note(name: str, _module: Any, _arguments: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.ndim >= 3:
            bits = output[0].flatten(1).float().view(torch.int32).long()
            odd = 2 * torch.arange(bits.shape[1], device=bits.device) + 1
            trace.setdefault(name, []).extend((bits * odd).sum(1).tolist())

    with ExitStack() as hooks:
        for name, part in module.named_modules():
            hooks.enter_context(part.register_forward_hook(partial(note, name)))
        yield trace
