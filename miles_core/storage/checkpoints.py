"""The checkpoints of a run folder: `checkpoints/step-N/` with `state.json` and the trainer's files."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core.config.kept import checkpoint_folders, chosen_checkpoint
from miles_core.config.passed import shown
from miles_core.config.schema import RunSettings
from miles_core.plugins.plan import PLACES, Plan
from miles_core.storage import atomic
from miles_core.storage.digests import digests_of
from miles_core.storage.write_errors import CannotWrite, writing
from miles_core.types.errors import InputError, MilesError

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["step"])

    @property
    def started(self) -> datetime:
        return datetime.fromisoformat(self.state["started"])

    @property
    def trainer_folder(self) -> Path:
        return self.folder / "trainer"

    @property
    def remedy(self) -> str:
        """It says what to do if the checkpoint cannot be used."""
        return _remedy(self.folder)

    @classmethod
    def chosen(cls, run_folder: Path, settings: RunSettings) -> Checkpoint | None:
        """Return the one of --step or --best, or else the newest if there is any."""
        folder = chosen_checkpoint(run_folder, settings.step, settings.best)
        return cls.read(folder) if folder else None

    @classmethod
    def read(cls, folder: Path) -> Checkpoint:
        try:
            state = json.loads((folder / "state.json").read_bytes())
            if state["format"] > FORMAT_VERSION:
                raise InputError(
                    f"The checkpoint {folder} has format {state['format']}. Upgrade miles-core to read it."
                )
            if state["format"] == 1 and "digest" not in state:
                # It knew its files only by their sizes. `FrozenModels` reads its identities of models.
                state |= {"digests": {}, "unlogged": {}}
            elif state["digest"] != sealed(state)["digest"]:
                raise ValueError("state.json is not as it was written")
            _check_files(folder, state)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The checkpoint {folder} is damaged: {error}. {_remedy(folder)}") from None
        return cls(folder, state)

    def check_settings(self, plan: Plan) -> None:
        """Refuse changes that would break the saved state, and log the others."""
        for key, value in json.loads(json.dumps(plan.values)).items():
            setting, saved = plan.plugins.catalog.by_key[key], self.state["settings"].get(key, value)
            if saved != value and setting.fixed:
                raise InputError(f"{setting.label} may not change on resume: it was {saved} and is now {value}.")
            if saved != value and shown(saved) != shown(value) and key not in PLACES:
                # A warning is kept for the report, whose curves may change with the setting.
                level = "INFO" if key.startswith("run.") or key in ("train.steps", "train.epochs") else "WARNING"
                logger.log(
                    level, "Changed since the checkpoint: {} was {} and is now {}.", key, shown(saved), shown(value)
                )
        for slot, names in plan.config.providers.items():
            if shown(saved := self.state["chosen"].get(slot, list(names))) != shown(list(names)):
                if slot in ("source", "trainer"):
                    raise InputError(f"The {slot} may not change on resume: it was {saved[0]} and is now {names[0]}.")
                logger.warning("Changed since the checkpoint: the {} was {} and is now {}.", slot, saved, list(names))


def _remedy(folder: Path) -> str:
    kept = list(checkpoint_folders(folder.parent.parent).values())
    if kept[-1:] != [folder]:
        return "Choose another with --step."
    return f"Move it away to resume from {kept[-2].name}." if kept[1:] else "There is no earlier one."


def _check_files(folder: Path, state: dict[str, Any]) -> None:
    for name, size in state["files"].items():
        if (folder / name).stat().st_size != size:
            raise ValueError(f"{name} should have {size} bytes")
    found = digests_of([folder / name for name in state["digests"]])
    for name, digest in state["digests"].items():
        if found[folder / name] != digest:
            raise ValueError(f"{name} is not as it was written")


def sealed(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state as JSON gives it back, with the digest of all that it holds."""
    rest = json.loads(json.dumps({key: value for key, value in state.items() if key != "digest"}))
    return {**rest, "digest": hashlib.sha256(json.dumps(rest).encode()).hexdigest()}


async def save_checkpoint(
    run_folder: Path, state: dict[str, Any], plan: Plan, save_trainer: Callable[[Path], Awaitable[None]]
) -> Path:
    """Write a checkpoint, and return the folder of the trainer's files."""
    target = run_folder / "checkpoints" / f"step-{state['step']:06d}"
    try:
        with writing(target), atomic.writing_folder(target) as folder:
            (folder / "trainer").mkdir()
            await save_trainer(folder / "trainer")
            files = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
            digests = await asyncio.to_thread(digests_of, files.values())
            # Off the event loop, where episodes may be running.
            await asyncio.gather(*(asyncio.to_thread(atomic.sync, path) for path in files.values()))
            described = {
                "format": FORMAT_VERSION,
                "files": {name: path.stat().st_size for name, path in files.items()},
                "digests": {name: digests[path] for name, path in files.items()},
                "settings": plan.values,
                "chosen": plan.config.providers,
            }
            (folder / "state.json").write_text(json.dumps(sealed(described | state)))
    except CannotWrite as error:
        raise CannotWrite(f"{target}; earlier checkpoints are untouched", error.reason) from None
    except MilesError as error:
        raise MilesError(f"Cannot write {target}; earlier checkpoints are untouched. {error}") from error
    return target / "trainer"


def prune_checkpoints(run_folder: Path, keep: int, spared: Collection[int]) -> None:
    for old in (folder for step, folder in list(checkpoint_folders(run_folder).items())[:-keep] if step not in spared):
        try:
            atomic.remove_folder(old)
        except OSError as error:
            logger.warning("Cannot remove the old checkpoint {}: {}", old, error)
