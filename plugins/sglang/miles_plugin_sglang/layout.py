"""The tensors that SGLang knows how to load. It reports success for any other name, and ignores it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor

from miles_core import InputError, MilesError


def weight_files(folder: Path) -> list[Path]:
    """Ask before a server is given the folder: it would look a missing one up on the hub."""
    if files := sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        return files
    raise MilesError(f"the folder {folder} {'holds no weights' if folder.is_dir() else 'does not exist'}.")


@dataclass(frozen=True)
class Layout:
    shapes: Mapping[str, tuple[int, ...]]

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Read the layout of the checkpoint that the servers start from."""
        shapes: dict[str, tuple[int, ...]] = {}
        try:
            for path in weight_files(folder):
                if path.suffix == ".bin":
                    tensors = torch.load(path, map_location="meta", weights_only=True)
                    shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
                    continue
                with safe_open(path, "pt") as file:
                    shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except Exception as error:
            raise InputError(f"Cannot read the weights of the model {folder}: {error}") from None
        return cls(shapes)

    def check(self, name: str, tensor: Tensor) -> None:
        # Some checkpoints, such as GPT-2's, leave the base model's prefix out.
        shape = self.shapes.get(name, self.shapes.get(name.partition(".")[2]))
        if shape is None:
            raise MilesError(f"the model's checkpoint has no tensor {name}, so SGLang might drop it without a word.")
        if shape != tuple(tensor.shape):
            raise MilesError(f"{name} has the shape {tuple(tensor.shape)}, but {shape} in the model's checkpoint.")
