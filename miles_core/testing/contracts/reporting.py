"""The contracts of evaluators and observers."""

import copy
import dataclasses
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

from miles_core.driver.context import Context
from miles_core.rollout.runner import EpisodeRunner
from miles_core.runtime.user_code import awaited
from miles_core.specs.reporting import EvalPoint, EvalResult
from miles_core.testing.builders import make_group
from miles_core.testing.contracts.base import CalledContract, Contract, check
from miles_core.testing.scripted import ScriptedPolicy
from miles_core.testing.tiny import shared_model
from miles_core.types.events import EvalFinished, Event, GroupsCollected, PhaseStarted, RunStarted, StepFinished


def _files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


class EvaluatorContract(CalledContract):
    slot = "evaluator"

    async def _call(self, part: Any, context: Context, turn: int) -> Any:
        policy = ScriptedPolicy(lambda request: str(request.seed % 3))
        policy.version = turn
        sampling, timeout = context.kind.value.sampling(), context.config.rollout.episode_timeout
        player = EpisodeRunner(policy, context.parts.one("episode"), context.rewards, sampling, timeout)
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(shared_model(), Path(scratch, "snapshot"))

            async def snapshot() -> Path:
                return folder

            result = await awaited(part(EvalPoint(turn, player, snapshot)))
            assert folder.is_dir() and _files(folder) == _files(shared_model()), (
                "It changed the snapshot, which is shared, and under `miles eval` is the user's own model."
            )
        assert (player.sampling, policy.version) == (sampling, turn), "It changed the player, which training uses."
        assert isinstance(result, EvalResult), f"It returned {result!r:.80}, not an EvalResult."
        return dict(result.metrics)

    @check
    async def test_reports_numbers_and_changes_nothing(self) -> None:
        """Its metrics are finite, from step 0 on, and the player and the snapshot stay as they were."""
        async with self._opened() as (part, context):
            results = await self._results(part, context, range(2))
        for name, value in (item for metrics in results for item in metrics.items()):
            assert hasattr(value, "__float__") and math.isfinite(value), f"Its metric {name} is {value!r}."
        assert any(results), "It reported no metric."


@dataclasses.dataclass(frozen=True)
class _EventOfALaterRelease(Event):
    pass


class ObserverContract(Contract):
    slot = "observer"

    @check
    async def test_takes_any_event_and_changes_none(self) -> None:
        """Also those of a resumed run, steps that lack the usual metrics, and events that it does not know."""
        groups = [make_group([1, None, 0.5], ["\x1b[0m {x} \u56db", "", "4"])]
        with tempfile.TemporaryDirectory() as folder:
            events = [
                RunStarted(3, 5, Path(folder)),
                PhaseStarted(4, "collecting"),
                GroupsCollected(4, groups),
                StepFinished(4, {"rollout/reward_mean": 0.75, "train/loss": 0.1, "perf/step_seconds": 1.0}),
                _EventOfALaterRelease(4),
                StepFinished(5, {}),
                EvalFinished(5, {"eval/sums": 0.5}, {"sums": groups}),
            ]
            before = copy.deepcopy(events)
            async with self._opened() as (part, _):
                for event in events:
                    part(event)
        assert events == before, "It changed an event. Groups are trained on after observers have seen them."
