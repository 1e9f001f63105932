"""The run folder: who may write to it, and its logs of metrics, samples and dropped prompts."""

from __future__ import annotations

import dataclasses
import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from miles_core.config.kept import checkpoint_folders
from miles_core.config.schema import RunSettings
from miles_core.storage import atomic
from miles_core.storage.blobs import BLOBS
from miles_core.storage.checkpoints import Checkpoint
from miles_core.storage.episode_logs import encode, eval_lines, sample_lines, step_file, step_files
from miles_core.storage.warning_log import WARNINGS, WarningLog
from miles_core.storage.write_errors import CannotWrite, writing
from miles_core.types.episodes import Group
from miles_core.types.errors import InputError

_LOGS = ("metrics.jsonl", "dropped.jsonl")
# Names the checkpoint that this run is being copied from, until it has a checkpoint of its own.
_COPYING = ".copying-from"

StepLog = Callable[[Iterable[dict[str, Any]], Callable[[], Mapping[str, float]]], CannotWrite | None]
"""Given what a step dropped and its metrics, it logs the step, or puts all of it in `unlogged` and returns why."""


class RunFolder:
    def __init__(self, path: Path, settings: RunSettings) -> None:
        origin = Path(settings.load) if settings.load else None
        unfinished_copy = (path / _COPYING).exists() and not checkpoint_folders(path)
        if unfinished_copy and origin == path:
            name, _, step = (path / _COPYING).read_text("utf-8").partition("\n")
            origin, settings = Path(name), dataclasses.replace(settings, step=int(step) if step else None, best=False)
        self.path, self._origin = path, origin
        self.unlogged: dict[str, str] = {}
        """It holds, by file, the lines of a step that could not be logged. Its checkpoint keeps them for the resume."""
        self.checkpoint = Checkpoint.chosen(origin, settings) if origin else None
        """The run resumes from this."""
        self._warnings = WarningLog(self.checkpoint.step if self.checkpoint else 0)
        if self.checkpoint and origin == path and self.checkpoint.step < max(checkpoint_folders(path)):
            raise InputError(
                f"Going on from step {self.checkpoint.step} in {path} would lose the steps after it. "
                "Branch into a new folder with --save."
            )
        if origin != path and not unfinished_copy and _has_results(path):
            raise InputError(f"{path} holds a run already. Resume it with --load {path}, or --save to another folder.")
        if origin is not None and self.checkpoint is None:
            _refuse_part_of_a_run(origin)
            if origin != path:
                raise InputError(f"--load {origin} holds no checkpoint.")
        if self.checkpoint is None and (path / "hf").exists():
            raise InputError(f"{path} holds a model in hf/, but no checkpoint. --save to another folder.")
        if (path / "config.yaml").exists() and b"plugin_versions:" not in (path / "config.yaml").read_bytes():
            raise InputError(f"The run would overwrite {path / 'config.yaml'}. Rename it, or --save to another folder.")

    @classmethod
    @contextmanager
    def claim(cls, settings: RunSettings) -> Iterator[RunFolder]:
        """Lock the folder and check it. Nothing in it changes before `begin`."""
        path = Path(
            settings.save or settings.load or Path("runs").absolute() / time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}")
        )
        if settings.save is None and settings.load and not path.is_dir():
            raise InputError(f"--load {path} does not exist.")
        if settings.save is None and settings.load and not (_has_logs(path) or checkpoint_folders(path)):
            _refuse_part_of_a_run(path)
            raise InputError(f"--load {path} holds no run. To start one there, give it as --save too.")
        created = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not os.access(path, os.W_OK):
                raise PermissionError("it is not writable")
            lock = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot use {path} as the run folder: {error}") from None
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                created = []
                raise InputError(f"Another run is using {path}.") from None
            except OSError:
                pass  # Some network file systems have no locks.
            claimed = cls(path, settings)
            with claimed._warnings.listening():
                yield claimed
        finally:
            os.close(lock)
            with suppress(OSError):
                for folder in created:
                    folder.rmdir()

    def begin(self, config_text: str, evaluates_first: bool) -> None:
        """Cut the logs back to the checkpoint, or carry them over with it from the folder that it is in.

        The evaluation of its step goes too if it is to be run again.
        """
        try:
            self._begin(config_text, evaluates_first or self.checkpoint is None)
        except OSError as error:
            raise CannotWrite(self.path, str(error)) from None

    def _begin(self, config_text: str, evaluates_first: bool) -> None:
        (self.path / "samples").mkdir(exist_ok=True)
        for name in ("", "samples", "evals", "checkpoints", "snapshots", BLOBS):
            atomic.remove_leftovers(self.path / name)
        step, origin = self.checkpoint.step if self.checkpoint else 0, self._origin or self.path
        if origin != self.path:
            atomic.write_file(self.path / _COPYING, [f"{origin}\n{step}"])
        unlogged = self.checkpoint.state["unlogged"] if self.checkpoint else {}
        for name in _LOGS:
            self._write(name, _lines_up_to(origin / name, step, unlogged.get(name), evaluates_first))
        self._write(WARNINGS, _lines_up_to(origin / WARNINGS, step, None, False) if self.checkpoint else [])
        self._warnings.begin(self.path)
        self._carry_over(origin, "samples", step)
        self._carry_over(origin, "evals", step - evaluates_first)
        if _samples_name(step) in unlogged:
            self._write(_samples_name(step), [unlogged[_samples_name(step)]])
        for blob in (origin / BLOBS).glob("[0-9a-f]*") if origin != self.path else ():
            (self.path / BLOBS).mkdir(exist_ok=True)
            atomic.write_bytes(self.path / BLOBS / blob.name, blob.read_bytes())
        self._write("config.yaml", [config_text])
        if self.checkpoint is not None and origin != self.path:
            with atomic.writing_folder(self.path / "checkpoints" / self.checkpoint.folder.name) as copy:
                shutil.copytree(self.checkpoint.folder, copy, dirs_exist_ok=True)
        (self.path / _COPYING).unlink(missing_ok=True)

    def _carry_over(self, origin: Path, name: str, last_step: int) -> None:
        for step, file in step_files(self.path / name):
            if step > last_step or origin != self.path:
                file.unlink()
        for step, file in step_files(origin / name) if origin != self.path else ():
            if step <= last_step:
                (self.path / name).mkdir(exist_ok=True)
                shutil.copyfile(file, self.path / name / file.name)

    def metrics_by_step(self) -> list[dict[str, float]]:
        """Return a row for each step, which has its evaluation too."""
        rows: dict[int, dict[str, float]] = {}
        for row in map(json.loads, (self.path / "metrics.jsonl").read_bytes().splitlines()):
            rows.setdefault(row["step"], {}).update(row)
        return [rows[step] for step in sorted(rows)]

    def evaluated_steps(self) -> set[float]:
        return {row["step"] for row in self.metrics_by_step() if "perf/eval_seconds" in row}

    def log_evaluation(self, step: int, metrics: Mapping[str, float], sets: Mapping[str, list[Group]]) -> None:
        if sets:
            with writing(self.path / "evals"):
                (self.path / "evals").mkdir(exist_ok=True)
            self._write(step_file("evals", step), eval_lines(step, sets))
        self.log_metrics(step, metrics)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append("metrics.jsonl", _line({"step": step, **metrics}))

    def log_dropped(self, step: int, dropped: Iterable[dict[str, Any]]) -> None:
        self._append("dropped.jsonl", _dropped_lines(step, dropped))

    @contextmanager
    def logging_step(self, step: int, groups: list[Group]) -> Iterator[StepLog]:
        """Have the samples reach the disk while the step trains. Nothing is logged until the result is called."""
        samples = b"".join(sample_lines(step, groups))
        with atomic.writing_ahead(self.path / _samples_name(step), samples) as finish_samples:
            yield partial(self._log_step, step, samples, finish_samples)

    def _log_step(
        self,
        step: int,
        samples: bytes,
        finish_samples: Callable[[], None],
        dropped: Iterable[dict[str, Any]],
        metrics: Callable[[], Mapping[str, float]],
    ) -> CannotWrite | None:
        """The metrics come last, as they time the rest."""
        texts, failures = {}, []
        self._warnings.step = step

        def log(name: str, text: str) -> None:
            texts[name] = text
            try:
                self._append(name, text)
            except CannotWrite as error:
                failures.append(error)

        try:
            with writing(self.path / _samples_name(step)):
                finish_samples()
        except CannotWrite as error:
            failures.append(error)
        log("dropped.jsonl", _dropped_lines(step, dropped))
        log("metrics.jsonl", _line({"step": step, **metrics()}))
        self.unlogged = {_samples_name(step): samples.decode(), **texts} if failures else {}
        return failures[0] if failures else None

    def _write(self, name: str, lines: Iterable[str]) -> None:
        with writing(self.path / name):
            atomic.write_file(self.path / name, lines)

    def _append(self, name: str, text: str) -> None:
        with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as stream:
            stream.write(text)

    def sync(self) -> None:
        """Flush the logs, so that a checkpoint is never ahead of them on disk."""
        for name in (*_LOGS, "samples"):
            # A log that cannot be flushed must not cost the checkpoint too.
            with suppress(OSError):
                atomic.sync(self.path / name)


