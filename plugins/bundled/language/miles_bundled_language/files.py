"""The files that define a Hugging Face language model."""

import json
from pathlib import Path

from miles_core import Config, ModelSource, loading_model

_CONFIGS = ("config.json", "adapter_config.json")
_PROCESSOR = ("processor_config.json", "preprocessor_config.json")
_FOR_TEXT = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
_OLDER_TOKENIZERS = ("vocab.*", "merges.txt", "*.model", "*.tiktoken")


def defining_files(source: ModelSource, is_actor: bool, config: Config) -> dict[str, Path]:
    folder = _on_this_machine(source.path)
    files = _weights_and_configs(folder)
    if config.model.trust_remote_code:
        files += _own_code(source.path, folder)
    adapted = _weights_and_configs(_on_this_machine(source.adapter)) if source.adapter else []
    if is_actor:
        files += _files_for_text(folder) + [folder / name for name in _PROCESSOR if (folder / name).is_file()]
        # The starting adapter's weights are in the checkpoint, but its tokenizer is not.
        adapted = _files_for_text(Path(start)) if (start := config.lora.adapter_path) else []
    named = {file.name: file for file in sorted(files)} | {f"adapter/{file.name}": file for file in adapted}
    template = config.model.chat_template if is_actor else None
    return named | ({"--chat-template": Path(template)} if template else {})


def _on_this_machine(path: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(path).is_dir():
        return Path(path)
    with loading_model(path):
        for suffix in ("safetensors", "bin"):
            weights = [f"{stem}*.{suffix}" for stem in ("model", "pytorch_model", "adapter_model")]
            wanted = [*weights, *_CONFIGS, *_PROCESSOR]
            folder = Path(snapshot_download(path, allow_patterns=wanted, ignore_patterns="*/*"))
            if any(file for pattern in weights for file in folder.glob(pattern)):
                break
    return folder


def _weights_and_configs(folder: Path) -> list[Path]:
    """As transformers does, it takes pickled weights only where there are no others, and never Mistral's own copy."""
    weights = [file for file in folder.glob("*.safetensors") if not file.name.startswith("consolidated")]
    if all(file.name.startswith("adapter_") for file in weights):
        weights += folder.glob("*_model*.bin")
    return sorted([*weights, *(file for name in _CONFIGS for file in folder.glob(name))])


def _files_for_text(folder: Path) -> list[Path]:
    vocabulary = ("tokenizer.json",) if (folder / "tokenizer.json").exists() else _OLDER_TOKENIZERS
    return sorted(file for pattern in (*_FOR_TEXT, *vocabulary) for file in folder.glob(pattern))


def _own_code(path: str, folder: Path) -> list[Path]:
    from transformers.utils import cached_file

    with loading_model(path):
        classes = json.loads((folder / "config.json").read_bytes()).get("auto_map", {})
        # `repository--module.Class` is code from elsewhere.
        modules = {name.partition(".")[0] for name in classes.values() if isinstance(name, str) and "--" not in name}
        return [Path(cached_file(path, f"{module}.py")) for module in modules]
