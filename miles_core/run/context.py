"""What every factory is given."""

from __future__ import annotations

from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miles_core.config.schema import Config
from miles_core.plugins.parts import Parts
from miles_core.rollout.model import ModelInfo
from miles_core.rollout.rewards import Rewards

if TYPE_CHECKING:
    from miles_core.plugins.plan import Plan
    from miles_core.training.protocols import Launcher, Numerics


class RunContext:
    config: Config
    folder: Path | None
    """The run folder, if there is one. What is named `.partial-*` in it is removed when a run starts."""
    for_evaluation: bool
    """What is built serves evaluations alone."""

    def __init__(
        self, plan: Plan, started: datetime | None = None, folder: Path | None = None, for_evaluation: bool = False
    ) -> None:
        self.config, self.folder, self.for_evaluation = plan.config, folder, for_evaluation
        self.parts = Parts(plan, self)
        """For the core."""
        self._plan, self._started = plan, started

    @cached_property
    def model(self) -> ModelInfo:
        """The tokenizer and the model's limits, loaded on first use."""
        return ModelInfo(self.config, self._started)

    @cached_property
    def launcher(self) -> Launcher:
        """For an engine that wants a cluster to place its processes."""
        launcher: Launcher = self.parts.one("launcher").value
        return launcher

    @property
    def numerics(self) -> Numerics | None:
        """For engines and trainers."""
        return next((part.value for part in self.parts.all("numerics")), None)

    def built(self, slot: str) -> list[Any]:
        """What the chosen providers built for a slot that a plugin added. The core closes it."""
        return [part.value for part in self.parts.all(slot)]

    @cached_property
    def rewards(self) -> Rewards:
        """`await score(group)` sets its episodes' rewards, and `check_prompt(prompt, origin)` vets a row."""
        return Rewards(self.parts.all("reward"), self.config.reward)

    @property
    def flags(self) -> dict[str, Any]:
        """The value of every setting, by its flag. A switch is true if its flag is in effect."""
        values = self._plan.actual_values
        return {
            setting.flag: values.get(setting.key, setting.default) != setting.default
            if setting.is_switch
            else values.get(setting.key, setting.default)
            for setting in self._plan.plugins.catalog
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets a context of its own, with the plugins loaded and set up."""
        return _in_worker, (self._plan, self._started, self.folder, self.for_evaluation)


def _in_worker(plan: Plan, *arguments: Any) -> RunContext:
    plan.prepare_process()
    return RunContext(plan, *arguments)
