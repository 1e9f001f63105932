"""Lets an unmodified SGLang start where its GPU kernel package is not installed, as on a laptop.

In a full installation none of this takes effect.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import sys
import types
from pathlib import Path
from typing import Any

# SGLang imports these at start-up, and calls none of them to serve text and images.
_UNUSED = """IPython compressed_tensors gguf jsonschema openai_harmony sentencepiece sgl_kernel soundfile
torchvision tvm_ffi xgrammar"""


class _Absent(type):
    """A name that can be imported and inherited from, but raises when it is called."""

    def __getattr__(cls, name: str) -> Any:
        return _absent(cls.__name__, name)

    def __get_pydantic_core_schema__(cls, *_: Any) -> dict[str, str]:
        return {"type": "none"}

    def __call__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(f"{cls.__name__} was called, but its package is not installed")


def _absent(owner: str, name: str) -> _Absent:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}", (), {})


class _EmptyPackage(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        return _absent(self.__name__, name)


class _EmptyPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self._names = {name for name in _UNUSED.split() if importlib.util.find_spec(name) is None}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        is_absent = name.partition(".")[0] in self._names
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _EmptyPackage(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def _skip_other_models(model: Path) -> None:
    """SGLang would import every model that it ships, which is slow, and many of those need more packages."""
    package: Any = importlib.util.find_spec("sglang")
    shipped = list(Path(package.submodule_search_locations[0], "srt", "models").glob("*.py"))
    classes = [f"class {name}(" for name in json.loads((model / "config.json").read_bytes()).get("architectures") or ()]
    skipped = [file.stem for file in shipped if not any(own in file.read_text("utf-8") for own in classes)]
    if len(skipped) < len(shipped):
        os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(skipped))


def _process_images_with_pillow() -> None:
    """transformers falls back to Pillow for images by itself, but has no video processor without torchvision."""
    import transformers

    # The answer is cached, so it is asked before the empty package exists.
    if not transformers.utils.is_torchvision_available():
        transformers.AutoProcessor  # noqa: B018 (loading it swaps the module object)
        processor: Any = transformers.ProcessorMixin
        with_video = processor.get_attributes.__func__
        processor.get_attributes = classmethod(lambda kind: [own for own in with_video(kind) if "video" not in own])
        ignoring = types.SimpleNamespace(register=lambda *_, **__: None)
        vars(sys.modules["transformers"])["AutoImageProcessor"] = ignoring
        images = "sglang.srt.multimodal.exact_gpu_image_preprocess"
        sys.modules[images] = _EmptyPackage(images)


def _keep_tensors_on_the_cpu() -> None:
    """SGLang's weight checker moves what it compares to a GPU, and its LoRA and its record of routes pin memory."""
    import torch

    if torch.version.cuda is None:
        for method in ("cuda", "pin_memory"):
            setattr(torch.Tensor, method, lambda tensor, *_, **__: tensor)
        for name in ("empty", "zeros", "full", "tensor", "arange"):
            setattr(torch, name, _unpinned(getattr(torch, name)))
        vars(torch.cuda)["cudart"] = lambda: types.SimpleNamespace(cudaHostRegister=lambda *_: 0)


def _unpinned(make: Any) -> Any:
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def _name_absent_operators() -> None:
    """Some models look their CPU kernels up as they are imported."""
    import torch

    class Operators(torch._ops._OpNamespace):
        def __getattr__(self, name: str) -> Any:
            return _absent("sgl_kernel", name) if name.endswith("_cpu") else super().__getattr__(name)

    torch.ops.sgl_kernel.__class__ = Operators


def adapt_if_needed(model: Path | None) -> None:
    """The first process is told the model, and the others inherit what it has found."""
    if importlib.util.find_spec("sgl_kernel") is None:
        if model is not None:
            _skip_other_models(model)
        _keep_tensors_on_the_cpu()
        _process_images_with_pillow()
        sys.meta_path.append(_EmptyPackages())
        _name_absent_operators()
