"""Running the evaluators on one version of the weights."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

from loguru import logger

from miles_core.plugins.parts import Part
from miles_core.runtime.deadlines import deadline
from miles_core.runtime.user_code import call_unblocked
from miles_core.specs.reporting import EvalPoint, EvalResult, EvalSkip, Evaluator
from miles_core.specs.rollout import Player
from miles_core.storage.write_errors import writing
from miles_core.types.episodes import Group
from miles_core.types.errors import MilesError, foreign_cause


class Evaluation:
    def __init__(
        self,
        evaluators: list[Part[Evaluator]],
        player_on: Callable[[Path | None], AbstractAsyncContextManager[Player]],
        export: Callable[[Path], Awaitable[Path]],
        timeout: float,
    ) -> None:
        self._evaluators, self._player_on, self._export, self._timeout = evaluators, player_on, export, timeout

    def __bool__(self) -> bool:
        return bool(self._evaluators)

    async def run(
        self, step: int, scratch: Path | None, keep_going: bool, folder: Path | None = None, live: bool = True
    ) -> EvalResult:
        """Return all results together. With `keep_going`, an evaluator that fails is only logged.

        `folder` is a snapshot that is already written. Unless `live`, episodes are played on that.
        """
        started = time.perf_counter()
        metrics: dict[str, float] = {}
        groups: dict[str, list[Group]] = {}
        snapshots = [folder] if folder else []

        async def snapshot() -> Path:
            if not snapshots:
                with writing(scratch or tempfile.gettempdir()):
                    temporary = clean_up.enter_context(tempfile.TemporaryDirectory(prefix=".partial-", dir=scratch))
                snapshots.append(await self._export(Path(temporary)))
            return snapshots[0]

        async with AsyncExitStack() as clean_up:
            player: Player | None = None
            for part in self._evaluators:
                try:
                    player = player or await clean_up.enter_async_context(self._player_on(None if live else folder))
                    result = await self._call(part, EvalPoint(step, player, snapshot, folder))
                except MilesError as error:
                    if not keep_going:
                        raise
                    logger.opt(exception=foreign_cause(error)).error("No evaluation of step {}. {}", step, error)
                    result = EvalResult({"skipped_crashed": 1})
                metrics.update({f"eval/{name}": value for name, value in result.metrics.items()})
                groups.update(result.groups)
        return EvalResult(metrics | {"perf/eval_seconds": time.perf_counter() - started}, groups)

    async def _call(self, part: Part[Evaluator], point: EvalPoint) -> EvalResult:
        with part.blame():
            async with deadline(self._timeout, "its result", "--eval-timeout"):
                try:
                    result = await call_unblocked(part.value, point, seconds=self._timeout)
                except EvalSkip as skip:
                    return EvalResult({f"skipped_{'_'.join(str(skip).split()) or 'unexplained'}": 1})
            if not isinstance(result, EvalResult):
                raise MilesError(f"it returned a {type(result).__name__}, not an EvalResult.")
            metrics = {name: float(value) for name, value in result.metrics.items()}
            if not all(map(math.isfinite, metrics.values())):
                raise MilesError(f"its metrics are not finite: {metrics}")
            return EvalResult(metrics, result.groups)
