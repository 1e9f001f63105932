"""Choosing a batch. The schedule holds the groups and checks their staleness, so no buffer can lose one."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

from miles_core import Group, InputError, load_function
from miles_plugin_fully_async.settings import AsyncSettings

_FLAG = "--custom-async-data-buffer-path"


@dataclass(eq=False)
class Waiting:
    """This is a group that was admitted and has not been trained on or refused."""

    group: Group
    finished: int | None = None
    """This is its place in the order in which groups were accepted, or None while it runs."""


class Buffer(Protocol):
    def choose(self, waiting: Sequence[Waiting], count: int, /) -> Sequence[Waiting]:
        """`count` finished ones to train on, or fewer to wait for more. `waiting` is in admission order."""


class InAdmissionOrder:
    def choose(self, waiting: Sequence[Waiting], count: int) -> Sequence[Waiting]:
        return list(takewhile(lambda entry: entry.finished is not None, waiting[:count]))


class InFinishOrder:
    def choose(self, waiting: Sequence[Waiting], count: int) -> Sequence[Waiting]:
        finished = [entry for entry in waiting if entry.finished is not None]
        return sorted(finished, key=lambda entry: entry.finished or 0)[:count]


def buffer_class(settings: AsyncSettings) -> type[Buffer]:
    if settings.buffer is None:
        return InAdmissionOrder if settings.on_stale == "wait" else InFinishOrder
    found: type[Buffer] = load_function(settings.buffer, _FLAG)
    if not inspect.isclass(found) or not hasattr(found, "choose"):
        raise InputError(
            f"{_FLAG} {settings.buffer} must be a class with the method choose(waiting, count). Unlike upstream's "
            "buffers it has no put and get: the schedule holds the groups, so that none can be lost."
        )
    return found
