"""Several datasets in one run: the settings that each is read with."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from miles_bundled_data.names import names_of
from miles_bundled_data.settings import DataSettings, SetSettings, TrainingSet
from miles_core import InputError

S = TypeVar("S", bound=SetSettings)
_READING = [own.name for own in dataclasses.fields(SetSettings) if own.name != "reward"]


def merged(paths: Mapping[str, str], entries: Mapping[str, S], kind: type[S], key: str) -> dict[str, S]:
    """An entry without a path says more about the file of its name."""
    sets = {name: kind(path=path) for name, path in paths.items()}
    for name, entry in entries.items():
        if entry.path is None and name not in paths:
            known = f" The others are named {', '.join(paths)}." if paths else ""
            raise InputError(f"{key}.{name} has no path. Give it one, or remove it with {key}.{name}=null.{known}")
        if entry.path is not None and paths.get(name, entry.path) != entry.path:
            raise InputError(f"Both {paths[name]} and {entry.path} have the name {name}. Rename one in {key}.")
        sets[name] = dataclasses.replace(entry, path=entry.path or paths[name])
    return sets


def training_sets(settings: DataSettings) -> dict[str, TrainingSet]:
    """It is empty if the run has only one dataset, which has no name."""
    if isinstance(settings.path, str) and not settings.sets:
        return {}
    paths = (settings.path,) if isinstance(settings.path, str) else settings.path or ()
    return merged(dict(zip(names_of(paths), paths, strict=True)), settings.sets, TrainingSet, "data.sets")


def read_as(settings: DataSettings, *layers: SetSettings | None) -> DataSettings:
    """Return the settings for one dataset. What a later layer sets wins."""
    for layer in filter(None, layers):
        given = {name: value for name in _READING if (value := getattr(layer, name)) is not None}
        given["chat_template_kwargs"] = {**settings.chat_template_kwargs, **layer.chat_template_kwargs}
        given["multimodal_keys"] = layer.multimodal_keys or settings.multimodal_keys
        settings = dataclasses.replace(settings, **given)
    return settings
