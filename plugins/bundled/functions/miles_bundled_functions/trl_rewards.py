"""Reward functions written for TRL's GRPOTrainer."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar

from miles_bundled_data import ORIGINAL
from miles_bundled_vision import IMAGE, Images, digests_of, image_part

from miles_core import Config, Episode, InputError, Prompt, Provider, RunContext, awaited, load_function, setting

FLAG = "--trl-reward-funcs"
ALWAYS_PASSED = ("prompts", "completions", "completion_ids")
_FROM_THE_TRAINER = ("trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class TrlSettings:
    """The reward `trl`: your own functions, written for TRL."""

    section: ClassVar[str] = "trl"
    reward_funcs: tuple[str, ...] = setting(
        (), "Each a plain or async `fn(prompts, completions, **columns)` that returns a list.", kind="dotted_path"
    )
    reward_weights: tuple[float, ...] = setting((), "Their weights in the sum. Unset: 1 each.")


@dataclass(frozen=True)
class _Function:
    name: str
    call: Callable[..., Any]
    weight: float
    required: set[str]
    accepted: set[str] | None
    """It is None if the function takes any keyword."""


def _load(settings: TrlSettings) -> list[_Function]:
    paths, weights = settings.reward_funcs, settings.reward_weights or (1.0,) * len(settings.reward_funcs)
    if not paths:
        raise InputError(f"Give the functions with {FLAG}.")
    if len(weights) != len(paths):
        raise InputError(f"--trl-reward-weights has {len(weights)} weights for {len(paths)} functions.")
    names = [path.replace(":", ".").rpartition(".")[2] for path in paths]
    functions = []
    for path, name, weight in zip(paths, names, weights, strict=True):
        call = load_function(path, FLAG)
        try:
            parameters = list(inspect.signature(call).parameters.values())
        except ValueError:
            parameters = []
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        accepted = None if any(p.kind is p.VAR_KEYWORD for p in parameters) else {p.name for p in named}
        if inspect.isclass(call) or not (accepted is None or accepted & set(ALWAYS_PASSED)):
            raise InputError(
                f"{FLAG} {path} must be a function fn(completions, **columns). If it makes one, call it in a file of "
                "your own and name the result. For a function fn(args, sample), use --custom-rm-path."
            )
        required = {p.name for p in named if p.default is p.empty}
        functions.append(_Function(name if names.count(name) == 1 else path, call, weight, required, accepted))
    return functions


def check_functions(config: Config) -> None:
    if "trl" in config.providers.get("reward", ()):
        _load(config.section(TrlSettings))


def _original(prompt: Prompt) -> tuple[Any, dict[str, Any]]:
    """Return the prompt before its template, and the row's columns.

    Of a plugin's source, label and metadata are those.
    """
    if (original := prompt.metadata.get(ORIGINAL)) is None:
        return prompt.messages or prompt.text, {"label": prompt.label, **prompt.metadata}
    columns = {name: value for name, value in original["columns"].items() if name not in ("prompt", "completion")}
    return original["prompt"], columns


def _messages_after_the_prompt(episode: Episode) -> list[dict[str, Any]]:
    """Rewards grade the last, so that is never a tool's result."""
    messages = episode.new_messages
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    return messages


