"""Whether the reward, the loss and the scores changed from the start of a run to its end by more than their noise."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import fmean, linear_regression
from typing import Any

# Of the runs in which nothing changes, this share is said to have changed.
_FALSE_ALARMS = 0.01
_FEWEST_BLOCKS, _MOST_BLOCKS = 5, 10
_FEWEST_ROWS, _MANY_ROWS = 10, 100
_TITLES = {"rollout/reward_mean": "Reward", "train/nll": "Loss"}
_FIGURE_OF_AN_EVALUATION = re.compile(
    r"^eval/(lag_steps$|skipped_)|-(pass@\d+|graded_mean|stderr|reward/.*|\w+_ratio)$"
)

Curve = Mapping[int, float]


@dataclass(frozen=True)
class Window:
    first: int
    last: int
    mean: float
    error: float | None
    """This is the standard error of the mean, if it can be told."""


def summarise(curves: Mapping[str, Curve], rows_by_set: Mapping[str, int]) -> list[dict[str, Any]]:
    scores = [name for name in curves if name.startswith("eval/") and not _FIGURE_OF_AN_EVALUATION.search(name)]
    changes = []
    for name in [*(name for name in _TITLES if name in curves), *scores]:
        own_set = name.removeprefix("eval/")
        change = change_of(curves[name], curves.get(f"{name}-stderr", {}), rows_by_set.get(own_set, _MANY_ROWS))
        changes.append({"metric": name, "title": _TITLES.get(name, f"Evaluation on {own_set}"), **change})
    return changes


def change_of(curve: Curve, errors: Curve, rows: int) -> dict[str, Any]:
    """Compare a window at each end by Student's t-test.

    A score with standard errors is compared at its first and last evaluation instead. Every evaluation has the same
    rows, so a mean of several would be no surer of the rows that were not asked.
    """
    steps = [step for step, value in curve.items() if math.isfinite(value)]
    too_few = "too few steps"
    if len(steps) < 2:
        windows, freedom = [Window(step, step, curve[step], None) for step in steps], 0
    elif all(math.isfinite(errors.get(step, math.nan)) for step in (steps[0], steps[-1])):
        windows = [Window(step, step, curve[step], errors[step]) for step in (steps[0], steps[-1])]
        freedom, too_few = 2 * (rows - 1) if rows >= _FEWEST_ROWS else 0, "too few rows"
    else:
        blocks = max(1, min(_MOST_BLOCKS, len(steps) // 3))
        # A block is one step, or a few in a long run. A longer window would hide what was learnt early.
        size = blocks * min(5, 1 + len(steps) // 500)
        windows = [_window(curve, own, blocks) for own in (steps[:size], steps[-size:])]
        freedom = 2 * (blocks - 2) if blocks >= _FEWEST_BLOCKS else 0
    if not math.isfinite(curve[max(curve)]):
        finding = "not finite"
    else:
        finding = _finding(windows[0], windows[1], freedom) if freedom > 0 else too_few
    return {"windows": list(map(asdict, windows)), "finding": finding}


def _window(curve: Curve, steps: list[int], blocks: int) -> Window:
    """The noise is the scatter around a straight line, so that learning within the window does not count as noise."""
    width = len(steps) // blocks
    means = [fmean(curve[step] for step in steps[start : start + width]) for start in range(0, len(steps), width)]
    if blocks < _FEWEST_BLOCKS:
        return Window(steps[0], steps[-1], fmean(means), None)
    slope, intercept = linear_regression(range(blocks), means)
    scatter = math.hypot(*(mean - intercept - slope * at for at, mean in enumerate(means)))
    return Window(steps[0], steps[-1], fmean(means), scatter / math.sqrt(blocks * (blocks - 2)))


def _finding(start: Window, end: Window, freedom: int) -> str:
    difference, error = end.mean - start.mean, math.hypot(start.error or 0, end.error or 0)
    if math.isclose(start.mean, end.mean) or chance_of(difference, error, freedom) >= _FALSE_ALARMS:
        return "unclear"
    return "rose" if difference > 0 else "fell"


def chance_of(difference: float, error: float, freedom: int) -> float:
    """Return the two-sided p-value of Student's t. For even degrees of freedom it is a finite sum."""
    angle = math.atan2(abs(difference), error * math.sqrt(freedom))
    term = total = 1.0
    for index in range(1, freedom // 2):
        term *= math.cos(angle) ** 2 * (2 * index - 1) / (2 * index)
        total += term
    return 1 - math.sin(angle) * total
