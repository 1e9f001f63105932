"""The trainer uses the experts that the engine chose."""

import pytest
import torch
import transformers
from contrary_routes import DIFFER, GAP, REPLAY, choose_contrarily, in_turns
from families import FAMILIES, MIXTURES, make_family, some_for_make_test
from gradients import BARE_GRADIENT, weights_in
from miles_bundled_torch.comparison import _Comparison, _Differs
from miles_bundled_torch.routers import Routers
from runs import plugin
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter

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


@pytest.mark.integration
@pytest.mark.parametrize("model_type", ["phimoe", "longcat_flash"])
def test_a_router_of_another_kind_is_replayed_or_left_alone(train, tmp_path, model_type, monkeypatch):
    own = {"num_local_experts": 4}
    if model_type == "longcat_flash":
        own = {
            "n_routed_experts": 4,
            "zero_expert_num": 2,
            "moe_topk": 2,
            "expert_ffn_hidden_size": 32,
            "num_layers": 2,
        }
        own |= {"ffn_hidden_size": 64, "q_lora_rank": 32, "kv_lora_rank": 16, "num_key_value_heads": 4}
        own |= {"qk_rope_head_dim": 8, "head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
    monkeypatch.setitem(FAMILIES, model_type, (model_type, own))
    (step,) = train(
        ONE_STEP | {"model.path": make_family(tmp_path / "model", model_type), "model.dtype": "bfloat16"}
    ).steps
    assert (DIFFER in step, step["train/grad_norm"] > 0) == (model_type == "longcat_flash", True)


def test_an_expert_outside_the_routers_own_groups_keeps_its_weight():
    grouped = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "topk_method": "group_limited_greedy"}
    config = transformers.DeepseekV2Config(hidden_size=64, num_experts_per_tok=2, **grouped)
    router, states = DeepseekV2TopkRouter(config), torch.randn(5, 64)
    torch.nn.init.normal_(router.weight, std=0.1)
    Routers({0: router}, config).replayed = torch.tensor([0, 3]).expand(5, 1, 2)
    logits, weights, _ = router(states)
    torch.testing.assert_close(weights, logits.softmax(-1)[:, [0, 3]])
