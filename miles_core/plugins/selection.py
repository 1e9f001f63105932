"""Choosing the providers of each slot."""

from collections.abc import Collection, Mapping
from typing import Any

from miles_core.plugins.discovery import Candidate
from miles_core.plugins.loading import Plugin
from miles_core.specs.providers import SLOTS, Slot
from miles_core.types.errors import InputError, suggestion

# Any command may ask its context for these.
ALWAYS_FILLED = ("model", "renderer")


def select(
    candidates: list[Candidate], slots: Collection[str], values: Mapping[str, Any]
) -> dict[str, list[Candidate]]:
    """A plugin's own slots are filled when one of its providers is in use."""
    filled = [slot for slot in SLOTS if slot in slots or slot in ALWAYS_FILLED]
    chosen = {slot: _SlotChoice(slot, SLOTS[slot], None, candidates, values).chosen() for slot in filled}
    for plugin in [candidate.plugin for taken in chosen.values() for candidate in taken]:
        for slot, rules in plugin.slots.items():
            chosen[slot] = _SlotChoice(slot, rules, plugin, candidates, values).chosen()
    return chosen


def other_rewards(candidates: list[Candidate], values: Mapping[str, Any]) -> list[Candidate]:
    """Return the rewards that claim the slot beside a bundled one that `reward.type` names."""
    choice = _SlotChoice("reward", SLOTS["reward"], None, candidates, values)
    if any(
        candidate.plugin.is_bundled and candidate not in choice.enabled for candidate in choice.named("reward.type")
    ):
        return choice.enabled + choice.claims
    return []


class _SlotChoice:
    def __init__(
        self, slot: str, rules: Slot, owner: Plugin | None, candidates: list[Candidate], values: Mapping[str, Any]
    ) -> None:
        candidates = [candidate for candidate in candidates if candidate.slot == slot]
        self.slot, self.rules, self.candidates, self.values = slot, rules, candidates, values
        self.enabled = [candidate for candidate in candidates if values.get(candidate.provider.enabled_by or "")]
        self.defaults = [candidate for candidate in candidates if candidate.provider.default]
        self.claims = [own for own in self.defaults if not (own.plugin.is_bundled or own.plugin is owner)]

    def chosen(self) -> list[Candidate]:
        named = self.named(self.rules.key)
        if self.rules.many:
            return _without_repeats(named + self.enabled + self.defaults)
        if self.slot == "reward" and (terms := self.named("reward.terms")):
            return self._checked_terms(terms, named)
        return self._only_one(named + self.enabled) or self._only_one(self.claims) or self.defaults

    def named(self, key: str) -> list[Candidate]:
        value = self.values.get(key) or ()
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
            causes = [candidate.provider.enabled_by for candidate in candidates if candidate in self.enabled]
            if causes:
                remedy = f"unset {causes[0]}" + f", or {remedy}" * is_reward
            raise InputError(
                f"The {candidates[0]} and the {candidates[1]} both claim the {self.slot} slot. "
                f"Leave one out, or {remedy}."
            )
        return candidates

    def _checked_terms(self, terms: list[Candidate], named: list[Candidate]) -> list[Candidate]:
        for candidate in self.enabled:
            if candidate not in terms:
                raise InputError(
                    f"{candidate.provider.enabled_by} is set, but reward.terms does not list {candidate.name}."
                )
        if named:
            raise InputError("Both reward.type and reward.terms are set. Keep one; reward.type=null unsets that.")
        return terms


def _without_repeats(candidates: list[Candidate]) -> list[Candidate]:
    return list({candidate.name: candidate for candidate in candidates}.values())
