"""A user's function of the image. Its parameters say by their names what it is given."""

import inspect
from collections.abc import Callable
from typing import Any

from miles_core import Episode, InputError, Provider, load_function
from miles_plugin_diffusion.output import OUTPUT, generated_image


def _metadata(episode: Episode) -> dict[str, Any]:
    """Leave out the image, and give back what the row had under its key."""
    others = {name: own for name, own in episode.metadata.items() if name != OUTPUT}
    return others | {name: own for name, own in episode.prompt.metadata.items() if name == OUTPUT}


_IMAGE = "generated_image"
_ARGUMENTS: dict[str, Callable[[Episode], Any]] = {
    _IMAGE: generated_image,
    "prompt": lambda episode: episode.prompt.text,
    "label": lambda episode: episode.label,
    "metadata": _metadata,
    "episode": lambda episode: episode,
}
_OF_TEXT_OR_INPUTS = {"completions", "completion_ids", "image", "images"}


def provider_of(path: str) -> Provider | None:
    """Return None for `fn(episode)` and for upstream's forms, which the bundled plugin serves."""
    function = load_function(path, "The reward")
    if inspect.isclass(function) or inspect.isbuiltin(function):
        return None
    parameters = inspect.signature(function).parameters
    if not parameters.keys() & {_IMAGE, *_OF_TEXT_OR_INPUTS}:
        return None
    named = [own for own in parameters.values() if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]
    unknown = [own.name for own in named if own.name not in _ARGUMENTS and own.default is own.empty]
    if unknown or _IMAGE not in parameters:
        raise InputError(
            f"The reward {path} takes ({', '.join(parameters)}). A reward of images takes {_IMAGE}, and may take "
            f"{', '.join(list(_ARGUMENTS)[1:])}."
        )

    def arguments(episode: Episode) -> dict[str, Any]:
        return {name: read(episode) for name, read in _ARGUMENTS.items() if name in parameters}

    async def awaiting(episode: Episode) -> Any:
        return await function(**arguments(episode))

    def plain(episode: Episode) -> Any:
        return function(**arguments(episode))

    return Provider(path, lambda *_: awaiting if inspect.iscoroutinefunction(function) else plain)
