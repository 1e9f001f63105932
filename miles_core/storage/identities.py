"""Recognising, by their content, the models that a resume loads again because no checkpoint holds them."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core.specs.model import ModelKind, ModelSource
from miles_core.storage.digests import digests_of, has_digest, hub_digest
from miles_core.types.errors import InputError

Identities = dict[str, dict[str, str]]
"""For each role, it holds the digest of each file that defines its model."""

_FORMAT_1_SAMPLE_BYTES = 1 << 20


class FrozenModels:
    """These are the starting model, under the name `model`, and the models of the roles."""

    def __init__(self, sources: Mapping[str, ModelSource], kind: ModelKind, accepted: tuple[str, ...]) -> None:
        self._sources, self._accepted = {role: own for role, own in sources.items() if own.is_reloaded}, accepted
        self._files = {role: kind.files(own, is_actor=role == "model") for role, own in self._sources.items()}
        files = {file for named in self._files.values() for file in named.values()}
        digests = {file: digest for file in files if (digest := hub_digest(file))}
        try:
            digests |= digests_of(files - digests.keys())
        except OSError as error:
            raise InputError(f"Cannot read a model's file: {error}") from None
        self.identities: Identities = {
            role: {name: digests[file] for name, file in named.items()} for role, named in self._files.items()
        }

    def check_against(self, state: Mapping[str, Any], checkpoint: Path) -> None:
        """Refuse a model that is not the one in a checkpoint's state, unless the user has accepted that very one."""
        for role, source in self._sources.items():
            paths = [source.path, *filter(None, [source.adapter])]
            if state["format"] == 1:
                changed = ["the weights"] if _differs_from_format_1(state, role, paths) else []
            else:
                changed = self._changed_files(role, state["models"].get(role))
            if not changed:
                continue
            problem = (
                f"The run of {checkpoint} had another {'starting model' if role == 'model' else role}: "
                f"{' with '.join(paths)} ({source.flag}) is a different one, in {', '.join(changed[:3])}."
            )
            # What has been trained means nothing on other weights.
            if source.is_trained and any(name.endswith(("weights", "tensors", ".bin")) for name in changed):
                raise InputError(f"{problem} Give the one that it had, or start a new run.")
            code = hashlib.sha256(json.dumps(self.identities[role], sort_keys=True).encode()).hexdigest()[:12]
            if (accepted := f"{role}-{code}") not in self._accepted:
                words = " ".join([*self._accepted, accepted])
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
