"""The starting model, in the form in which SGLang computes what transformers does."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from miles_core import RunContext, loading_model


def starting_folder(context: RunContext) -> Path:
    """SGLang takes every safetensors file for the model's, so it gets links to all but an adapter's files."""
    folder = context.model.folder()
    if not any(folder.glob("adapter_model.*")):
        return folder
    links = (context.folder or Path(_scratch().name)) / ".partial-starting-model" / folder.name
    links.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        if not file.name.startswith("adapter_"):
            (links / file.name).unlink(missing_ok=True)
            (links / file.name).symlink_to(file)
    return links


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="miles-sglang-")


def architecture_of(context: RunContext) -> Any:
    import transformers

    path, trust = context.model.path, context.config.model.trust_remote_code
    with loading_model(path):
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)


def config_overrides(context: RunContext) -> dict[str, Any]:
    """SGLang applies dynamic scaling to all positions, and transformers only past a length that no run reaches."""
    rope = getattr(architecture_of(context), "rope_parameters", None) or {}
    if rope.get("rope_type") != "dynamic" or "alpha" in rope or rope["factor"] == 1:
        return {}
    return {"rope_parameters": rope | {"factor": 1.0}}
