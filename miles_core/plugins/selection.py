"""Choosing the providers of each slot."""

from collections.abc import Collection, Mapping
from typing import Any

from miles_core.errors import InputError, suggestion
from miles_core.plugins.discovery import BUILTIN, Offer
from miles_core.plugins.provider import SLOTS, Slot


def select(offers: list[Offer], slots: Collection[str], values: Mapping[str, Any]) -> dict[str, list[Offer]]:
    """A plugin's own slots are filled when one of its providers is in use."""
    chosen = {slot: _SlotChoice(slot, SLOTS[slot], BUILTIN, offers, values).chosen() for slot in SLOTS if slot in slots}
    for plugin in [offer.plugin for taken in chosen.values() for offer in taken]:
        for slot, rules in plugin.slots.items():
            chosen[slot] = _SlotChoice(slot, rules, plugin.name, offers, values).chosen()
    return chosen


def other_rewards(offers: list[Offer], values: Mapping[str, Any]) -> list[Offer]:
    """The rewards that claim the slot beside a built-in one that `reward.type` names."""
    choice = _SlotChoice("reward", SLOTS["reward"], BUILTIN, offers, values)
    if any(offer.plugin.name == BUILTIN and offer not in choice.enabled for offer in choice.named("reward.type")):
        return choice.enabled + choice.claims
    return []


class _SlotChoice:
    def __init__(self, slot: str, rules: Slot, owner: str, offers: list[Offer], values: Mapping[str, Any]) -> None:
        offers = [offer for offer in offers if offer.slot == slot]
        self.slot, self.rules, self.offers, self.values = slot, rules, offers, values
        self.enabled = [offer for offer in offers if values.get(offer.provider.enabled_by or "")]
        self.defaults = [offer for offer in offers if offer.provider.default]
        self.claims = [offer for offer in self.defaults if offer.plugin.name != owner]

    def chosen(self) -> list[Offer]:
        named = self.named(self.rules.key)
        if self.rules.many:
            return _without_repeats(named + self.enabled + self.defaults)
        if self.slot == "reward" and (terms := self.named("reward.terms")):
            return self._checked_terms(terms, named)
        return self._only_one(named + self.enabled) or self._only_one(self.claims) or self.defaults

    def named(self, key: str) -> list[Offer]:
        value = self.values.get(key) or ()
        by_name = {offer.name: offer for offer in self.offers}
        names = [value] if isinstance(value, str) else list(value)
        for name in names:
            if name not in by_name:
                raise InputError(
                    f"There is no {self.slot} {name!r} ({key}).{suggestion(name, by_name)} "
                    f"The loaded plugins offer: {', '.join(by_name) or 'none'}."
                )
        return [by_name[name] for name in names]

    def _only_one(self, offers: list[Offer]) -> list[Offer]:
        offers = _without_repeats(offers)
        if len(offers) > 1:
            is_reward = self.slot == "reward"
            remedy = "list them in reward.terms to sum them" if is_reward else f"name one in {self.rules.key}"
            causes = [offer.provider.enabled_by for offer in offers if offer in self.enabled]
            if causes:
                remedy = f"unset {causes[0]}" + f", or {remedy}" * is_reward
            raise InputError(
                f"The {offers[0]} and the {offers[1]} both claim the {self.slot} slot. Leave one out, or {remedy}."
            )
        return offers

    def _checked_terms(self, terms: list[Offer], named: list[Offer]) -> list[Offer]:
        for offer in self.enabled:
            if offer not in terms:
                raise InputError(f"{offer.provider.enabled_by} is set, but reward.terms does not list {offer.name}.")
        if named:
            raise InputError("Both reward.type and reward.terms are set. Keep one; reward.type=null unsets that.")
        return terms


def _without_repeats(offers: list[Offer]) -> list[Offer]:
    return list({offer.name: offer for offer in offers}.values())
