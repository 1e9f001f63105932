"""A run's metrics as curves of bounded size, and the account of its time."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from miles_bundled_monitoring.run_files import Log, metric_rows

MOST_POINTS = 500
_OF_THE_REWARD = ("rollout/reward", "rollout/zero_std_ratio")


class Metrics:
    def __init__(self, folder: Path, has_reward: bool) -> None:
        self._values: dict[str, dict[int, float]] = defaultdict(dict)
        self._seconds: dict[str, float] = defaultdict(float)
        self._last_step = 0
        with Log(folder / "metrics.jsonl") as log:
            for step, metrics in metric_rows(log):
                self._last_step = max(self._last_step, step)
                for phase, seconds in _phases(metrics).items():
                    self._seconds[phase] += seconds if math.isfinite(seconds) else 0
                for name, value in metrics.items():
                    if has_reward or not name.startswith(_OF_THE_REWARD):
                        self._values[name][step] = float(value)

    def for_the_page(self) -> dict[str, Any]:
        return {
            "step": self._last_step,
            "curves": {name: _curve(values) for name, values in self._values.items()},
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


def _curve(values: dict[int, float]) -> dict[str, Any]:
    """A point is [first step, last step, mean, lowest, highest], so a spike survives in a long run."""
    finite = sorted((step, value) for step, value in values.items() if math.isfinite(value))
    width = math.ceil(len(finite) / MOST_POINTS) or 1
    points = []
    for start in range(0, len(finite), width):
        steps, stretch = zip(*finite[start : start + width], strict=True)
        points.append([steps[0], steps[-1], *map(_short, (fmean(stretch), min(stretch), max(stretch)))])
    broken = [step for step, value in values.items() if not math.isfinite(value)]
    return {
        "points": points,
        "first": finite[0][1] if finite else None,
        "last": finite[-1][1] if finite else None,
        "notFinite": {"count": len(broken), "from": min(broken)} if broken else None,
    }


def _short(value: float) -> float:
    return float(f"{value:.7g}")
