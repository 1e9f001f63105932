"""A function that is named as a reward. Its parameters tell which of the three conventions it follows."""

import inspect
from collections.abc import Callable
from typing import Any

from miles_bundled_graders import EntrySettings
from miles_bundled_vision import Images

from miles_bundled_functions.scoring import CustomReward, CustomRewardSettings
from miles_bundled_functions.trl_rewards import ALWAYS_PASSED, OneTrlReward, TrlSettings
from miles_core import Episode, InputError, Provider, RunContext, load_function

_FORMS = "fn(episode), TRL's fn(completions, **columns), or upstream's fn(args, sample)"


def _with_images(function: Callable[..., Any], context: RunContext) -> Callable[[Episode], Any]:
    images = Images(context)
    return lambda episode: function(episode, images=images.of(episode))


def provider_of(path: str) -> Provider:
    function, name = load_function(path, "The reward"), path.replace(":", ".").rpartition(".")[2]
    if inspect.isclass(function):
        raise InputError(f"The reward {name} is a class. Give an object of it, or a function: {_FORMS}.")
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []  # A function written in C may have no signature.
    positional = [own for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
    required = [own.name for own in positional if own.default is own.empty]
    takes_only_keywords = not positional and any(own.kind is own.VAR_KEYWORD for own in parameters)
    if takes_only_keywords or any(own.name in ALWAYS_PASSED for own in parameters):
        return Provider(path, lambda _, context: OneTrlReward(path, context), reads=(TrlSettings,))
    if len(required) == 2 and required[0].lstrip("_") in ("args", "") and required[1] in ("sample", "samples"):
        settings = CustomRewardSettings(path, by_group=required[1] == "samples")
        return Provider(path, lambda _, context: CustomReward(settings, context), reads=(EntrySettings,))
    if takes_images := any(own.name == "images" for own in parameters[1:]):
        required = [name for name in required if name != "images"]
    if len(required) == 1 and required[0] not in ("completion", "response", "text", "answer"):
        return Provider(path, lambda _, context: _with_images(function, context) if takes_images else function)
    raise InputError(f"The reward {name} takes ({', '.join(map(str, parameters))}). It must be one of {_FORMS}.")
