"""A kind of model that the core has never heard of goes through the same loop, ledger and checkpoints."""

import dataclasses
import random
from statistics import fmean

import pytest
import torch
import toy_policy
from runs import Run, plugin, plugin_with
from toy_policy import STEPS, TARGETS, Means, Walk, Walker

import miles_core
from miles_core import InputError, ModelKind, Refusal, Segment, hookimpl, testing

TOY = {"rollout.batch_size": 3, "rollout.n_samples": 16, "optim.lr": 0.3, "train.steps": 40}


def walked(folder, changes=None, *plugins):
    settings = TOY | {"run.save": folder} | (changes or {})
    return Run(miles_core.train(settings=settings, plugins=["toy_policy", *plugins]).folder)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"train.updates_per_step": 2},
        pytest.param({"plugins": ["fully_async"], "weights.probe": False}, marks=pytest.mark.integration),
    ],
)
def test_a_policy_with_no_tokenizer_learns(changes):
    run = walked("run", changes)
    rewards = run.column("rollout/reward_mean")
    assert rewards[0] < -0.9
    assert fmean(rewards[-5:]) > -0.5
    torch.testing.assert_close(run.weights["means"].sum(1), torch.tensor(TARGETS), atol=0.3, rtol=0)
    assert run.steps[0]["train/train_rollout_logprob_max_diff"] < 1e-5
    assert set(run.column("rollout/response_len/mean")) == {3}
    assert {(*sample["prompt_ids"], *sample["response_ids"]) for sample in run.samples} == {()}
    assert run.steps[-1]["ledger/trained"] == 120


def test_it_learns_nothing_at_a_rate_of_zero():
    assert fmean(walked("run", {"optim.lr": 0}).column("rollout/reward_mean")[-5:]) < -0.9


def test_its_versions_ledger_and_resume_are_exact(miles):
    unlucky = plugin(
        "filter", lambda group: Refusal("unlucky", retry=group.id % 2) if group.episodes[0].seed % 3 == 0 else None
    )
    unbroken = walked("unbroken", {"train.steps": 6}, unlucky)
    walked("broken", {"train.steps": 3}, unlucky)
    walked("broken", {"train.steps": 6, "run.load": "broken"}, unlucky).assert_same_as(unbroken)
    assert unbroken.dropped
    assert all(sample["versions"] == [sample["step"] - 1] * 3 for sample in unbroken.samples)
    assert miles("report", "unbroken").status == 0


def test_its_steps_can_be_dumped_and_replayed():
    first = walked("first", {"train.steps": 3, "dump.path": "dumps/{rollout_id}.jsonl"})
    again = walked("again", {"train.steps": 3, "debug.load_rollout_data": "dumps/{rollout_id}.jsonl"})
    assert torch.equal(again.weights["means"], first.weights["means"])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"rollout.episode": "single_turn"}, "'walker'.*has no tokenizer"),
        ({"weights.probe": True}, "no tokens to probe"),
    ],
)
def test_what_needs_tokens_is_refused(changes, problem):
    with pytest.raises(InputError, match=problem):
        walked("run", changes)


def test_a_kind_with_its_own_probe_is_compared_after_each_publish(monkeypatch):
    async def sample_probe(self, policy):
        segment = Segment([])
        while segment.length < STEPS:
            segment.append(await policy.sample(Walk(0, 0, segment.length)))
        return segment

    def walk_with_probe(folder):
        return walked(folder, {"train.steps": 2, "weights.probe": True})

    monkeypatch.setattr(ModelKind, "sample_probe", sample_probe, raising=False)
    assert max(walk_with_probe("sound").column("weights/probe_logprob_max_diff")) < 1e-5
    monkeypatch.setattr(Walker, "load_weights", keeps_its_weights)
    assert min(walk_with_probe("deaf").column("weights/probe_logprob_max_diff")) > 1e-3


def test_a_kind_can_answer_the_estimate(miles, monkeypatch):
    monkeypatch.setattr(ModelKind, "estimate", lambda self: iter(["Nine numbers."]), raising=False)
    assert miles("estimate", "--plugin", "toy_policy").out == "Nine numbers.\n"


def test_defaults_that_are_tried_last_win_in_any_order(plan_of):
    last = plugin_with("last")
    last.miles_defaults = hookimpl(trylast=True)(lambda given: {"weights.probe": False})
    other = plugin_with("other", miles_defaults=lambda given: {"weights.probe": True})
    assert [plan_of({}, *order).config.weights.probe for order in ([other], [last, other], [other, last])] == [
        True,
        False,
        False,
    ]


class TestTheToyPolicy(testing.OtherModelContract):
    plugins = ("toy_policy",)
    settings = TOY | {"rollout.n_samples": 4}


async def keeps_its_weights(self, tensors):
    return ["means"]


def with_seed(seed):
    generate = Walker.generate
    return lambda self, walk: generate(self, dataclasses.replace(walk, seed=seed()))


def averaging(settings, context):
    trainer, size = Means(settings, context), context.config.train.micro_batch_size
    trainer.update = lambda sequences, loss, lr: Means.update(trainer, sequences, loss, lr / size)
    return trainer


@pytest.mark.parametrize(
    ("check", "owner", "name", "fault", "message"),
    [
        ("samples_from", Walker, "load_weights", keeps_its_weights, "At version 1"),
        ("seeds", Walker, "generate", with_seed(lambda: 0), "different seeds"),
        ("seeds", Walker, "generate", with_seed(random.SystemRandom().random), "other episodes"),
        ("batching", toy_policy, "Means", averaging, "Micro-batches change"),
        ("checkpoint", Means, "load", lambda *_, **__: None, "After a resume"),
    ],
)
def test_a_broken_policy_fails_the_contract(monkeypatch, check, owner, name, fault, message):
    monkeypatch.setattr(owner, name, fault)
    (test,) = [own for own in dir(TestTheToyPolicy) if own.startswith("test_") and check in own]
    with pytest.raises(AssertionError, match=message):
        getattr(TestTheToyPolicy(), test)()
