import pickle
from random import Random
from statistics import fmean

import pytest
import torch
from miles_bundled_monitoring.symptoms import Warnings
from miles_bundled_torch.engine import TorchEngine
from miles_bundled_torch.processes.child import portable
from miles_bundled_torch.trainer import TorchTrainer
from runs import as_words, episode_of, group_of, plugin, segment_of

from miles_core import Group, GroupsCollected, PluginError, Segment, StepFinished
from miles_core.rollout.statistics import rollout_metrics
from miles_core.types.errors import blame

GAP, PROBE = "train/train_rollout_logprob_abs_diff", "weights/probe_logprob_max_diff"
ASYNC = {"plugins": ["fully_async"]}
FIRST_STEP = "Every reward of the first step is the same"


def healthy(step):
    """In bfloat16, slowly sharpening, with a long reply now and then."""
    chance = Random(step)
    return {
        "rollout/truncated_ratio": 0.9 if step % 4 == 0 else 0.2,
        "rollout/entropy": 0.8 * 0.98**step,
        GAP: 0.5 if step == 20 else chance.uniform(0.008, 0.02),
        PROBE: chance.uniform(0.02, 0.15),
        "perf/rollout_seconds": 60,
        "perf/step_seconds": 100,
        "perf/engine_idle_ratio": 0.1,
    }


@pytest.fixture
def said(plan_of, logs):
    """The warnings of 40 steps, each with the step at which it came."""

    def run(metrics=lambda step: {}, rewards=lambda step: [[0.5, 2], [1, 1]], changes=None):
        warnings, messages = Warnings(plan_of(changes).config), []
        for step in range(1, 41):
            logs.clear()
            warnings(GroupsCollected(step, [group_of(id, group) for id, group in enumerate(rewards(step))]))
            warnings(StepFinished(step, healthy(step) | metrics(step)))
            messages += [(step, message) for message in logs]
        return messages

    return run


def waiting(engine_idle, seconds=100):
    return lambda step: {
        "perf/rollout_seconds": 0.9 * seconds,
        "perf/step_seconds": seconds,
        "perf/engine_idle_ratio": engine_idle,
    }


