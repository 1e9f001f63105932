"""Completing the folder that a trainer exported, and checking that it holds the whole model."""

import json
import math
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from miles_bundled_vision import ADAPTERS_SETTINGS

from miles_core import MilesError, ModelInfo, model_class

_SIDE_FILES = (
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_IF_PRESENT = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


def add_side_files(folder: Path, model: ModelInfo, has_own_template: bool) -> None:
    import transformers

    for each in filter(Path.is_dir, (folder, folder / "adapter")):
        model.tokenizer.save_pretrained(each)
    # A processor would prefer this file to the template that was trained with.
    outdated = () if has_own_template else ("chat_template.json",)
    for name in (name for name in _SIDE_FILES if name not in outdated and not (folder / name).exists()):
        # Copied as they are, because transformers refuses to write some settings that it reads.
        if original := transformers.utils.cached_file(model.path, name, **_IF_PRESENT):
            shutil.copyfile(original, folder / name)
    _declare_master_weights(folder)


def keep_processor_settings(folder: Path, settings: Mapping[str, object]) -> None:
    """Write --processor-kwargs where transformers reads them, so that the export sees images as it was trained to."""
    if settings and (folder / "adapter").is_dir():
        (folder / "adapter" / ADAPTERS_SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
    for name, key in (("processor_config.json", "image_processor"), ("preprocessor_config.json", None)):
        if settings and (path := folder / name).is_file():
            stored = json.loads(path.read_bytes())
            (stored.get(key, {}) if key else stored).update(settings)
            path.write_text(json.dumps(stored, indent=2) + "\n")


def _declare_master_weights(folder: Path) -> None:
    """A trainer's config names the type that it computes in, to which transformers would round float32 weights."""
    from safetensors import SafetensorError, safe_open

    types = set()
    # `what_is_missing` reports a file that is damaged.
    with suppress(SafetensorError):
        for path in folder.glob("model*.safetensors"):
            with safe_open(path, "pt") as tensors:
                types |= {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
    if "F32" in types and types.isdisjoint({"BF16", "F16"}) and (path := folder / "config.json").is_file():
        config = json.loads(path.read_bytes())
        for part in (config, *(own for own in config.values() if isinstance(own, dict))):
            part |= {key: "float32" for key in ("dtype", "torch_dtype") if key in part}
        config["dtype"] = "float32"
        path.write_text(json.dumps(config, indent=2) + "\n")


def what_is_missing(folder: Path, trust_remote_code: bool) -> str | None:
    """It reads only the files' headers, and builds the model without its weights."""
    try:
        _check(folder, trust_remote_code)
    except Exception as error:
        return (str(error) if isinstance(error, MilesError) else f"{type(error).__name__}: {error}").rstrip(".")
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
        model = model_class(architecture).from_config(architecture, trust_remote_code=trust_remote_code)
    # Tied weights have several names, and need only one.
    named = dict(model.named_parameters(remove_duplicate=False))
    found = {id(named[name]) for name in named.keys() & stored.keys() if stored[name] == named[name].shape}
    missing = {name: weight.numel() for name, weight in model.named_parameters() if id(weight) not in found}
    # transformers renames, stacks and turns some tensors as it loads them, so those can only be counted.
    turned = {name for name, own in named.items() if own.ndim == 3 and stored.get(name) == own.mT.shape != own.shape}
    renamed = sum(math.prod(stored[name]) for name in stored.keys() - model.state_dict().keys() | turned)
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
