"""A plugin's family is used for its model types, and is held to the model's own forward pass like any other."""

import dataclasses

import pytest
from miles_bundled_torch import Attention, Family
from runs import plugin_with

from miles_core import Provider

GAP = "train/train_rollout_logprob_max_diff"


def with_window(change, asked):
    class Own(Family):
        model_types = ("gemma3_text",)

        def attention(self, layer, scale, arguments):
            asked.append(layer)
            attention = super().attention(layer, scale, arguments)
            return dataclasses.replace(attention, window=attention.window and attention.window + change)

    return plugin_with(miles_family=lambda: Provider("own", Own, default=True))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("change", [0, 1])
def test_a_window_that_is_one_too_long_costs_only_speed(train, family_of, change, dtype, logs):
    run = train({"model.path": family_of("gemma3_text"), "model.dtype": dtype}, with_window(change, asked := []))
    assert asked
    assert len([line for line in logs if "slower path" in line]) == 2 * change
    assert max(run.column(GAP)) < (2e-4 if dtype == "float32" else 0.2)


def test_other_models_keep_the_generic_family(train):
    train({}, with_window(1, asked := []))
    assert not asked


def test_a_window_that_no_key_of_the_config_shows_is_compared_too(train, logs):
    class Own(Family):
        model_types = ("llama",)

        def attention(self, layer, scale, arguments):
            return Attention(scale, window=100)

    train({}, plugin_with(miles_family=lambda: Provider("own", Own, default=True)))
    assert len([line for line in logs if "slower path" in line]) == 2