@pytest.mark.parametrize(
    ("case", "step", "words"),
    [
        ({"rewards": lambda step: [[0.5, 0.5], [2, 2, None]]}, 10, "too easy or too hard"),
        ({"rewards": lambda step: [[3], [3 if step > 6 else 4]]}, 16, "too easy or too hard"),
        ({"rewards": lambda step: [[3, 3 if step == 1 else 4]]}, 1, FIRST_STEP),
        ({"metrics": lambda step: {"rollout/truncated_ratio": 0.7}}, 5, "--rollout-max-response-len (now 8)"),
        ({"metrics": lambda step: {GAP: 0.004 if step < 20 else 0.03}}, 22, "grown from 0.004 to 0.03"),
        ({"metrics": lambda step: {GAP: 0.4}}, 5, "trainer is 0.4"),
        ({"metrics": lambda step: {PROBE: 1e-6 if step < 20 else 0.3}}, 22, PROBE),
        ({"metrics": lambda step: {"rollout/entropy": 0.6 if step < 30 else 0.02}}, 32, "from 0.6 to 0.02 nats"),
        ({"metrics": waiting(0.05), "changes": ASYNC}, 10, "The engine is the limit"),
        ({"metrics": waiting(0.8), "changes": ASYNC}, 10, "raise --max-weight-staleness"),
        ({"metrics": waiting(0.8)}, 10, "--plugin fully_async"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_symptom_is_named_once(said, case, step, words):
    ((when, message),) = said(**case)
    assert when == step
    assert words in message


QUIET = {
    "healthy": {},
    "healthy and asynchronous": {"changes": ASYNC},
    "some flat steps": {"rewards": lambda step: [[0, 0], [1, 1 if step % 9 else 2]]},
    "groups of one": {"rewards": lambda step: [[0], [1]]},
    "a batch of one": {"rewards": lambda step: [[1]]},
    "no reward": {"rewards": lambda step: [[0, 0]], "changes": {"reward.type": "none"}},
    "fine-tuning": {
        "rewards": lambda step: [[0], [0]],
        "changes": {"loss.objective": "sft_loss", "rollout.n_samples": 1, "rollout.temperature": 1},
    },
    "learning to stop": {"metrics": lambda step: {"rollout/truncated_ratio": max(0, 1 - step / 20)}},
    "rounding that grows": {"metrics": lambda step: {GAP: 1e-7 * step**2}},
    "sure from the start": {"metrics": lambda step: {"rollout/entropy": 0.03}},
    "taking turns": {"metrics": waiting(0.1)},
    "waiting for moments": {"metrics": waiting(0.8, seconds=0.5), "changes": ASYNC},
    "no trainer": {"metrics": waiting(0.8), "changes": {"debug.rollout_only": True}},
}


@pytest.mark.parametrize("name", QUIET)
def test_nothing_is_said_without_a_symptom(said, name):
    assert said(**QUIET[name]) == []


def test_a_real_healthy_run_gets_no_warning(miles, settings):
    result = miles("train", *as_words(settings | {"train.steps": 11, "rollout.max_response_len": 24, "optim.lr": 1e-4}))
    assert "step 11/11" in result.out
    assert "warning" not in result.err


def test_every_schedule_warns_of_equal_rewards(train, logs):
    train({"partial.enabled": True, "train.steps": 1}, plugin("reward", lambda episode: 0.25))
    assert sum(FIRST_STEP in message and "0.25 (8 times)" in message for message in logs) == 1


def test_the_entropy_is_of_sampled_tokens_alone():
    mixed = Segment([1], [5, 6, 7, 8], [-2.0, 0.0, -0.5, 0.0], [1, 0, 1, 1], [3, 3, 4, -1])
    episodes = [episode_of(reward=1, segments=[mixed, segment_of([1], [5])]), episode_of(reward=None)]
    metrics = rollout_metrics([Group(0, episodes[0].prompt, episodes)], 4)
    assert metrics["rollout/entropy"] == pytest.approx(fmean([2, 0.5, 1]))
    mixed.versions[:], episodes[0].segments = [-1] * 4, [mixed]
    assert "rollout/entropy" not in rollout_metrics([Group(0, episodes[0].prompt, episodes)], 4)


def on_the_cpu(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def in_python(*_, **__):
    bytearray(2**60)


def as_on_a_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("allocate", [on_the_cpu, in_python, as_on_a_gpu])
def test_a_trainer_out_of_memory_names_its_flags(miles, settings, monkeypatch, allocate):
    monkeypatch.setattr(TorchTrainer, "update", allocate)
    result = miles("train", *as_words(settings))
    assert result.status == 1
    assert result.err.count("--max-tokens-per-gpu") == 1
    assert "--engine-kv-cache-gib" not in result.err


def test_so_does_an_engine_from_python(train, monkeypatch):
    async def generate(*_):
        on_the_cpu()

    monkeypatch.setattr(TorchEngine, "generate", generate)
    with pytest.raises(PluginError, match=r"Memory ran out\. For the engine, lower --engine-kv-cache-gib"):
        train()


def test_so_does_another_process_but_no_other_error():
    def from_afar(fail):
        with pytest.raises(Exception, match=r".*") as raised:
            fail()
        with pytest.raises(PluginError) as blamed, blame("The engine 'far'"):
            raise pickle.loads(pickle.dumps(portable(raised.value)))
        return str(blamed.value)

    assert "--engine-kv-cache-gib" in from_afar(in_python)
    assert "Memory ran out" not in from_afar(lambda: torch.empty(-1))


@pytest.mark.gpu
def test_so_does_a_real_gpu():
    with pytest.raises(PluginError, match="--max-tokens-per-gpu"), blame("The trainer 'torch'"):
        torch.empty(2**50, dtype=torch.uint8, device="cuda")
