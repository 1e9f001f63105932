"""The default providers. They use the same hooks and the same public API as any plugin."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from miles_core import Command, Config, InputError, Provider, hookimpl
from miles_core.builtin import algorithms, filters, in_process, partial, rollout_dumps, synchronous, trackers
from miles_core.builtin.algorithms.supervised import DemonstrationSchedule
from miles_core.builtin.console import Console
from miles_core.builtin.data import commands
from miles_core.builtin.data.demonstrations import to_demonstration
from miles_core.builtin.data.settings import DataSettings
from miles_core.builtin.data.source import FileSource
from miles_core.builtin.dotted_paths import adapters, scoring, trl_rewards
from miles_core.builtin.evaluator import EvalSets, EvalSetSettings
from miles_core.builtin.processes.launcher import LocalLauncher, LocalSettings
from miles_core.builtin.report.command import ReportSettings, write_report
from miles_core.builtin.rewards import providers as rewards
from miles_core.builtin.rewards.entries import EntrySettings
from miles_core.builtin.torch_backend import providers as torch_backend


def _by_path(name: str, factory: Callable[..., Any], settings: type, slot: str | None = None) -> Provider:
    return Provider(
        name,
        factory,
        slot=slot,
        settings=settings,
        enabled_by=f"{name}.path",
        help="Your own function, by its dotted path.",
    )


@hookimpl
def miles_rollout() -> list[Provider]:
    return [
        Provider(
            "file", FileSource, slot="source", settings=DataSettings, default=True, help="The rows of --prompt-data."
        ),
        Provider(
            "demonstrations",
            lambda settings, context: FileSource(settings, context, to_demonstration),
            slot="source",
            settings=DataSettings,
            help="The same with their replies, for --loss-type sft_loss.",
        ),
        Provider.of(synchronous.single_turn, slot="episode"),
        _by_path("custom_generate", adapters.CustomGenerate, adapters.CustomGenerateSettings, "episode"),
        Provider(
            "sync",
            synchronous.SyncSchedule,
            slot="schedule",
            settings=synchronous.SyncSettings,
            default=True,
            help="Generate, then train.",
        ),
        Provider(
            "partial",
            partial.PartialSchedule,
            slot="schedule",
            settings=partial.PartialSettings,
            reads=(synchronous.SyncSettings,),
            enabled_by="partial.enabled",
            help="Generate, then train on the first groups to finish.",
        ),
        Provider(
            "replay",
            rollout_dumps.ReplaySchedule,
            slot="schedule",
            reads=(synchronous.SyncSettings,),
            enabled_by="debug.load_rollout_data",
            help="The groups in --load-debug-rollout-data.",
        ),
        Provider("demonstrations", DemonstrationSchedule, slot="schedule", help="The replies of that source."),
        _by_path("custom_rollout", adapters.CustomRollout, adapters.CustomRolloutSettings, "schedule"),
    ]


@hookimpl
def miles_reward() -> list[Provider]:
    return [
        *rewards.PROVIDERS,
        replace(_by_path("custom_rm", scoring.CustomReward, scoring.CustomRewardSettings), reads=(EntrySettings,)),
        trl_rewards.PROVIDER,
    ]


@hookimpl
def miles_filter() -> list[Provider]:
    return [
        Provider.of(filters.nonzero_std, default=False),
        Provider.of(filters.no_failures, default=False),
        _by_path("custom_filter", scoring.custom_filter, scoring.CustomFilterSettings),
    ]


@hookimpl
def miles_loss() -> list[Provider]:
    custom = _by_path("custom_loss", adapters.CustomLoss, adapters.CustomLossSettings, "objective")
    return [*algorithms.PROVIDERS, custom]


@hookimpl
def miles_eval() -> list[Provider]:
    return [
        Provider(
            "eval_sets",
            EvalSets,
            settings=EvalSetSettings,
            reads=(DataSettings,),
            enabled_by="eval_sets.paths",
            help="Mean reward and pass@k on --eval-prompt-data.",
        ),
        _by_path("custom_eval", adapters.CustomEval, adapters.CustomEvalSettings),
    ]


@hookimpl
def miles_weight_sync() -> Provider:
    return Provider.of(in_process.copy)


@hookimpl
def miles_backend() -> list[Provider]:
    return [
        torch_backend.ENGINE,
        torch_backend.TRAINER,
        torch_backend.SHARDED_TRAINER,
        Provider(
            "local",
            LocalLauncher,
            slot="launcher",
            settings=LocalSettings,
            default=True,
            help="On this machine: one rank in this process, or a process for each.",
        ),
    ]


@hookimpl
def miles_observer() -> list[Provider]:
    return [
        Provider("console", Console, default=True, help="Progress, and warnings that say what to do."),
        Provider(
            "dump",
            rollout_dumps.DumpWriter,
            settings=rollout_dumps.DumpSettings,
            enabled_by="dump.path",
            help="Writes --save-debug-rollout-data.",
        ),
        *trackers.PROVIDERS,
    ]


@hookimpl
def miles_commands() -> list[Command]:
    return [
        Command(
            "report",
            write_report,
            arguments=("RUN_DIR...",),
            reads=(ReportSettings,),
            help="Write a page with the curves and episodes of runs, finished or not.",
        ),
        Command(
            "data",
            commands.show_data,
            arguments=("FILE",),
            reads=(DataSettings,),
            help="Print the prompt and label of each row, as training reads them.",
        ),
        Command(
            "score",
            commands.score_file,
            arguments=("FILE",),
            reads=(DataSettings,),
            scores=True,
            help="Grade rows that have a response and a label.",
        ),
    ]


@hookimpl
def miles_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"local.own_process": True} if given.get("train.backend") == "fsdp" else {}
    if given.get("partial.enabled") or given.get("rollout.schedule") == "partial":
        defaults |= {"rollout.max_staleness": 2, "tis.enabled": True, "weights.probe": True}
    return defaults | algorithms.defaults(given)


@hookimpl
def miles_check_config(config: Config) -> None:
    scoring.check_functions(config)
    trl_rewards.check_functions(config)
    rewards.check(config)
    adapters.check_functions(config)
    algorithms.check(config)
    trackers.check(config)
    chosen = config.providers
    if chosen.get("launcher") == ("local",) and config.train.nodes > 1:
        raise InputError("--actor-num-nodes above 1 needs a cluster. Add --plugin ray.")
    if chosen.get("trainer") == ("torch",) and config.train.rank_count > 1:
        raise InputError(f"The trainer torch has one rank, not {config.train.rank_count}. Use --train-backend fsdp.")
    replays = config.debug.load_rollout_data is not None
    if (
        chosen.get("source") in (("file",), ("demonstrations",))
        and config.section(DataSettings).path is None
        and not replays
    ):
        raise InputError("There are no prompts. Give --prompt-data.")
    if chosen.get("schedule") == ("partial",) and config.weights.interval > 1:
        raise InputError("--partial-rollout publishes after every step. Leave out --update-weights-interval.")
    if chosen.get("schedule") in (("sync",), ("partial",)):
        synchronous.check_sync(config.section(synchronous.SyncSettings), config.rollout.batch_size)
        if config.train_only and chosen["episode"] == ("single_turn",):
            raise InputError("--debug-train-only starts no engine, so it needs --load-debug-rollout-data.")
