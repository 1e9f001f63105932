"""What transformers does not keep of the starting checkpoint: its config as written, and tensors such as MTP's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor

_SCALE = "_scale_inv"


class OriginalTensors:
    def __init__(self, path: str) -> None:
        folder = Path(transformers.utils.cached_file(path, "config.json")).parent
        self.config = json.loads((folder / "config.json").read_bytes())
        quantisation = self.config.pop("quantization_config", None) or {}
        self._block = quantisation.get("weight_block_size") or ()
        files = [safe_open(file, "pt") for file in sorted(folder.glob("model*.safetensors"))]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}

    def completing(self, trained: Iterator[tuple[str, Tensor]], module: Any) -> Iterator[tuple[str, Tensor]]:
        """Yield the model's tensors, and then the original's others."""
        left, is_matched = dict(self._files), True
        for name, tensor in trained:
            # Some checkpoints are of the backbone alone.
            if name not in self and (bare := name.removeprefix(f"{module.base_model_prefix}.")) in self:
                name = bare
            is_matched &= left.pop(name, None) is not None
            yield name, tensor
        # Otherwise what is left may be the trained weights in another form.
        for name in left if is_matched else ():
            if not name.endswith(_SCALE):
                yield name, self._plain(name)

    def _plain(self, name: str) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        if name + _SCALE not in self:
            return tensor
        scales: Tensor = self._files[name + _SCALE].get_tensor(name + _SCALE).float()
        for axis, size in enumerate(self._block):
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, tensor.shape[axis])
        return tensor.float() * scales
