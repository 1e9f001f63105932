"""The trainer uses the experts that the engine chose."""

import pytest
import torch
from contrary_routes import DIFFER, GAP, REPLAY, choose_contrarily, in_turns
from families import MIXTURES, some_for_make_test
from gradients import BARE_GRADIENT, weights_in
from miles_bundled_torch.comparison import _Comparison, _Differs
from runs import plugin

from miles_core import InputError

ONE_STEP = {"train.steps": 1, "rollout.stop_token_ids": None}


@pytest.mark.parametrize("name", some_for_make_test(MIXTURES, "deepseek_v3"))
def test_replay_makes_the_routes_equal_and_closes_the_gap(train, family_of, name, monkeypatch):
    choose_contrarily(monkeypatch)
    settings = ONE_STEP | {"model.path": family_of(name)}
    (without,), (replayed,) = (train(settings | own, in_turns()).steps for own in ({}, REPLAY))
    assert without[GAP] > 0.01
    assert DIFFER not in without
    assert (replayed[GAP] < 2e-4, replayed[DIFFER]) == (True, 1)


@pytest.mark.xdist_group("fsdp")
@pytest.mark.parametrize(
    "changes",
    [
        {"train.max_tokens": 1},
        {"train.recompute": "full", "train.max_tokens": 40},
        {"train.backend": "fsdp", "train.ranks_per_node": 2, "train.recompute": "full"},
        "padded",
    ],
    ids=str,
)
def test_the_replayed_step_does_not_depend_on_the_batching(train, family_of, changes, monkeypatch):
    def refuse(_):
        raise _Differs("a test says so")

    choose_contrarily(monkeypatch)
    settings = ONE_STEP | REPLAY | BARE_GRADIENT | {"model.path": family_of("qwen3_moe")}
    expected = train(settings, in_turns())
    if changes == "padded":
        changes = monkeypatch.setattr(_Comparison, "_compare_tree", refuse) or {}
    found = train(settings | changes, in_turns(), *["warm_ranks"] * ("train.backend" in changes))
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-4)
    for name in (DIFFER, "train/expert_load_max", "train/experts_idle_ratio"):
        assert found.column(name) == pytest.approx(expected.column(name))


def test_replaying_its_own_routes_changes_no_bit_of_the_step(train, family_of):
    settings = {"model.path": family_of("glm4_moe")}
    plain, replayed = train(settings), train(settings | REPLAY)
    torch.testing.assert_close(replayed.weights, plain.weights, rtol=0, atol=0)
    assert replayed.column(DIFFER) == [0, 0]


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_routes_follow_their_tokens_across_interruptions(train, family_of, mode, monkeypatch):
    async def longer_on_even_rows(episode, policy):
        await policy.generate(episode, max_tokens=2 if episode.prompt.row % 2 else 20)

    choose_contrarily(monkeypatch)
    settings = ONE_STEP | REPLAY | {"model.path": family_of("qwen3_moe"), "partial.enabled": True, "optim.lr": 0}
    settings |= {"rollout.max_response_len": 20, "train.steps": 3, "weights.pause_mode": mode}
    run = train(settings, plugin("episode", longer_on_even_rows))
    assert any(len(set(sample["versions"])) > 1 for sample in run.samples)
    assert run.column(DIFFER) == [1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "is_on"),
    [
        ({}, False),
        ({"model.dtype": "bfloat16"}, True),
        ({"model.dtype": "bfloat16", "routing_replay.by_default": False}, False),
    ],
)
def test_it_is_the_default_below_float32(train, family_of, changes, is_on):
    (step,) = train(ONE_STEP | {"model.path": family_of("qwen3_moe")} | changes).steps
    assert (DIFFER in step) == is_on
    assert step["train/expert_load_max"] > 1


def test_a_routers_bias_stays_as_it_was(train, family_of):
    start, run = weights_in(family_of("deepseek_v3")), train({"model.path": family_of("deepseek_v3")})
    moved = {
        name.rpartition(".gate.")[2]: not own.equal(start[name])
        for name, own in run.weights.items()
        if ".gate." in name
    }
    assert moved == {"weight": True, "e_score_correction_bias": False}


def test_a_model_without_routers_is_refused(train):
    with pytest.raises(InputError, match="--use-rollout-routing-replay finds no router"):
        train(REPLAY)
