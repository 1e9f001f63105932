"""Building providers, and looking after what they build."""

from __future__ import annotations

import asyncio
import copy
import inspect
import json
from collections.abc import Iterable, Mapping, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from loguru import logger

from miles_core.plugins.discovery import Candidate
from miles_core.plugins.plan import Plan
from miles_core.runtime.user_code import awaited
from miles_core.specs.capabilities import Closing, Reporting, Stateful, has_member, implements, members
from miles_core.specs.context import RunContext
from miles_core.types.attachments import Attachment, check_kind
from miles_core.types.errors import InputError, MilesError, blame, describe

T = TypeVar("T", covariant=True)
C = TypeVar("C")
_CLOSE_SECONDS = 60


@dataclass(frozen=True)
class Part(Generic[T]):
    """A part is what a provider built, with the name to put on its errors."""

    value: T
    name: str
    label: str
    attachments: tuple[str, ...] = ()
    """Its provider reads these kinds."""
    is_function: bool = False

    def blame(self) -> AbstractContextManager[None]:
        return blame(self.label)

    def require(self, capability: type[C], purpose: str) -> C:
        """Return the value as one with that capability, or refuse the run."""
        if implements(self.value, capability):
            return self.value
        missing = next(name for name in members(capability) if not has_member(self.value, name))
        raise InputError(f"{self.label} cannot serve {purpose}, as it has no method {missing}.")

    def check_attachments(self, attachments: Iterable[Attachment]) -> None:
        """Refuse those that it would pass over in silence."""
        for attachment in attachments:
            check_kind(attachment.kind, self.attachments, self.label)


class Parts:
    """It holds the parts of one process. Each slot is built on first use."""

    def __init__(self, plan: Plan, context: RunContext) -> None:
        self.plan, self._context = plan, context
        self._built: dict[str, Part[Any]] = {}
        # From a checkpoint, of providers that are yet to be built.
        self._waiting_states: dict[str, Any] = {}

    def all(self, slot: str) -> list[Part[Any]]:
        return [self._build(candidate) for candidate in self.plan.chosen(slot)]

    def one(self, slot: str) -> Part[Any]:
        return self.all(slot)[0]

    def named(self, slot: str, name: str) -> Part[Any]:
        return self._build(next(candidate for candidate in self.plan.chosen(slot) if candidate.name == name))

    def _build(self, candidate: Candidate) -> Part[Any]:
        key = f"{candidate.slot}/{candidate.name}"
        if key not in self._built:
            self.plan.prepare_process()
            label = f"The {candidate}"
            with blame(label):
                value = candidate.provider.factory(
                    self.plan.config.sections.get(candidate.section or ""), self._context
                )
            self._built[key] = Part(value, candidate.name, label, candidate.provider.attachments, candidate.is_function)
            for method in candidate.rules.methods:
                if not callable(getattr(value, method, None)):
                    raise InputError(f"{label} built {value!r}, which has no method {method}.")
                called = value if inspect.isroutine(value) and method == "__call__" else getattr(value, method)
                if candidate.rules.plain and inspect.iscoroutinefunction(called):
                    raise InputError(f"{label} is async, but its slot is not awaited. Make it a plain function.")
            if hasattr(value, "state_dict") != hasattr(value, "load_state_dict"):
                raise InputError(f"{label} needs both state_dict and load_state_dict, or its runs could not resume.")
            if key in self._waiting_states:
                self.load_state_dict({key: self._waiting_states.pop(key)})
        return self._built[key]

    def disown(self, part: Part[Any]) -> None:
        """Leave it to someone else to close."""
        self._built = {key: built for key, built in self._built.items() if built is not part}

    def step_metrics(self, *but_for: str) -> dict[str, float]:
        """Leave out the slots that are built here too, but report from another process."""
        metrics = {}
        for key, part in list(self._built.items()):
            if implements(part.value, Reporting) and key.partition("/")[0] not in but_for:
                with part.blame():
                    metrics.update({name: float(value) for name, value in part.value.step_metrics().items()})
        return metrics

    def state_dict(self, *but_for: str) -> dict[str, Any]:
        """Leave out the slots that are built here too, but live in another process."""
        states = copy.deepcopy(self._waiting_states)
        for key, part in list(self._built.items()):
            if implements(part.value, Stateful) and key.partition("/")[0] not in but_for:
                with part.blame():
                    _check_keys(state := part.value.state_dict())
                    # The round trip makes a copy, and finds what a checkpoint could not hold.
                    states[key] = json.loads(json.dumps(state))
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for key, state in states.items():
            slot, _, name = key.partition("/")
            if key in self._built:
                with self._built[key].blame():
                    self._built[key].value.load_state_dict(copy.deepcopy(state))
            elif name in self.plan.config.providers.get(slot, ()):
                self._waiting_states[key] = state
            else:
                logger.warning("The checkpoint holds state of the {} {}, which this run does not use.", slot, name)

    async def close(self) -> None:
        """Close the parts in reverse order. One that fails does not keep the others open."""
        while self._built:
            _, part = self._built.popitem()
            try:
                if implements(part.value, Closing):
                    await asyncio.wait_for(awaited(part.value.close()), _CLOSE_SECONDS)
            except (Exception, SystemExit) as error:
                logger.warning("{} failed to close: {}", part.label, describe(error))


def _check_keys(state: Any) -> None:
    if isinstance(state, dict):
        for key in state:
            if not isinstance(key, str):
                raise MilesError(
                    f"its state has the key {key!r}, which JSON would turn into text. Use text keys, or pairs."
                )
        state = list(state.values())
    if isinstance(state, list | tuple):
        for item in state:
            _check_keys(item)


def in_order(results: Any, count: int) -> list[Any]:
    """List a provider's results for that many items. `list` alone would take a dict's keys for them."""
    if isinstance(results, Mapping | Set | str) or not isinstance(results, Iterable):
        raise TypeError(f"it returned a {type(results).__name__}, not a list in the order of its argument")
    if len(listed := list(results)) != count:
        raise ValueError(f"it returned {len(listed)} results for {count} items")
    return listed
