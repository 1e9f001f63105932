"""The commands that take settings: from a command line to a plan, and doing what the plan is for."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from loguru import logger

from miles_core.config.adapters import fetch_adapters
from miles_core.config.files import recipe_names
from miles_core.config.flags import CommandLine
from miles_core.config.problems import Problems
from miles_core.config.reference import help_text
from miles_core.config.request import Given, Request
from miles_core.config.schema import CORE_SECTIONS
from miles_core.config.translation import Flags
from miles_core.driver import api, stored_runs
from miles_core.driver.context import Context
from miles_core.plugins.discovery import PluginSet, sections_named
from miles_core.plugins.plan import Plan
from miles_core.plugins.resuming import refuse_lost_objects, settle_plugins
from miles_core.plugins.selection import ALWAYS_FILLED
from miles_core.runtime.event_loop import run_on_own_loop
from miles_core.specs.providers import Command
from miles_core.training.loss import StepLoss
from miles_core.types.errors import InputError, blame

OPTIONS = "[--plugin NAME]... [--flag VALUE]... [section.key=VALUE]..."
_COMMON_FLAGS = """
Every command
  --plugin NAME  Load an installed plugin, a module or a .py file. Its settings then appear here.
  --dry-run      Print the resolved config and exit."""

_TO_TRAIN = (
    *("--hf-checkpoint", "--prompt-data", "--apply-chat-template", "--rm-type", "--custom-rm-path", "--tools"),
    *("--num-rollout", "--rollout-batch-size", "--n-samples-per-prompt", "--rollout-max-response-len"),
    *("--lr", "--lora-rank", "--eval-prompt-data", "--save", "--load"),
)


@dataclass(frozen=True)
class Task:
    name: str
    help: str
    run: Callable[[Plan, list[str]], int | None]
    """It is given the positional arguments, and may return the exit status."""
    slots: tuple[str, ...]
    takes: Literal["config", "run", "arguments"]
    """Its positional argument is a config that may be left out, or a run or a model; or it has `arguments`."""
    arguments: tuple[str, ...] = ()
    also_read: tuple[str, ...] = ()
    is_whole: bool = True
    main_flags: tuple[str, ...] = ()

    @classmethod
    def of(cls, command: Command) -> "Task":
        task = partial(cls, command.name, command.help, main_flags=command.main_flags)
        read = tuple(sections_named(command.reads))
        if command.samples:
            serve = lambda plan, arguments: stored_runs.run_on_policy(plan, command, arguments)  # noqa: E731
            return task(serve, stored_runs.SERVING_SLOTS, "run", command.arguments or ("RUN",), (*read, "rollout"))
        if command.plans:
            return task(partial(_run_command, command), api.TRAIN_SLOTS, "config", (), read, is_whole=False)
        return task(partial(_run_command, command), ("reward",) * command.scores, "arguments", command.arguments, read)

    @property
    def usage(self) -> str:
        return f"[CONFIG.yaml | {' | '.join(recipe_names())}]" if self.takes == "config" else " ".join(self.arguments)


def _train(plan: Plan, arguments: list[str]) -> int:
    return 128 + stopped_by if (stopped_by := api.run_training(plan).stopped_by) else 0


def _evaluate(plan: Plan, arguments: list[str]) -> None:
    print(json.dumps(stored_runs.run_evaluation(plan)))


def _export(plan: Plan, arguments: list[str]) -> None:
    stored_runs.run_export(plan)


def _run_command(command: Command, plan: Plan, arguments: list[str]) -> None:
    async def run(context: Context) -> None:
        try:
            await command.run(arguments, context)
        finally:
            await context.parts.close()

    run_on_own_loop(run(Context(plan)))


CORE_TASKS = {
    task.name: task
    for task in (
        Task("train", "Train a model.", _train, api.TRAIN_SLOTS, "config", main_flags=_TO_TRAIN),
        Task(
            "eval",
            "Evaluate a model, or a checkpoint of the run in --load, and print the metrics as JSON.",
            _evaluate,
            stored_runs.EVAL_SLOTS,
            "config",
            main_flags=("--load", "--step", "--best", "--hf-checkpoint", "--eval-prompt-data", "--rm-type", "--output"),
        ),
        Task(
            "export",
            "Write the model of a run's checkpoint, or its adapter, to the folder --output.",
            _export,
            stored_runs.EXPORT_SLOTS,
            "run",
            ("RUN",),
            ("export",),
            main_flags=("--output", "--step", "--best"),
        ),
    )
}


def perform(task: Task, line: CommandLine) -> int:
    request, plugins = _translated(task, line)
    if line.help:
        print(f"usage: miles {task.name} {task.usage} {OPTIONS}\n\n{task.help}")
        print(help_text(plugins.catalog, sections_of(task, plugins), task.main_flags), _COMMON_FLAGS, sep="\n")
        return 0
    if task.name == "export":
        line.options = [("--export-dtype" if flag == "--dtype" else flag, words) for flag, words in line.options]
    problems = Problems(plugins.catalog)
    request.add(line.values(plugins.catalog, problems))
    fewest, most = (0, 1) if task.takes == "config" else (len(task.arguments),) * 2
    if len(line.arguments) < fewest or (len(line.arguments) > most and not task.usage.endswith("...")):
        problems.add(
            f"`miles {task.name}` takes {task.usage or 'no arguments'}, but got {line.arguments or 'nothing'}."
        )
    if len(line.arguments) < fewest or _has_swallowed_its_config(line, request):
        problems.raise_any()
    if task.name == "train":
        problems.check(partial(refuse_lost_objects, request))
    plan = _checked_plan(task, line, request, plugins, problems)
    if line.dry_run:
        print(plan.to_yaml(), end="")
        logger.info("The settings are valid. A dry run reads neither the model nor the data: `miles data` checks that.")
        return 0
    if fetch_adapters(plan.config):
        plan = _checked_plan(task, line, request, plugins, problems)
    return task.run(plan, line.arguments) or 0


def _translated(task: Task, line: CommandLine) -> tuple[Request, PluginSet]:
    """Load the plugins, and let them edit the line until that names no further one."""
    while True:
        request, named = _base_request(task, line), line.plugins
        request.plugins += [Given(plugin) for plugin in named]
        settle_plugins(request, are_needed=task.takes == "config" and task.is_whole)
        plugins = PluginSet(request.plugins)
        plugins.translate(Flags(line, plugins.catalog, task.name, has_config=bool(request.values)))
        if set(line.plugins) <= set(named):
            return request, plugins


def _has_swallowed_its_config(line: CommandLine, request: Request) -> bool:
    """A flag that is refused may have taken the config for its value, and then all else would seem to be missing."""
    last_words = [words[-1] for name, words in line.options if words and name != "--plugin"]
    names_one = any(word in recipe_names() or word.endswith((".yaml", ".yml")) for word in last_words)
    return names_one and not line.arguments and "model.path" not in request.values


def _checked_plan(task: Task, line: CommandLine, request: Request, plugins: PluginSet, problems: Problems) -> Plan:
    plan = Plan.draft(request, plugins, task.slots, task.also_read, task.is_whole, problems)
    for check in line.checks:
        with blame("A check that the hook miles_flags added"):
            problems.check(partial(check, plan.config))
    # A run that goes ahead checks this as it is assembled.
    if task.name == "train" and (line.dry_run or problems):
        problems.check(partial(_check_loss, plan))
    problems.raise_any()
    return plan


def _check_loss(plan: Plan) -> None:
    StepLoss(Context(plan).parts)


def _base_request(task: Task, line: CommandLine) -> Request:
    first, options = next(iter(line.arguments), None), dict(line.options)
    if task.takes == "config":
        load = options.get("--load") or options.get("run.load") or [""]
        if first and not load[0] and (Path(first).expanduser() / "metrics.jsonl").is_file():
            raise InputError(
                f"{first} is a run folder. To use its checkpoint, give --load {first}. "
                f"To start anew with its settings, give {Path(first, 'config.yaml')}."
            )
        return Request.based_on(first, load[0], bool(options.keys() & {"--hf-checkpoint", "model.path"}))
    if task.takes == "arguments" or first is None:
        return Request()
    if is_run := (Path(first).expanduser() / "config.yaml").is_file():
        request = Request.based_on(None, first, has_model=False)
    elif "engine" in task.slots:
        request = Request()
    else:
        raise InputError(f"{first} is not a run folder: it holds no config.yaml. --step chooses a run's checkpoint.")
    request.add({"run.load" if is_run else "model.path": first})
    return request


def sections_of(task: Task, plugins: PluginSet) -> list[str]:
    """List those that the command may read: its own, those of the plugins that were asked for, and the rest."""
    core = {section for section, (_, slot) in CORE_SECTIONS.items() if slot is None or slot in task.slots}
    slots = {*task.slots, *ALWAYS_FILLED}
    filled = {*slots, *(slot for own in plugins.candidates if own.slot in slots for slot in own.plugin.slots)}
    read = {*core, *(section for own in plugins.candidates if own.slot in filled for section in own.sections)}
    others = sorted(filter(read.__contains__, known := plugins.catalog.sections), key=lambda own: not known[own].plugin)
    return list(dict.fromkeys([*task.also_read, *others]))
