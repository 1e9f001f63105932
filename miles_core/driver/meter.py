"""Where a step's time went. Saving and evaluating are no part of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from miles_core.driver.assembly import Assembly
from miles_core.types.episodes import Group

_PHASES = ("rollout", "train", "publish")


class StepMeter:
    def __init__(self, run: Assembly, began: float) -> None:
        self._watches, self._since = (run.policy.busy, run.rollouts.scoring), began
        self._seconds: dict[str, float] = defaultdict(float)
        self._once: dict[str, float] = {}

    def note_start(self) -> None:
        self._once["startup_seconds"] = time.perf_counter() - self._since

    def begin_step(self) -> None:
        # What followed the last step's row of metrics counts in this one's.
        self._since = time.perf_counter() - self._seconds["aftermath"]
        self._readings = [watch.seconds for watch in self._watches]
        self._seconds.clear()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[phase] += time.perf_counter() - started

    def end_step(self, groups: list[Group]) -> dict[str, float]:
        episodes = [episode for group in groups for episode in group.scored]
        tokens = sum(segment.length for episode in episodes for segment in episode.segments)
        sampled = sum(episode.sampled_tokens for episode in episodes)
        engine, reward = (watch.seconds - then for watch, then in zip(self._watches, self._readings, strict=True))
        step, phases = time.perf_counter() - self._since, {phase: self._seconds[phase] for phase in _PHASES}
        metrics = {
            "step_seconds": step,
            **{f"{phase}_seconds": seconds for phase, seconds in phases.items()},
            "overhead_seconds": step - sum(phases.values()),
            "reward_seconds": reward,
            "trainer_idle_ratio": phases["rollout"] / step,
            "engine_idle_ratio": max(0.0, 1 - engine / step),
            **({"rollout_tokens_per_second": sampled / engine} if engine else {}),
            "train_tokens_per_second": tokens / phases["train"],
            **self._once,
        }
        self._once = {}
        return {f"perf/{name}": value for name, value in metrics.items()}
