"""Slots that a plugin adds to the core's."""

from dataclasses import dataclass

import pytest
from runs import plugin_with

from miles_core import InputError, Provider, Slot, setting
from miles_core.driver.context import Context


@dataclass(frozen=True)
class Kitchen:
    oven: str | None = setting(None, "The provider of the oven.")


def kitchen_plugin(key="kitchen.oven", **hooks):
    episode = Provider("kitchen", lambda _, context: context.built("oven")[0], slot="episode", settings=Kitchen)
    owner = plugin_with("kitchen_plugin", miles_rollout=lambda: episode, **hooks)
    owner.MILES_SLOTS = {"oven": Slot("miles_oven", key, ("__call__",))}
    return owner


def test_a_plugin_adds_a_slot_that_others_fill(plan_of):
    def gas(): ...

    def wood(): ...

    owner = kitchen_plugin(miles_oven=lambda: Provider.of(gas))
    other, used = plugin_with(miles_oven=lambda: Provider.of(wood)), {"rollout.episode": "kitchen"}
    assert "oven" not in plan_of({}, owner).config.providers
    assert Context(plan_of(used, owner)).built("oven") == [gas]
    assert Context(plan_of(used, owner, other)).built("oven") == [wood]
    assert Context(plan_of(used | {"kitchen.oven": "gas"}, owner, other)).built("oven") == [gas]
    assert Context(plan_of(used, kitchen_plugin())).built("oven") == []
    with pytest.raises(InputError, match=r"no hook miles_oven.*MILES_REQUIRES"):
        plan_of({}, other)


def test_a_slot_that_cannot_work_is_refused(plan_of):
    with pytest.raises(InputError, match=r"chosen by kitchen.stove, which is not a setting"):
        plan_of({}, kitchen_plugin("kitchen.stove"))
    for slots, message in [({"reward": Slot("miles_x", "a.b", ())}, "already is a slot"), (["x"], "a dict")]:
        (owner := kitchen_plugin()).MILES_SLOTS = slots
        with pytest.raises(InputError, match=message):
            plan_of({}, owner)
