"""Reading a Hugging Face folder, a tensor at a time."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor

from miles_core import InputError, loading_model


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
