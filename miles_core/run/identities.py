"""Recognising, by their content, the models that a resume loads again because no checkpoint holds them."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core.config.schema import Config
from miles_core.errors import InputError
from miles_core.rollout.model import loading_model
from miles_core.run.digests import digests_of, has_digest, hub_digest

Identities = dict[str, dict[str, str]]
"""By role: the digest of each file that defines its model."""

_FLAGS = {"model": "--hf-checkpoint", "reference": "--ref-load", "teacher": "--teacher-load", "critic": "--critic-load"}
_CONFIGS = ("config.json", "adapter_config.json")
_FOR_TEXT = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
_OLDER_TOKENIZERS = ("vocab.*", "merges.txt", "*.model", "*.tiktoken")
_FORMAT_1_SAMPLE_BYTES = 1 << 20


class FrozenModels:
    """Those of a run whose loss reads these inputs."""

    def __init__(self, config: Config, inputs: frozenset[str]) -> None:
        self._config, start = config, config.model.path
        roles = {"model": [start]}
        if "ref_logprobs" in inputs and config.reference_mode != "ema":
            has_own = config.lora.adapter_is_model and config.ref.load is None and config.ref.mode is None
            adapter = config.lora.adapter_path if has_own else config.ref.lora_adapter_path
            roles["reference"] = [config.ref.load or start, adapter]
        if "teacher_logprobs" in inputs:
            roles["teacher"] = [config.teacher.load, config.teacher.lora_adapter_path]
        if "values" in inputs and config.lora.rank:
            roles["critic"] = [config.critic.load or start]
        self._paths = {role: [path for path in paths if path] for role, paths in roles.items()}
        self._files = {role: self._files_of(role, *paths) for role, paths in self._paths.items()}
        files = {file for named in self._files.values() for file in named.values()}
        digests = {file: digest for file in files if (digest := hub_digest(file))}
        try:
            digests |= digests_of(files - digests.keys())
        except OSError as error:
            raise InputError(f"Cannot read a model's file: {error}") from None
        self.identities: Identities = {
            role: {name: digests[file] for name, file in named.items()} for role, named in self._files.items()
        }

    def _files_of(self, role: str, path: str, adapter: str | None = None) -> dict[str, Path]:
        folder = _on_this_machine(path)
        files = _weights_and_configs(folder)
        if self._config.model.trust_remote_code:
            files += _own_code(path, folder)
        adapted = _weights_and_configs(_on_this_machine(adapter)) if adapter else []
        if role == "model":
            files += _files_for_text(folder)
            # The starting adapter's weights are in the checkpoint, but its tokenizer is not.
            adapted = _files_for_text(Path(start)) if (start := self._config.lora.adapter_path) else []
        return {file.name: file for file in sorted(files)} | {f"adapter/{file.name}": file for file in adapted}

    def check_against(self, state: Mapping[str, Any], checkpoint: Path) -> None:
        """Refuse a model that is not the one in a checkpoint's state, unless the user has accepted that very one."""
        for role, paths in self._paths.items():
            if state["format"] == 1:
                changed = ["the weights"] if _differs_from_format_1(state, role, paths) else []
            else:
                changed = self._changed_files(role, state["models"].get(role))
            if not changed:
                continue
            problem = (
                f"The run of {checkpoint} had another {'starting model' if role == 'model' else role}: "
                f"{' with '.join(paths)} ({_FLAGS[role]}) is a different one, in {', '.join(changed[:3])}."
            )
            # What has been trained means nothing on other weights.
            if role in ("model", "critic") and any(name.endswith(("weights", "tensors", ".bin")) for name in changed):
                raise InputError(f"{problem} Give the one that it had, or start a new run.")
            code = hashlib.sha256(json.dumps(self.identities[role], sort_keys=True).encode()).hexdigest()[:12]
            if (accepted := f"{role}-{code}") not in self._config.run.accept_models:
                words = " ".join([*self._config.run.accept_models, accepted])
                raise InputError(f"{problem} Give the one that it had or, to change it, add --accept-models {words}.")
            logger.info("Changed since the checkpoint: the {} is now {}.", role, " with ".join(paths))
        # A role that is idle now is still known when it comes back.
        self.identities = state.get("models", {}) | self.identities

    def _changed_files(self, role: str, saved: Mapping[str, str] | None) -> list[str]:
        if saved is None:
            return []
        files, own = self._files[role], self.identities[role]

        def is_same(name: str) -> bool:
            return name in own and name in saved and has_digest(files[name], own[name], saved[name])

        names = sorted({*own, *saved})
        with ThreadPoolExecutor() as pool:
            return [name for name, same in zip(names, pool.map(is_same, names), strict=True) if not same]


def _on_this_machine(path: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(path).is_dir():
        return Path(path)
    with loading_model(path):
        for suffix in ("safetensors", "bin"):
            weights = [f"{stem}*.{suffix}" for stem in ("model", "pytorch_model", "adapter_model")]
            folder = Path(snapshot_download(path, allow_patterns=[*weights, *_CONFIGS], ignore_patterns="*/*"))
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


def _differs_from_format_1(state: Mapping[str, Any], role: str, paths: list[str]) -> bool:
    """That format knew a folder by two samples of each weights file, a hub model by its name, and no critic."""
    saved = state.get(role) or (state["model"] if role == "reference" else None)
    return saved not in (None, "+".join(map(_format_1_identity, paths)))


def _format_1_identity(path: str) -> str:
    if not Path(path).is_dir():
        return path
    digest = hashlib.sha256()
    for file in sorted([*Path(path).glob("*.safetensors"), *Path(path).glob("*_model*.bin")]):
        with file.open("rb") as stream:
            for offset in (0, file.stat().st_size // 2):
                stream.seek(offset)
                digest.update(stream.read(_FORMAT_1_SAMPLE_BYTES))
    return digest.hexdigest()
