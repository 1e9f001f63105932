"""Whether a folder that a trainer exported holds the whole model."""

import json
import math
from pathlib import Path

from miles_core.errors import MilesError, describe


def what_is_missing(folder: Path, trust_remote_code: bool) -> str | None:
    """It reads only the files' headers, and builds the model without its weights."""
    try:
        _check(folder, trust_remote_code)
    except Exception as error:
        return describe(error).rstrip(".")
    return None


def _check(folder: Path, trust_remote_code: bool) -> None:
    import torch
    import transformers

    stored = _shapes(folder)
    if not (folder / "config.json").is_file():
        raise MilesError("it has no config.json")
    architecture = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if getattr(architecture, "quantization_config", None):
        return  # Its tensors are packed.
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(architecture, trust_remote_code=trust_remote_code)
    # Tied weights have several names, and need only one.
    named = dict(model.named_parameters(remove_duplicate=False))
    found = {id(named[name]) for name in named.keys() & stored.keys() if stored[name] == named[name].shape}
    missing = {name: weight.numel() for name, weight in model.named_parameters() if id(weight) not in found}
    # transformers renames and stacks some tensors as it loads them, so those can only be counted.
    renamed = sum(math.prod(stored[name]) for name in stored.keys() - model.state_dict().keys())
    if sum(missing.values()) > renamed:
        raise MilesError(f"it lacks weights of its model, such as {next(iter(missing))}")


def _shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    import torch
    from safetensors import safe_open

    shapes: dict[str, tuple[int, ...]] = {}
    for file in _weight_files(folder):
        if file.suffix == ".bin":
            shapes |= {name: tuple(t.shape) for name, t in torch.load(file, "meta", weights_only=True).items()}
            continue
        # It refuses a file that is cut short.
        with safe_open(file, "pt") as tensors:
            shapes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
    return shapes


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in set(json.loads(index.read_bytes())["weight_map"].values())]
    raise MilesError("it has no weights")
