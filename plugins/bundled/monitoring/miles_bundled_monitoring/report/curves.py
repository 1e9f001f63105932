"""A run's metrics as curves of bounded size, and the account of its time."""

import math
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from miles_bundled_monitoring.run_files import Log, metric_rows

MOST_VALUES = 1_000_000
_OF_THE_REWARD = ("rollout/reward", "rollout/zero_std_ratio")
_NUMBERS_OF_A_STRETCH = 4


class Metrics:
    def __init__(self, folder: Path, has_reward: bool) -> None:
        values: dict[str, dict[int, float]] = defaultdict(dict)
        self._seconds: dict[str, float] = defaultdict(float)
        self.last_step = 0
        with Log(folder / "metrics.jsonl") as log:
            for step, metrics in metric_rows(log):
                self.last_step = max(self.last_step, step)
                for phase, seconds in _phases(metrics).items():
                    self._seconds[phase] += seconds if math.isfinite(seconds) else 0
                for name, value in metrics.items():
                    if has_reward or not name.startswith(_OF_THE_REWARD):
                        values[name][step] = float(value)
        self.values = {name: dict(sorted(own.items())) for name, own in values.items()}
        """It holds each metric by step, in order."""

    def extreme_steps(self) -> set[int]:
        """Return the steps with the lowest and the highest mean reward."""
        rewards = self.values.get("rollout/reward_mean", {})
        steps = sorted((step for step in rewards if math.isfinite(rewards[step])), key=rewards.__getitem__)
        return {*steps[:1], *steps[-1:]}

    def for_the_page(self) -> dict[str, Any]:
        fits = sum(map(len, self.values.values())) <= MOST_VALUES
        share = MOST_VALUES if fits else MOST_VALUES // len(self.values)
        return {
            "step": self.last_step,
            # The first step of each process has the time that it took to start.
            "resumedAfter": [step - 1 for step in self.values.get("perf/startup_seconds", ()) if step > 1],
            "curves": {name: _curve(values, share) for name, values in self.values.items()},
            "seconds": {phase: seconds for phase, seconds in self._seconds.items() if seconds > 0},
        }


def _phases(metrics: dict[str, float]) -> dict[str, float]:
    """Divide each step into seconds that do not overlap."""

    def seconds(name: str) -> float:
        return metrics.get(f"perf/{name}_seconds", 0)

    reward = min(seconds("reward"), seconds("rollout"))
    rest = seconds("step") - seconds("rollout") - seconds("train") - seconds("publish")
    return {
        "startup": seconds("startup"),
        "rollout": seconds("rollout") - reward,
        "reward": reward,
        "train": seconds("train"),
        "publish": seconds("publish"),
        "overhead": metrics.get("perf/overhead_seconds", max(0, rest)),
        # For an evaluation in the background, training waits only for the export.
        "eval": metrics.get("perf/eval_export_seconds", seconds("eval")),
    }


def _curve(by_step: dict[int, float], most: int) -> dict[str, Any]:
    """Return a point for each step, or if they are too many, for each stretch of steps.

    A stretch keeps its lowest and highest value, so that a spike survives. A value that is not finite is None.
    """
    steps, values = list(by_step), list(by_step.values())
    broken = [step for step, value in by_step.items() if not math.isfinite(value)]
    curve: dict[str, Any] = {
        "count": len(steps),
        "notFinite": {"count": len(broken), "from": broken[0]} if broken else None,
    }
    if len(steps) <= most:
        return curve | {"strides": _strides(steps), "values": list(map(_short, values))}
    width = math.ceil(_NUMBERS_OF_A_STRETCH * len(steps) / most)
    starts = range(0, len(steps), width)
    stretches = [list(filter(math.isfinite, values[start : start + width])) or [math.nan] for start in starts]
    return curve | {
        "strides": _strides(steps[::width]),
        "ends": [steps[start : start + width][-1] for start in starts],
        "values": [_short(fmean(stretch)) for stretch in stretches],
        "lows": [_short(min(stretch)) for stretch in stretches],
        "highs": [_short(max(stretch)) for stretch in stretches],
    }


def _strides(steps: list[int]) -> list[int]:
    """Return each step's distance from the one before, which is shorter to write."""
    return [step - before for before, step in pairwise([0, *steps])]


def _short(value: float) -> float | None:
    """Keep a count whole, and of other values the nine digits that tell any two of float32 apart."""
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() and abs(value) < 2**53 else float(f"{value:.9g}")