def _with_pictures(arguments: dict[str, Any], picture: Callable[[str], Any]) -> dict[str, Any]:
    """Replace digests by Pillow images: bare in a column, and as `{"type": "image", "image": ...}` in a message."""

    def opened(value: Any, is_in_a_message: bool) -> Any:
        if isinstance(value, list):
            return [opened(own, is_in_a_message) for own in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {"type", "digest"} and value["type"] == IMAGE:
            return {"type": IMAGE, IMAGE: picture(value["digest"])} if is_in_a_message else picture(value["digest"])
        return {key: opened(own, "role" in value) for key, own in value.items()}

    return {name: own if name == "completion_ids" else opened(own, False) for name, own in arguments.items()}


class TrlRewards:
    """As in TRL, a None leaves one function out of an episode's sum. If all say None, there is no verdict."""

    _notes_terms = True

    def __init__(self, settings: TrlSettings, context: RunContext) -> None:
        self._functions, self._steps = _load(settings), context.config.train.steps
        self._images = Images(context)
        self._with_tools = context.config.providers.get("episode") == ("tools",)
        for function in self._functions:
            if "completion_ids" in function.required and context.config.model.path is None:
                raise InputError(
                    f"{function.name} reads completion_ids, so it needs a tokenizer. Give --hf-checkpoint."
                )

    def check_prompt(self, prompt: Prompt) -> None:
        columns = _original(prompt)[1]
        for function in self._functions:
            if missing := function.required.difference(columns, ALWAYS_PASSED, _FROM_THE_TRAINER, ["images"]):
                if "environments" in missing:
                    raise ValueError(f"{function.name} takes environments. Score in get_reward() of the --tools class.")
                raise ValueError(f"{function.name} takes the column {min(missing)!r}. It has: {', '.join(columns)}.")

    async def score_group(self, episodes: Sequence[Episode]) -> list[float | None]:
        totals: list[float | None] = [None] * len(episodes)
        gave_nan: set[int] = set()
        opened = cache(self._images.open)
        for function in self._functions:
            arguments = self._arguments(episodes)
            if "images" in (function.accepted or function.required) and "images" not in arguments:
                arguments["images"] = [list(map(image_part, digests_of(episode))) for episode in episodes]
            if function.accepted is not None:
                arguments = {name: value for name, value in arguments.items() if name in function.accepted}
            arguments = _with_pictures(arguments, cache(lambda digest: opened(digest).copy()))
            results = await awaited(function.call(**arguments))
            if isinstance(results, Mapping | Set | str) or not hasattr(results, "__iter__"):
                raise TypeError(f"{function.name} returned {results!r:.80}, not a list with a reward per completion")
            if len(results := list(results)) != len(episodes):
                raise ValueError(f"{function.name} returned {len(results)} rewards for {len(episodes)} completions")
            for index, (episode, result) in enumerate(zip(episodes, results, strict=True)):
                if isinstance(result, str | bytes):
                    raise TypeError(f"{function.name} returned the text {result!r:.80} as a reward")
                if result is not None and math.isnan(value := float(result)):
                    gave_nan.add(index)
                elif result is not None:
                    if math.isfinite(value) and self._notes_terms:
                        episode.reward_terms[f"trl/{function.name}"] = value
                    totals[index] = (totals[index] or 0.0) + function.weight * value
        # The core tells whether the reply caused a NaN, and so is a wrong answer.
        return [math.nan if total is None and index in gave_nan else total for index, total in enumerate(totals)]

    def _arguments(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        def log_metric(name: str, value: float) -> None:
            if math.isfinite(value):
                for episode in episodes:
                    episode.reward_terms[f"trl/metrics/{name}"] = float(value)

        # Copied for each episode, so that a function that edits its arguments harms no other.
        rows = [copy.deepcopy(_original(episode.prompt)) for episode in episodes]
        prompt, columns = rows[0]
        as_text = isinstance(prompt, str) and not self._with_tools
        versions = (max(segment.versions, default=0) for episode in episodes for segment in episode.segments)
        return {name: [row[1][name] for row in rows] for name in columns} | {
            "prompts": [row[0] for row in rows],
            "completions": [e.answer if as_text else _messages_after_the_prompt(e) for e in episodes],
            "completion_ids": [episode.response_ids for episode in episodes],
            "trainer_state": SimpleNamespace(global_step=max(0, *versions), max_steps=self._steps),
            "log_metric": log_metric,
            "log_extra": lambda column, values: None,
        }


class OneTrlReward(TrlRewards):
    """It is a reward of its own, whose None leaves the episode to the run's other rewards."""

    _notes_terms = False

    def __init__(self, path: str, context: RunContext) -> None:
        super().__init__(TrlSettings((path,)), context)
        self._config = context.config

    async def score_group(self, episodes: Sequence[Episode]) -> list[Any]:
        has_others = len(self._config.reward_weights(episodes[0].prompt.reward_key)) > 1
        return [NotImplemented if own is None and has_others else own for own in await super().score_group(episodes)]


PROVIDER = Provider(
    "trl", TrlRewards, settings=TrlSettings, enabled_by="trl.reward_funcs", help="Your own functions, written for TRL."
)
