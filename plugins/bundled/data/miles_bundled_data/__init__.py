"""Prompts from files and datasets, for training, evaluation and the commands `data` and `score`."""

from collections.abc import Iterator

from miles_bundled_vision import VisionSettings

from miles_bundled_data import commands
from miles_bundled_data.curriculum import Curriculum, CurriculumSettings
from miles_bundled_data.demonstrations import to_demonstration
from miles_bundled_data.evaluator import EvalSets, EvalSetSettings, metric_faults
from miles_bundled_data.mix import source_of
from miles_bundled_data.names import names_of
from miles_bundled_data.nested import Chat, from_text, plain_text
from miles_bundled_data.prompts import ORIGINAL
from miles_bundled_data.rows import DataReader, read_rows
from miles_bundled_data.sets import training_sets
from miles_bundled_data.settings import DataSettings
from miles_core import Command, Config, Provider, Slot, hookimpl

__all__ = ["ORIGINAL", "Chat", "DataReader", "from_text", "names_of", "plain_text", "read_rows"]

MILES_SLOTS = {"data_reader": Slot("miles_data_reader", "data.readers", ("rows",), many=True, plain=True)}


@hookimpl
def miles_rollout() -> list[Provider]:
    return [
        Provider(
            "file", source_of, slot="source", settings=DataSettings, default=True, help="The rows of --prompt-data."
        ),
        Provider(
            "demonstrations",
            lambda settings, context: source_of(settings, context, to_demonstration),
            slot="source",
            settings=DataSettings,
            help="The same with their replies, for --loss-type sft_loss.",
        ),
        Provider(
            "curriculum",
            Curriculum,
            slot="source",
            settings=CurriculumSettings,
            reads=(DataSettings,),
            enabled_by="curriculum.enabled",
            gives_way=True,
            help="The rows of --prompt-data, but those that are always solved less often.",
        ),
    ]


@hookimpl
def miles_eval() -> Provider:
    return Provider(
        "eval_sets",
        EvalSets,
        settings=EvalSetSettings,
        reads=(DataSettings,),
        enabled_by=("eval_sets.paths", "eval_sets.sets"),
        help="Mean reward and pass@k on --eval-prompt-data.",
    )


@hookimpl
def miles_commands() -> list[Command]:
    return [
        Command(
            "data",
            commands.show_data,
            arguments=("FILE",),
            reads=(DataSettings, VisionSettings),
            main_flags=("--hf-checkpoint", "--apply-chat-template", "--input-key", "--label-key"),
            help="Print the prompt and label of each row, as training reads them.",
        ),
        Command(
            "score",
            commands.score_file,
            arguments=("FILE",),
            reads=(DataSettings, VisionSettings),
            scores=True,
            main_flags=("--rm-type", "--custom-rm-path", "--reward-terms", "--label-key"),
            help="Grade rows that have a response and a label.",
        ),
    ]


@hookimpl
def miles_check_config(config: Config) -> Iterator[str]:
    # For each dataset, the key that could give it a reward of its own. None stands for prompts without one.
    keys: list[str | None] = []
    has_curriculum = isinstance(config.sections.get("curriculum"), CurriculumSettings)
    if has_curriculum or config.providers.get("source") in (("file",), ("demonstrations",)):
        data = config.section(DataSettings)
        if not (training_sets(data) or data.path or config.debug.load_rollout_data):
            yield "There are no prompts. Give --prompt-data."
        keys += [f"data.sets.{name}.reward" for name in training_sets(data)] or [None]
    elif "source" in config.providers:
        keys.append(None)
    evaluators = config.providers.get("evaluator", ())
    if "eval_sets" in evaluators:
        sets = config.section(EvalSetSettings).each()
        keys += [own.reward_key(name) for name, own in sets.items()]
        if config.run.keep_best and evaluators == ("eval_sets",) and "objective" in config.providers:
            yield from metric_faults(config.run.keep_best, sets)
    if keys and set(evaluators) <= {"eval_sets"} and all(key in config.rewards_by_key for key in keys):
        for key in config.typed & {"reward.type", "reward.terms"}:
            yield f"{key} is set, but every dataset has a reward of its own. To change one, set {keys[-1]}."
