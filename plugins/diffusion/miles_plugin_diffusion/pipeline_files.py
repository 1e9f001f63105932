"""A diffusers pipeline on disk or on the hub: its configs, its files, and loading its parts."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miles_core import InputError

if TYPE_CHECKING:
    import torch

INDEX, TRANSFORMER = "model_index.json", "transformer"


class PipelineFiles:
    """Of a pipeline on the hub, only `folder` and what needs it download the weights."""

    def __init__(self, path: str, flag: str = "--hf-checkpoint") -> None:
        self.path, self._flag = path, flag

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:
            where = "" if Path(self.path).is_dir() else ", which is no folder, from the hub"
            raise InputError(f"Cannot load the pipeline {self.path} ({self._flag}){where}: {error!s:.600}") from error

    def _json(self, name: str) -> dict[str, Any]:
        from huggingface_hub import hf_hub_download

        with self._reading():
            file = Path(self.path, name) if Path(self.path).is_dir() else Path(hf_hub_download(self.path, name))
            return dict(json.loads(file.read_bytes()))

    @cached_property
    def index(self) -> dict[str, Any]:
        if (own := Path(self.path)).is_absolute() and not own.is_dir():
            raise InputError(f"{self._flag} {self.path} is no folder. Give a diffusers pipeline, or its hub name.")
        if own.is_dir() and not (own / INDEX).is_file():
            hint = f" The pipeline of that run is in {own / 'hf'}." if (own / "hf").is_dir() else ""
            raise InputError(f"{self._flag} {self.path} is not a diffusers pipeline: it has no {INDEX}.{hint}")
        return self._json(INDEX)

    @property
    def parts(self) -> dict[str, list[str]]:
        """It holds the library and the class of each part that the pipeline has."""
        return {name: own for name, own in self.index.items() if isinstance(own, list) and name[0] != "_" and all(own)}

    def config_of(self, part: str) -> dict[str, Any]:
        return self._json(f"{part}/{'scheduler_' * (part == 'scheduler')}config.json")

    @cached_property
    def folder(self) -> Path:
        if self.index and Path(self.path).is_dir():
            return Path(self.path)
        from diffusers import DiffusionPipeline

        with self._reading():
            return Path(DiffusionPipeline.download(self.path))

    def files_of(self, part: str) -> list[Path]:
        """Return those that `from_pretrained` reads, and so no variant such as `model.fp16.safetensors`."""
        files = sorted(file for file in (self.folder / part).iterdir() if file.is_file())
        unread = (".bin",) if any(file.suffix == ".safetensors" for file in files) else ()
        return [
            file for file in files if file.suffix not in unread and not (".fp16" in file.name or ".bf16" in file.name)
        ]

    def without_weights(self, part: str) -> Any:
        """Build a model on the device `meta`."""
        import diffusers
        import torch
        import transformers

        library, name = self.parts[part]
        with self._reading(), torch.device("meta"):
            if library == "diffusers":
                return getattr(diffusers, name).from_config(self.config_of(part))
            kind = getattr(transformers, name)
            return kind(kind.config_class.from_dict(self.config_of(part)))

    def load_transformer(self, dtype: torch.dtype) -> Any:
        import diffusers

        diffusers.utils.logging.disable_progress_bar()
        with self._reading():
            kind = getattr(diffusers, self.parts[TRANSFORMER][1])
            model, report = kind.from_pretrained(self.folder / TRANSFORMER, dtype=dtype, output_loading_info=True)
        for name in report["missing_keys"]:
            raise InputError(f"The transformer of {self.path} ({self._flag}) lacks the weight {name}.")
        return model.requires_grad_(False)

    def load(self, dtype: torch.dtype) -> Any:
        import diffusers
        import transformers

        transformers.utils.logging.disable_progress_bar()
        absent = {name: None for name, own in self.index.items() if own == [None, None]}
        with self._reading():
            transformer = self.load_transformer(dtype)
            return diffusers.DiffusionPipeline.from_pretrained(
                self.folder, dtype=dtype, transformer=transformer, **absent
            )