def _has_logs(folder: Path) -> bool:
    return any((folder / name).exists() for name in _LOGS)


def _has_results(folder: Path) -> bool:
    """A run of ours that failed before its first step has none."""
    logs = [folder / name for name in _LOGS if (folder / name).exists() and (folder / name).stat().st_size]
    return bool(
        checkpoint_folders(folder) or step_files(folder / "samples") or (logs and not (folder / "config.yaml").exists())
    )


def _refuse_part_of_a_run(load: Path) -> None:
    if (load / "config.json").exists():
        raise InputError(f"--load {load} is a model, not a run folder. To start from it, use --hf-checkpoint.")
    for part in (load, load.parent):
        if part.name == "checkpoints" and checkpoint_folders(part.parent):
            raise InputError(f"--load takes the run folder, {part.parent}. --step chooses one of its checkpoints.")


def _line(row: dict[str, Any]) -> str:
    return encode(row) + "\n"


def _dropped_lines(step: int, dropped: Iterable[dict[str, Any]]) -> str:
    return "".join(_line({"step": step, **entry}) for entry in dropped)


def _samples_name(step: int) -> str:
    return step_file("samples", step)


def _lines_up_to(path: Path, step: int, unlogged: str | None, evaluates_first: bool) -> Iterator[str]:
    """`unlogged` takes the place of whatever the file has of that step."""
    with suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as stream:
        for line in stream:
            # A kill or a full disk can leave half a line.
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                is_replaced = unlogged is not None or (evaluates_first and "perf/eval_seconds" in row)
                if row["step"] < step or (row["step"] == step and not is_replaced):
                    yield line.rstrip("\n") + "\n"
    yield unlogged or ""
