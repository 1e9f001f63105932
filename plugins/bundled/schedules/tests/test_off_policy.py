"""Partial rollouts, importance weights and the probe."""

import asyncio
import math

import pytest
from runs import plugin

from miles_core import InputError, Refusal
from miles_core.testing import build, make_sequence
from miles_core.testing.tiny import load_plain, plain_logprobs

PROBE = "weights/probe_logprob_max_diff"


def test_importance_weights_are_truncated_and_reported():
    sampled = [-2 - math.log(ratio) for ratio in (0.1, 1.5, 5, 1e-30)]
    sequence = make_sequence([-2.0] * 4, mask=[1, 1, 1, 0], rollout_logprobs=sampled)
    with build("correction", [], {"tis.enabled": True, "tis.clip_low": 0.5}) as tis:
        assert tis([sequence])[0][:3].tolist() == pytest.approx([0.5, 1.5, 2])
        assert tis.step_metrics() == pytest.approx(
            {"train/tis": 2.2, "train/tis_abs": 1.8, "train/tis_clipfrac": 2 / 3}
        )


async def long_on_the_first_row(episode, policy):
    await policy.generate(episode, max_tokens=None if episode.prompt.row == 0 else 2)


LONG = {"partial.enabled": True, "rollout.max_response_len": 30, "rollout.stop_token_ids": None}


def test_a_partial_rollout_goes_on_under_later_weights_and_loses_nothing(train, model):
    changes = LONG | {"train.steps": None, "train.epochs": 1, "rollout.max_staleness": 9}
    run = train(changes, plugin("episode", long_on_the_first_row))
    assert sorted(run.trained_rows) == list(range(8))
    assert 0 not in run.trained_rows[:2]
    sample = next(sample for sample in run.samples if sample["row"] == 0)
    versions, first = sample["versions"], sample["versions"].count(0)
    assert (len(versions), versions == sorted(versions), 0 < first < 30) == (30, True, True)
    as_sampled = plain_logprobs(load_plain(model), sample["prompt_ids"], sample["response_ids"], 0.8)[:first]
    assert sample["logprobs"][:first] == pytest.approx(as_sampled.tolist(), abs=1e-4)
    step = run.steps[sample["step"] - 1]
    assert step["train/train_rollout_logprob_max_diff"] < 1e-4 < 0.01 < step["train/stale_logprob_max_diff"]
    assert step["train/tis_abs"] > 1e-3
    assert max(run.column(PROBE)) < 1e-4


def test_a_partial_rollout_that_goes_stale_is_played_again(train):
    async def waits_for_later_weights(episode, policy):
        await policy.generate(episode, max_tokens=2)
        for _ in range(100_000):
            if episode.prompt.row != 0 or policy.version >= 2:
                break
            await asyncio.sleep(0.001)

    changes = LONG | {"train.steps": None, "train.epochs": 1, "rollout.max_staleness": 1}
    run = train(changes, plugin("episode", waits_for_later_weights))
    assert sorted(run.trained_rows) == list(range(8))
    assert max(run.column("rollout/staleness_max")) == 1
    assert any(step.get("rollout/dynamic_filter/retry_stale") for step in run.steps)


def test_the_probe_shows_weights_that_never_arrived(train):
    async def pretends(weights, engine):
        return list(await weights.send(dict))

    assert train({"weights.probe": True}, plugin("transport", pretends)).steps[0][PROBE] > 0.01


def test_refusals_one_at_a_time_do_not_use_up_the_refills(train):
    async def staggered(episode, policy):
        await asyncio.sleep(0.01 * episode.group)
        await policy.generate(episode, max_tokens=1)

    changes = LONG | {"rollout.batch_size": 8, "sync.over_sampling": 8, "sync.max_refills": 2, "train.steps": 1}
    every_other = plugin("filter", lambda group: Refusal("odd") if group.id % 2 else None)
    assert len(train(changes, plugin("episode", staggered), every_other).trained_rows) == 8


def test_a_publish_interval_that_partial_rollouts_would_ignore_is_refused(plan_of):
    with pytest.raises(InputError, match="--update-weights-interval"):
        plan_of(LONG | {"weights.interval": 2})
