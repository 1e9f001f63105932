"""Which checkpoints a run folder has kept, and which of them a config means."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from miles_core.config.schema import Config
from miles_core.types.errors import InputError

BEST_FILE = "best.json"


@dataclass(frozen=True)
class Best:
    """This is the evaluation for which --keep-best keeps a checkpoint."""

    step: int
    metric: str
    value: float
    best_is: str

    @classmethod
    def of(cls, run_folder: Path) -> "Best | None":
        with suppress(FileNotFoundError):
            try:
                best = cls(**json.loads((run_folder / BEST_FILE).read_bytes()))
                return best if best.step in checkpoint_folders(run_folder) else None
            except (ValueError, TypeError) as error:
                raise InputError(f"{run_folder / BEST_FILE} is damaged: {error}. Mend or remove it.") from None
        return None


def check_keeping_best(config: Config) -> None:
    if "objective" in config.providers and config.run.keep_best:
        if config.eval.interval is None:
            raise InputError("--keep-best chooses among the steps that are evaluated. Give --eval-interval.")
        if config.debug.rollout_only or config.train_only:
            raise InputError("--keep-best needs checkpoints and evaluations. A run that only samples or trains lacks one.")


def step_folders(parent: Path) -> dict[int, Path]:
    """Return its folders `step-N`, by step, oldest first."""
    found = [path for path in parent.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))


def checkpoint_folders(run_folder: Path) -> dict[int, Path]:
    return step_folders(run_folder / "checkpoints")


def chosen_checkpoint(run_folder: Path, step: int | None = None, best: bool = False) -> Path | None:
    """Return the folder that --step or --best asks for, or else the newest if there is any."""
    folders = checkpoint_folders(run_folder)
    kept = f"It has those of the steps {', '.join(map(str, folders))}." if folders else "It has none."
    if best and (found := Best.of(run_folder)):
        return folders[found.step]
    if best:
        raise InputError(f"{run_folder} has no best checkpoint, which a run keeps with --keep-best. {kept}")
    if step is not None and step not in folders:
        raise InputError(f"{run_folder} has no checkpoint of step {step}. {kept}")
    return folders.get(step or max(folders, default=0))
