"""Prompts from files and datasets, for training, evaluation and the commands `data` and `score`."""

from miles_bundled_data import commands
from miles_bundled_data.demonstrations import to_demonstration
from miles_bundled_data.evaluator import EvalSets, EvalSetSettings
from miles_bundled_data.nested import Chat, from_text, plain_text
from miles_bundled_data.prompts import ORIGINAL
from miles_bundled_data.rows import read_rows
from miles_bundled_data.settings import DataSettings
from miles_bundled_data.source import FileSource
from miles_core import Command, Config, InputError, Provider, hookimpl

__all__ = ["ORIGINAL", "Chat", "from_text", "plain_text", "read_rows"]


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
    ]


@hookimpl
def miles_eval() -> Provider:
    return Provider(
        "eval_sets",
        EvalSets,
        settings=EvalSetSettings,
        reads=(DataSettings,),
        enabled_by="eval_sets.paths",
        help="Mean reward and pass@k on --eval-prompt-data.",
    )


@hookimpl
def miles_commands() -> list[Command]:
    return [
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
def miles_check_config(config: Config) -> None:
    reads_rows = config.providers.get("source") in (("file",), ("demonstrations",))
    if reads_rows and config.section(DataSettings).path is None and config.debug.load_rollout_data is None:
        raise InputError("There are no prompts. Give --prompt-data.")
