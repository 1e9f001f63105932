"""Choosing the providers of each slot."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from miles_core.plugins.discovery import Candidate, PluginSet
from miles_core.plugins.loading import Plugin
from miles_core.specs.providers import SLOTS, Slot
from miles_core.types.errors import InputError, suggestion

# Any command may ask its context for these.
ALWAYS_FILLED = ("model", "renderer")


@dataclass(frozen=True)
class PromptRewards:
    """These are the rewards that some prompts have in place of the run's."""

    by_key: Mapping[str, Any]
    """It holds the settings that name them, of the datasets that the command uses."""
    names: Collection[str]
    """They include those that the command has no use for."""


def select(
    plugins: PluginSet,
    slots: Collection[str],
    values: Mapping[str, Any],
    sections: Collection[str],
    rewards: PromptRewards,
) -> dict[str, list[Candidate]]:
    """A plugin's own slots are filled when one of its providers is in use, or the command reads their `sections`."""
    filled, candidates = [slot for slot in SLOTS if slot in slots or slot in ALWAYS_FILLED], plugins.candidates
    chosen = {slot: _SlotChoice(slot, SLOTS[slot], None, candidates, values, rewards).chosen() for slot in filled}
    in_use = [candidate.plugin for taken in chosen.values() for candidate in taken]
    for plugin in plugins.plugins:
        for slot, rules in plugin.slots.items():
            if any(own is plugin for own in in_use) or rules.key.partition(".")[0] in sections:
                chosen[slot] = _SlotChoice(slot, rules, plugin, candidates, values, rewards).chosen()
    return chosen


def other_rewards(candidates: list[Candidate], values: Mapping[str, Any], rewards: PromptRewards) -> list[Candidate]:
    """Return the rewards that claim the slot beside a bundled one that `reward.type` names."""
    choice = _SlotChoice("reward", SLOTS["reward"], None, candidates, values, rewards)
    if any(
        candidate.plugin.is_bundled and candidate not in choice.enabled for candidate in choice.named("reward.type")
    ):
        return [own for own in choice.enabled + choice.claims if own.name not in choice.named_by_prompt]
    return []


class _SlotChoice:
    def __init__(
        self,
        slot: str,
        rules: Slot,
        owner: Plugin | None,
        candidates: list[Candidate],
        values: Mapping[str, Any],
        rewards: PromptRewards,
    ) -> None:
        candidates = [candidate for candidate in candidates if candidate.slot == slot]
        self.slot, self.rules, self.candidates, self.values = slot, rules, candidates, values
        self.enabled = [candidate for candidate in candidates if self._cause(candidate)]
        keys = rewards.by_key if slot == "reward" else {}
        self.by_prompt = [candidate for key in keys for candidate in self.named(key, keys)]
        self.named_by_prompt = rewards.names if slot == "reward" else ()
        self.defaults = [candidate for candidate in candidates if candidate.provider.default]
        self.claims = [own for own in self.defaults if not (own.plugin.is_bundled or own.plugin is owner)]

    def chosen(self) -> list[Candidate]:
        named = self.named(self.rules.key)
        if self.rules.many:
            return _without_repeats(named + self.enabled + self.defaults)
        # The run's own rewards come first.
        return _without_repeats(self._own(named) + self.by_prompt)

    def _own(self, named: list[Candidate]) -> list[Candidate]:
        if self.slot == "reward" and (terms := self.named("reward.terms")):
            return self._checked_terms(terms, named)
        # One that some prompts name gives way to any other, and is the run's only if it has no rival.
        enabled, claims = (
            [own for own in some if own.name not in self.named_by_prompt] for some in (self.enabled, self.claims)
        )
        unrivalled = _without_repeats(self.enabled or self.claims)
        own = self._only_one(named + enabled) or self._only_one(claims)
        return own or (unrivalled if len(unrivalled) == 1 else [o for o in self.defaults if o not in self.claims])

    def _cause(self, candidate: Candidate) -> str | None:
        return next((key for key in candidate.provider.enabling_keys if self.values.get(key)), None)

    def named(self, key: str, values: Mapping[str, Any] | None = None) -> list[Candidate]:
        value = (values or self.values).get(key) or ()
        by_name = {candidate.name: candidate for candidate in self.candidates}
        names = [value] if isinstance(value, str) else list(value)
        for name in names:
            if name not in by_name:
                raise InputError(
                    f"There is no {self.slot} {name!r} ({key}).{suggestion(name, by_name)} "
                    f"The loaded plugins offer: {', '.join(by_name) or 'none'}."
                )
        return [by_name[name] for name in names]

    def _only_one(self, candidates: list[Candidate]) -> list[Candidate]:
        candidates = _without_repeats(candidates)
        if len(candidates) > 1:
            is_reward = self.slot == "reward"
            remedy = "list them in reward.terms to sum them" if is_reward else f"name one in {self.rules.key}"
            causes = [self._cause(candidate) for candidate in candidates if candidate in self.enabled]
            if causes:
                remedy = f"unset {causes[0]}" + f", or {remedy}" * is_reward
            raise InputError(
                f"The {candidates[0]} and the {candidates[1]} both claim the {self.slot} slot. "
                f"Leave one out, or {remedy}."
            )
        return candidates

    def _checked_terms(self, terms: list[Candidate], named: list[Candidate]) -> list[Candidate]:
        for candidate in self.enabled:
            if candidate not in terms and candidate.name not in self.named_by_prompt:
                raise InputError(f"{self._cause(candidate)} is set, but reward.terms does not list {candidate.name}.")
        if named:
            raise InputError("Both reward.type and reward.terms are set. Keep one; reward.type=null unsets that.")
        return terms


def _without_repeats(candidates: list[Candidate]) -> list[Candidate]:
    return list({candidate.name: candidate for candidate in candidates}.values())
