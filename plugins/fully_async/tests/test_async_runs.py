"""Whole runs, with the real engine in its own process."""

import json
import os
import signal
from functools import partial
from statistics import fmean

import processes
import pytest
import yaml
from processes import is_alive, spawned

import miles_core
from miles_core.testing import FinishedRun

wait_until = partial(processes.wait_until, seconds=180)
ROWS = 60
UNEVEN = """
import asyncio, random
from miles_core import Provider, Refusal, hookimpl

async def uneven(episode, policy):
    await policy.generate(episode, max_tokens=6)
    await asyncio.sleep(0.6 if episode.prompt.row % 10 == 1 else random.uniform(0, 0.05))
    if episode.prompt.row % 10 == 4:
        raise ConnectionError
    await policy.generate(episode, max_tokens=6)

@hookimpl
def miles_rollout():
    return Provider.of(uneven, slot="episode")

@hookimpl
def miles_filter():
    return Provider.of(lambda group: Refusal("seventh") if group.prompt.row % 10 == 7 else None)
"""


@pytest.fixture
def driver(tmp_path, miles_model):
    (tmp_path / "uneven.py").write_text(UNEVEN)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Row {row}"}) + "\n" for row in range(ROWS)))
    flags = (
        "--fully-async --plugin uneven.py --prompt-data rows.jsonl --rm-type deterministic_random --num-epoch 1 "
        "--rollout-batch-size 2 --n-samples-per-prompt 2 --lr 1e-2 --threads 2 --device cpu --save-interval 2 "
        "--load run --save run"
    )
    return lambda: spawned(["train", "--hf-checkpoint", miles_model, *flags.split()], tmp_path)


def assert_each_row_ended_once(run):
    trained = [sample["row"] for sample in run.samples if sample["episode"] == 0]
    assert sorted(trained) == [row for row in range(ROWS) if row % 10 not in (4, 7)]
    dropped = sorted((entry["row"], entry["outcome"]) for entry in run.dropped)
    assert dropped == [(row, {4: "failed", 7: "filtered"}[row % 10]) for row in range(ROWS) if row % 10 in (4, 7)]
    assert max(step["rollout/staleness_max"] for step in run.steps) <= 2
    assert max(step["weights/probe_logprob_max_diff"] for step in run.steps) < 1e-4


@pytest.mark.integration
def test_after_kills_and_a_stop_every_row_ends_once_and_no_engine_is_left(driver, tmp_path):
    for step, number in ((3, signal.SIGKILL), (9, signal.SIGTERM), (15, signal.SIGKILL)):
        with driver() as process:
            wait_until((tmp_path / f"run/samples/step-{step:06d}.jsonl").exists)
            (engine,) = process.children(recursive=True)
            process.send_signal(number)
            assert process.wait(60) in (-number, 128 + number)
            wait_until(lambda engine=engine: not is_alive(engine), seconds=10)
        checkpoint = max((tmp_path / "run/checkpoints").glob("step-*"))
        assert json.loads((checkpoint / "state.json").read_text())["ledger"]["pending"]
    with driver() as process:
        assert process.wait(180) == 0
    assert_each_row_ended_once(FinishedRun(tmp_path / "run"))


@pytest.mark.integration
def test_a_killed_engine_is_replaced_with_the_current_weights_and_no_prompt_is_lost(driver, tmp_path):
    with driver() as process:
        wait_until((tmp_path / "run/samples/step-000004.jsonl").exists)
        (engine,) = process.children()
        engine.kill()
        replacement = wait_until(lambda: [child for child in process.children() if child.pid != engine.pid])[0]
        assert process.wait(180) == 0
    assert not is_alive(replacement)
    assert_each_row_ended_once(FinishedRun(tmp_path / "run"))


def test_the_defaults_can_be_turned_off_and_stay_off_on_resume(miles_train):
    off = {"tis.enabled": False, "engine.own_process": False, "weights.probe": False}
    run = miles_train(["fully_async"], off)
    miles_core.train(run.folder, {"run.load": run.folder, "train.steps": 4})
    assert len(run.steps) == 4
    assert not [step for step in run.steps if "train/tis" in step or "weights/probe_logprob_max_diff" in step]


def test_the_synchronous_schedule_keeps_its_own_defaults(miles_train):
    run = miles_train(["fully_async"], {"rollout.schedule": "sync"})
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (config["rollout"]["max_staleness"], config["engine"]["own_process"], "tis" in config) == (0, False, False)


def test_an_external_function_gets_snapshots_by_default(miles_train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "outside.py").write_text(
        "def f(args, point): return {'found': (point.folder / 'config.json').exists()}"
    )
    run = miles_train(["fully_async"], {"custom_eval.path": "outside.f", "engine.own_process": False})
    assert [(row["step"], row["eval/found"]) for row in run.evals] == [(0, 1), (2, 1)]


@pytest.mark.acceptance
def test_the_quickstart_learns_at_a_staleness_of_two(tmp_path):
    settings = {"rollout.max_staleness": 2, "train.steps": 30, "run.save": tmp_path, "torch.threads": os.cpu_count()}
    run = FinishedRun(miles_core.train("quickstart", settings, plugins=["fully_async"]).folder)
    assert max(step["rollout/staleness_max"] for step in run.steps) == 2
    assert fmean(step["rollout/reward_mean"] for step in run.steps[-5:]) >= 0.65
