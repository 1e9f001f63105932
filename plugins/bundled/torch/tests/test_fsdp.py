"""The trainer `fsdp` on several real ranks, against the built-in trainer."""

import random

import pytest
import torch
from gradients import (
    ALL_TERMS,
    BARE_GRADIENT,
    ROLES,
    assert_same_steps,
    awkward_groups,
    nothing_to_train,
    one_short_group,
    trained,
    weights_in,
)
from runs import episode_of, segment_of
from tiny_models import make_uneven_model

from miles_core import TrainingSequence, balanced

pytestmark = pytest.mark.xdist_group("fsdp")
WARM = ["warm_ranks"]


def on(ranks):
    return {"train.backend": "fsdp", "train.ranks_per_node": ranks}


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2", "gemma2", "mamba", "qwen3_moe", "bloom"])
def test_two_ranks_give_the_gradient_of_one(tmp_path, architecture):
    model, reference = (make_uneven_model(tmp_path / str(seed), architecture, seed=seed) for seed in (0, 1))
    settings = BARE_GRADIENT | {"model.path": model, "ref.load": reference}
    expected = trained(["own_loss"], settings, [awkward_groups()])
    assert_same_steps(trained([*WARM, "own_loss"], settings | on(2), [awkward_groups()]), expected, model)


@pytest.mark.integration
@pytest.mark.parametrize(
    "changes",
    [{"train.max_tokens": 12}, {"train.recompute": "full", "train.logprob_chunk_size": 2}, {"offload.train": True}],
    ids=["uneven", "recomputing", "offloading"],
)
@pytest.mark.parametrize("groups", [awkward_groups, one_short_group])
def test_uneven_and_empty_ranks_do_not_hang(model, groups, changes):
    settings = BARE_GRADIENT | ALL_TERMS | {"model.path": model, "optim.lr": 0.1, "optim.clip_grad": 1}
    steps = [groups(), groups()]
    assert_same_steps(trained(WARM, settings | on(2) | changes, steps), trained([], settings, steps), model)


@pytest.mark.integration
@pytest.mark.parametrize("roles", ROLES)
@pytest.mark.parametrize("architecture", ["qwen3", "sliding"])
def test_every_role_is_the_built_in_trainers_and_resumes_exactly(tmp_path, roles, architecture):
    model = make_uneven_model(tmp_path / "model", architecture)
    settings = ROLES[roles](tmp_path) | {"model.path": model, "optim.eps": 1e-3, "weights.probe": False}
    spread, steps = settings | on(2) | {"offload.train": True}, [awkward_groups(), one_short_group(), awkward_groups()]
    unbroken = trained(WARM, spread, steps)
    assert_same_steps(unbroken, trained([], settings, steps), model, tolerance=2e-3)
    trained(WARM, spread, steps[:1], save=tmp_path / "saved")
    del unbroken.metrics[0]
    assert_same_steps(trained(WARM, spread, steps[1:], load=tmp_path / "saved"), unbroken, model, tolerance=0)


def test_adapters_in_bfloat16(tmp_path):
    model = make_uneven_model(tmp_path / "model", "gemma2", dtype=torch.bfloat16)
    settings = BARE_GRADIENT | ROLES["adapters"](tmp_path) | {"model.path": model, "model.dtype": "bfloat16"}
    found, expected = (trained(*own, [awkward_groups()]) for own in ((WARM, settings | on(2)), ([], settings)))
    assert {weight.dtype for weight in found.published.values()} == {torch.bfloat16}
    assert found.metrics[0] == pytest.approx(expected.metrics[0], rel=0.05)


def test_a_step_with_nothing_to_train_changes_nothing(model):
    result = trained(WARM, on(2) | {"model.path": model}, [nothing_to_train()])
    torch.testing.assert_close(result.exported, weights_in(model), rtol=0, atol=0)


@pytest.mark.integration
@pytest.mark.parametrize(("first", "then"), [(2, 2), (2, 1), (1, 3)])
def test_a_checkpoint_resumes_on_any_number_of_ranks(tmp_path, first, then):
    # With two experts, a third rank has no row of their weights.
    model = make_uneven_model(tmp_path / "model", "qwen3_moe", num_experts=2)
    settings = {"model.path": model, "optim.eps": 1e-3, "optim.weight_decay": 0.1}
    trained(WARM, settings | on(first), [awkward_groups()], save=tmp_path / "saved")
    assert len(list(tmp_path.glob("saved/model-*"))) == first
    resumed = trained(WARM, settings | on(then), [one_short_group()], load=tmp_path / "saved")
    exact = first == then
    unbroken = trained(
        WARM if exact else [], settings | (on(first) if exact else {}), [awkward_groups(), one_short_group()]
    )
    del unbroken.metrics[0]
    assert_same_steps(resumed, unbroken, model, tolerance=0 if exact else 1e-3)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_bfloat16_keeps_float32_masters(tmp_path, stored):
    model = make_uneven_model(tmp_path / "model", dtype=stored)
    settings = BARE_GRADIENT | ALL_TERMS | {"model.path": model, "model.dtype": "bfloat16", "optim.lr": 1e-3}
    found = trained(WARM, settings | on(2), [awkward_groups()])
    assert {weight.dtype for weight in found.published.values()} == {torch.bfloat16}
    assert_same_steps(found, trained([], settings, [awkward_groups()]), model, tolerance=0.05)


def test_ranks_are_balanced_by_tokens():
    generator = random.Random(0)
    for _ in range(50):
        segments = [segment_of([1], [5] * generator.choice([1, 3, 40])) for _ in range(generator.randrange(1, 120))]
        segments.append(segment_of([1], [5], [0]))
        sequences = [TrainingSequence(episode_of(reward=0, group=i // 4), s) for i, s in enumerate(segments)]
        parts = balanced(sequences, count := generator.randrange(1, 6))
        assert sorted(index for part in parts for index in part) == list(range(len(segments) - 1))
        loads = [sum(1 + len(segments[index].response_ids) for index in part) for part in parts]
        assert max(loads) - min(loads) <= max(41, sum(loads) / count / 4)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("offload", [False, True])
def test_on_two_gpus(model, offload):
    settings = BARE_GRADIENT | {"model.path": model, "model.device": "cuda", "model.dtype": "float32", "optim.lr": 0.1}
    steps = [awkward_groups(), one_short_group()]
    found = trained([], settings | on(2) | {"offload.train": offload}, steps)
    found.published = {name: weight.cpu() for name, weight in found.published.items()}
    assert_same_steps(found, trained([], settings, steps), model, tolerance=1e-3)
