"""Training the tiny model for a few steps, and reading what the run left."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from miles_core.driver.api import run_training
from miles_core.testing.bench import Bench
from miles_core.testing.tiny import shared_model


def _rows(*files: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


@dataclass(frozen=True)
class FinishedRun:
    """A run folder, read."""

    folder: Path

    @property
    def steps(self) -> list[dict[str, Any]]:
        """It holds the metrics of each step."""
        return [row for row in _rows(self.folder / "metrics.jsonl") if "perf/step_seconds" in row]

    @property
    def evals(self) -> list[dict[str, Any]]:
        """It holds the metrics of each evaluation."""
        return [row for row in _rows(self.folder / "metrics.jsonl") if "perf/eval_seconds" in row]

    @property
    def samples(self) -> list[dict[str, Any]]:
        return _rows(*sorted(self.folder.glob("samples/*.jsonl")))

    @property
    def dropped(self) -> list[dict[str, Any]]:
        return _rows(self.folder / "dropped.jsonl")


def train_tiny(
    folder: str | PathLike[str], plugins: Iterable[Any] = (), settings: Mapping[str, Any] | None = None
) -> FinishedRun:
    """Return two steps of 2 groups of 4 episodes on the tiny model, on sums with a random reward, unless `settings`
    differ.
    """
    shared_model()
    return FinishedRun(run_training(Bench(plugins, {"run.save": folder}, settings).plan).folder)
