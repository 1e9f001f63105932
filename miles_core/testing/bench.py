"""Building providers as a run does, without the run."""

import asyncio
import copy
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from miles_core.config.request import Given, Request
from miles_core.driver.context import Context
from miles_core.plugins.discovery import Candidate, PluginSet
from miles_core.plugins.parts import Part
from miles_core.plugins.plan import Plan
from miles_core.specs.hooks import hookimpl
from miles_core.specs.providers import SLOTS, Provider
from miles_core.specs.text import ModelInfo
from miles_core.testing import tiny
from miles_core.types.episodes import Episode, Group
from miles_core.types.errors import InputError, suggestion

ROWS = 11
TEMPERATURE = 0.8
# A tenth of the vocabulary, so that the responses of a random model end at different lengths. No ASCII text has them.
STOP_TOKENS = tuple(range(140, 166))


def tiny_settings() -> dict[str, Any]:
    """They hide little: a temperature other than 1, unequal lengths, and a rate that moves the weights."""
    prompts = tiny.shared_path("prompts.jsonl")
    if not prompts.exists():
        rows = ({"prompt": f"What is {row} + {row**3}?", "label": row + row**3} for row in range(ROWS))
        prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model.path": str(tiny.shared_model_path()),
        "model.device": "cpu",
        "data.path": str(prompts),
        "reward.type": "deterministic_random",
        "rollout.batch_size": 2,
        "rollout.n_samples": 4,
        "rollout.max_response_len": 8,
        "rollout.temperature": TEMPERATURE,
        "rollout.stop_token_ids": STOP_TOKENS,
        "optim.lr": 1e-2,
        "train.steps": 2,
    }


def stand_ins(**parts: Any) -> tuple[ModuleType, dict[str, str]]:
    """Return a plugin that offers these objects for the slots that they are named after, and the settings that choose
    them.
    """

    def always(value: Any) -> Any:
        return lambda *_: value

    plugin = ModuleType("stand_ins")
    for hook in {SLOTS[slot].hook for slot in parts}:
        own = (slot for slot in parts if SLOTS[slot].hook == hook)
        offered = [Provider("stand_in", always(parts[slot]), slot=slot, attachments=("image",)) for slot in own]
        setattr(plugin, hook, hookimpl(always(offered)))
    return plugin, {SLOTS[slot].key: "stand_in" for slot in parts}


class _Context(Context):
    @cached_property
    def model(self) -> ModelInfo:
        tiny.shared_model()
        return super().model


class Bench:
    """The plan of a tiny run with these plugins. The model is made only when something asks for it."""

    def __init__(self, plugins: Iterable[Any] = (), *layers: Mapping[str, Any] | None) -> None:
        request = Request()
        request.add(tiny_settings(), as_defaults=True)
        for settings in layers:
            request.add(settings or {})
        request.plugins += [Given(plugin) for plugin in ([plugins] if isinstance(plugins, str | Path) else plugins)]
        self.plan = Plan.make(request, PluginSet(request.plugins), tuple(SLOTS))
        self._set = {key for key, given in request.values.items() if not given.is_default}
        self.context = _Context(self.plan)

    def name_in(self, slot: str, name: str | None) -> str:
        """Return the provider under test.

        A plugin's that is not chosen is an error, or the built-in one would pass for it.
        """
        if slot not in SLOTS:
            raise InputError(f"There is no slot {slot!r}.{suggestion(slot, SLOTS)}")
        plugins = [plugin for plugin in self.plan.plugins.requested if plugin.name != "stand_ins"]

        def is_meant(candidate: Candidate) -> bool:
            if name is not None:
                return candidate.name == name
            return (
                candidate.plugin in plugins
                if plugins
                else bool({SLOTS[slot].key, *candidate.provider.enabling_keys} & self._set)
            )

        names = [candidate.name for candidate in self.plan.chosen(slot) if is_meant(candidate)]
        if not names and not plugins and name is None:
            raise InputError(f"Say which {slot} to test: give `plugins`, `name`, or a setting that chooses it.")
        if not names:
            wanted = repr(name) if name else f"of {plugins[-1]}"
            raise InputError(f"No {slot} {wanted} is chosen. Make it a default, or set {SLOTS[slot].key}.")
        if len(names) > 1:
            raise InputError(f"Say with `name` which {slot} to test: {' or '.join(names)}.")
        return names[0]

    def part(self, slot: str, name: str | None) -> Part[Any]:
        name = self.name_in(slot, name)
        if slot not in ("reward", "filter"):
            tiny.shared_model()
        return self.context.parts.named(slot, name)


@contextmanager
def build(
    slot: str, plugins: Iterable[Any], settings: Mapping[str, Any] | None = None, *, name: str | None = None
) -> Iterator[Any]:
    """Return what the plugins' provider for this slot builds from these settings. It is closed when the block ends."""
    bench = Bench(plugins, settings)
    try:
        yield bench.part(slot, name).value
    finally:
        asyncio.run(bench.context.parts.close())


def score(episode: Episode, plugins: Iterable[Any], settings: Mapping[str, Any] | None = None) -> float | None:
    """Return what the chosen rewards give a copy of the episode. None is no verdict; what a reward raises is raised."""
    episode = dataclasses.replace(copy.deepcopy(episode), reward=None, reward_terms={})
    bench, group = Bench(plugins, settings), Group(episode.group, episode.prompt, [episode])
    if len(bench.plan.chosen("reward")) == 1:
        bench.name_in("reward", None)

    async def main() -> None:
        try:
            await bench.context.rewards.score(group)
        finally:
            await bench.context.parts.close()

    asyncio.run(main())
    if group.failure is not None:
        raise group.failure
    return episode.reward
