"""Starting a run. The command line comes through here too."""

import gc
import os
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core.config.adapters import fetch_adapters
from miles_core.config.request import Given, Request
from miles_core.driver.assembly import Assembly
from miles_core.driver.loop import Loop
from miles_core.plugins.discovery import PluginSet
from miles_core.plugins.plan import Plan
from miles_core.runtime.stopping import StopRequest, run_to_end
from miles_core.specs.providers import SLOTS
from miles_core.storage.checkpoints import Checkpoint
from miles_core.storage.folder import RunFolder
from miles_core.storage.write_errors import plain_full_disk, writing
from miles_core.types.errors import InputError, secrets_kept

TRAIN_SLOTS = tuple(SLOTS)
EVAL_SLOTS = ("episode", "reward", "evaluator", "role", "engine", "trainer", "launcher", "numerics", "transport")


@dataclass(frozen=True)
class RunResult:
    folder: Path
    step: int
    stopped_by: int | None
    """If a signal stopped the run before its end, this is its number."""


def train(
    config: str | PathLike[str] | None = None, settings: Mapping[str, Any] | None = None, *, plugins: Iterable[Any] = ()
) -> RunResult:
    """Do as `miles train` does, from a config file or a recipe.

    `settings` holds sections or dotted keys. A plugin is a name, a `.py` file, or an object with hooks.
    """
    return run_training(_plan(config, settings, plugins, TRAIN_SLOTS))


def evaluate(
    config: str | PathLike[str] | None = None, settings: Mapping[str, Any] | None = None, *, plugins: Iterable[Any] = ()
) -> dict[str, float]:
    """Do as `miles eval` does, with the arguments of `train`, and return the metrics."""
    return run_evaluation(_plan(config, settings, plugins, EVAL_SLOTS))


@secrets_kept()
def _plan(config: Any, settings: Mapping[str, Any] | None, plugins: Iterable[Any], slots: tuple[str, ...]) -> Plan:
    request = Request()
    if config is not None:
        request.add_file(str(config))
    request.add(settings or {})
    request.plugins += [Given(plugin) for plugin in ([plugins] if isinstance(plugins, str) else plugins)]
    plan = Plan.make(request, PluginSet(request.plugins), slots)
    return Plan.make(request, plan.plugins, slots) if fetch_adapters(plan.config) else plan


@secrets_kept()
def run_training(plan: Plan) -> RunResult:
    began = time.perf_counter()

    async def main(stop: StopRequest) -> RunResult:
        with ExitStack() as until_closed, RunFolder.claim(plan.config.run) as folder, plain_full_disk(folder.path):
            if folder.checkpoint is not None:
                folder.checkpoint.check_settings(plan)
                logger.info("Resuming from {}.", folder.checkpoint.folder)
            elif plan.config.run.load:
                logger.info("{} has no checkpoint, so the run starts at step 1.", folder.path)
            async with Assembly.built(plan, folder.checkpoint, folder.path) as run:
                total_steps = run.count_steps()
                await run.start()
                loop = Loop(run, folder, total_steps, stop, began)
                folder.begin(plan.to_yaml(with_folders=False))
                until_closed.enter_context(stop.listening())
                # Or each full collection would walk the million objects that imports and start-up have left.
                gc.freeze()
                until_closed.callback(gc.unfreeze)
                finished = await loop.run()
            if not finished:
                logger.warning("Stopped after step {}. To go on: miles train --load {}", loop.step, folder.path)
        return RunResult(folder.path, loop.step, None if finished else stop.signal)

    return run_to_end(main)


@secrets_kept()
def run_evaluation(plan: Plan) -> dict[str, float]:
    async def main(stop: StopRequest) -> dict[str, float]:
        if not plan.config.providers["evaluator"]:
            raise InputError("There is nothing to evaluate. Give --eval-prompt-data NAME PATH.")
        load = plan.config.run.load
        checkpoint = Checkpoint.latest(Path(load)) if load else None
        if load and checkpoint is None:
            raise InputError(f"--load {load} holds no checkpoint. To evaluate a model folder, use --hf-checkpoint.")
        # A cluster's ranks see the run folder, but not this machine's temporary one.
        shared = load if plan.config.providers["launcher"] != ("local",) and os.access(load or "", os.W_OK) else None
        with writing(shared or tempfile.gettempdir()):
            temporary = tempfile.TemporaryDirectory(prefix=".partial-", dir=shared)
        with temporary as scratch, plain_full_disk(Path(scratch)):
            async with Assembly.built(plan, checkpoint, Path(scratch) if shared else None) as run:
                await run.start()
                await run.publish_first()
                on_snapshot = plan.config.eval.mode == "snapshot"
                folder = await run.exporter.snapshot(Path(scratch, "hf")) if on_snapshot else None
                evaluating = run.evaluation.run(run.controller.version, None, keep_going=False, folder=folder)
                result = await run.publisher.republishing(evaluating)
            return {"step": run.controller.version, **result.metrics}

    return run_to_end(main)
