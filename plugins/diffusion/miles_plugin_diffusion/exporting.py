"""Writing the transformer and its adapter as diffusers reads them."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file
from torch import Tensor

from miles_plugin_diffusion.pipeline_files import TRANSFORMER, PipelineFiles


def on_the_host(weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    return {name: weight.to("cpu", torch.float32, copy=True).contiguous() for name, weight in weights}


def write_transformer(folder: Path, pipeline: PipelineFiles, weights: dict[str, Tensor]) -> None:
    (own := folder / TRANSFORMER).mkdir()
    shutil.copyfile(pipeline.folder / TRANSFORMER / "config.json", own / "config.json")
    save_torch_state_dict(weights, own, filename_pattern="diffusion_pytorch_model{suffix}.safetensors")


def write_adapter(folder: Path, factors: dict[str, Tensor]) -> None:
    """The factors have the scale in them, so the file means the same to a program that reads no alpha."""
    (own := folder / "adapter").mkdir()
    named = {f"{TRANSFORMER}.{name}": factor for name, factor in factors.items()}
    save_file(named, own / "pytorch_lora_weights.safetensors", {"format": "pt"})
