"""Writing weights in the layout of a Hugging Face folder."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_FILE_BYTES = 2 * 2**30


def write_weights(folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Write them as they come, to `model.safetensors` or to shards with an index. Only one file's are held at once."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    held: dict[str, Tensor] = {}
    places: dict[str, str] = {}
    total = 0

    def flush(name: str) -> None:
        save_file(held, folder / name, {"format": "pt"})
        places.update(dict.fromkeys(held, name))
        held.clear()

    def next_name() -> str:
        return f"model-{len(set(places.values())) + 1:05d}.safetensors"

    size = 0
    for name, weight in weights:
        if held and size + weight.nbytes > _FILE_BYTES:
            flush(next_name())
            size = 0
        held[name] = weight.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size, total = size + weight.nbytes, total + weight.nbytes
    if places:
        flush(next_name())
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        flush("model.safetensors")
