"""Reading and writing a Hugging Face folder, a tensor at a time."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from miles_core import InputError, loading_model

_FILE_BYTES = 2 * 2**30


class ModelFiles:
    def __init__(self, path: str) -> None:
        self._path = path
        with loading_model(path):
            is_here = Path(path).is_dir()
            self.folder = Path(
                path if is_here else snapshot_download(path, allow_patterns=["*.json", "model*.safetensors"])
            )
            if (index := self.folder / "model.safetensors.index.json").exists():
                names = set(json.loads(index.read_bytes())["weight_map"].values())
            elif (self.folder / "model.safetensors").exists():
                names = {"model.safetensors"}
            else:
                raise InputError(f"The trainer megatron reads safetensors, and the model {path} has none.")
            files = [safe_open(self.folder / name, "pt") for name in names]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise InputError(f"The model {self._path} lacks its weight {name}.")
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor


def write_model(folder: Path, weights: Iterable[tuple[str, Tensor]], architecture: Any) -> None:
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
    architecture.save_pretrained(folder)
