"""The schedule in the real loop, with the real trainer. The engine is scripted, so that latencies can be chosen."""

import asyncio
import random
from collections import Counter
from types import ModuleType

import pytest

from miles_core import EvalResult, InputError, MilesError, PhaseStarted, Provider, Refusal, hookimpl
from miles_core.testing import ScheduleContract, ScriptedEngine

ROWS = 11
ONE_EPOCH = {"train.steps": None, "train.epochs": 1}
HOOKS = {
    "engine": "miles_backend",
    "episode": "miles_rollout",
    "evaluator": "miles_eval",
    "filter": "miles_filter",
    "observer": "miles_observer",
    "reward": "miles_reward",
}
BUFFERS = """
class NewestFirst:
    def choose(self, waiting, count):
        return [entry for entry in waiting[::-1] if entry.finished is not None][:count]

class Impatient:
    def choose(self, waiting, count):
        return waiting[:count]

class Picky:
    def choose(self, waiting, count):
        return []

class Upstream:
    async def put(self, entry): ...
"""


class TestContract(ScheduleContract):
    plugins = ("fully_async",)
    repeatable = False


class TestContractWhenRetrying(TestContract):
    settings = {"fully_async.on_stale": "retry"}  # noqa: RUF012


def returning(value):
    return lambda *_: value


def offering(**parts):
    plugin = ModuleType("parts")
    for slot, part in parts.items():
        provider = Provider(f"my_{slot}", returning(part), slot=slot, default=True)
        setattr(plugin, HOOKS[slot], hookimpl(returning(provider)))
    return plugin


@pytest.fixture
def train(miles_train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_buffers.py").write_text(BUFFERS)

    def run(settings, **parts):
        small = {"rollout.n_samples": 2, "rollout.max_response_len": 16}
        return miles_train(["fully_async", offering(engine=ScriptedEngine(), **parts)], small | settings)

    return run


def taking(seconds_of):
    """An episode of two turns with a wait between them, so that an update can fall inside it."""

    async def play(episode, policy):
        await policy.generate(episode)
        await asyncio.sleep(seconds_of(episode))
        await policy.generate(episode)

    return play


def trained_rows(run):
    return [row for _, row in sorted({(sample["group"], sample["row"]) for sample in run.samples})]


def staleness_of(sample):
    return sample["step"] - 1 - min(sample["versions"])


def total(run, name):
    return sum(step[f"rollout/fully_async/{name}"] for step in run.steps)


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(40))
def test_any_timing_ends_within_the_limit_with_every_row_settled_once(train, seed):
    chance = random.Random(seed)
    limit, handler = chance.choice([0, 0, 1, 2, 4]), chance.choice(["wait", "wait", "drop", "retry"])
    batch_size, epochs = chance.randint(1, 4), chance.randint(1, 2)
    settings = {
        "train.steps": None,
        "train.epochs": epochs,
        "rollout.batch_size": batch_size,
        "rollout.max_staleness": limit,
        "weights.interval": chance.randint(1, limit + 1),
        "weights.probe": False,
        "fully_async.on_stale": handler,
        "fully_async.granularity": chance.choice(["sample", "group"]),
        "fully_async.max_concurrent_samples": chance.choice([None, 2, 3, 7, 30]),
        "fully_async.capacity_factor": chance.choice([None, 0.1, 1, 3]),
        "fully_async.buffer": chance.choice([None, None, None, "my_buffers.NewestFirst"]),
    }

    async def unreliable(episode, policy):
        luck = random.Random(episode.seed + seed)
        await taking(lambda _: min(0.2, 0.004 * luck.lognormvariate(0, 1.5)))(episode, policy)
        if luck.random() < 0.25:
            raise ConnectionError

    def moody(group):
        return random.Random(group.episodes[0].seed + seed).choice([*[None] * 4, Refusal("no"), Refusal("later", True)])

    run = train(settings, episode=unreliable, filter=moody)
    assert Counter(trained_rows(run) + [entry["row"] for entry in run.dropped]) == dict.fromkeys(range(ROWS), epochs)
    assert max(map(staleness_of, run.samples)) == max(step["rollout/staleness_max"] for step in run.steps) <= limit
    for step in run.steps:
        assert step["ledger/drawn"] == sum(step[f"ledger/{n}"] for n in ("trained", "filtered", "failed", "pending"))
    assert [step["ledger/trained"] for step in run.steps[:-1]] == [batch_size * n for n in range(1, len(run.steps))]
    if handler == "wait" and settings["fully_async.buffer"] is None:
        assert total(run, "stale_groups_filtered") == 0


def test_episodes_run_while_the_trainer_works(train):
    phase, seen = [None], set()

    def observer(event):
        if isinstance(event, PhaseStarted):
            phase[0] = event.phase

    run = train({"train.steps": 6})
    assert [step["rollout/staleness_max"] for step in run.steps] == [0, 1, 2, 2, 2, 2]
    limited = {"train.steps": 6, "fully_async.max_concurrent_samples": 2}
    train(limited, episode=taking(lambda episode: seen.add(phase[0]) or 0), observer=observer)
    assert "training" in seen


def test_finished_groups_are_all_trained_in_admission_order(train):
    run = train({"train.steps": 4, "rollout.batch_size": 3, "rollout.max_staleness": 3})
    assert run.steps[0]["ledger/drawn"] == 12
    assert [sample["group"] for sample in run.samples[::2]] == list(range(12))
    assert run.steps[-1]["ledger/pending"] == 0


def slow_on_odd_rows(episode):
    return 0.15 if episode.prompt.row % 2 else 0.002


def test_slow_prompts_are_trained_as_often_as_quick_ones(train):
    run = train({"train.steps": 5, "rollout.max_staleness": 1}, episode=taking(slow_on_odd_rows))
    assert trained_rows(run) == list(range(10))


@pytest.mark.parametrize("handler", ["drop", "retry"])
def test_without_pacing_stale_groups_are_reported(train, handler):
    release = asyncio.Event()

    async def first_is_slow(episode, policy):
        await policy.generate(episode)
        if policy.version >= 3:
            release.set()
        if episode.prompt.row == 0:
            await release.wait()

    settings = ONE_EPOCH | {"fully_async.on_stale": handler, "rollout.max_staleness": 1, "train.epochs": 2}
    run = train(settings | {"fully_async.capacity_factor": 0.5}, episode=first_is_slow)
    assert total(run, "stale_groups_filtered") >= 1
    assert (0 in [entry["group"] for entry in run.dropped if entry["reason"] == "stale"]) == (handler == "drop")
    assert (0 in [sample["group"] for sample in run.samples]) == (handler == "retry")


def test_a_resume_admits_no_burst_and_trains_what_was_waiting(train):
    settings = {"rollout.batch_size": 4, "rollout.max_staleness": 1}
    run = train(settings | {"train.steps": 10})
    started = []
    resume = {"train.steps": 40, "run.load": run.folder, "run.save": run.folder}
    train(settings | resume, episode=taking(lambda episode: started.append(min(episode.segments[0].versions)) or 0))
    assert started.count(10) == 8 * 2
    assert trained_rows(run) == [group % ROWS for group in range(160)]


def test_limit_zero_is_on_policy_also_after_a_refusal(train):
    run = train({"rollout.max_staleness": 0}, filter=lambda group: Refusal("no") if group.id == 1 else None)
    assert trained_rows(run) == [0, 2, 3, 4]
    assert set(map(staleness_of, run.samples)) == {0}


def test_weights_are_published_at_the_interval(train):
    run = train({"train.steps": 5, "weights.interval": 2})
    assert [step["weights/version"] for step in run.steps] == [0, 2, 2, 4, 4]
    assert ["weights/probe_logprob_max_diff" in step for step in run.steps] == [False, True, False, True, False]
    with pytest.raises(InputError, match="Raise that to 3"):
        train({"weights.interval": 4})


@pytest.mark.parametrize(("granularity", "expected"), [("sample", 3), ("group", 2)])
def test_room_is_made_by_samples_or_by_groups(train, granularity, expected):
    started, most = set(), []

    async def second_samples_are_slow(episode, policy):
        started.add(episode.group)
        await policy.generate(episode)
        if episode.index == 1:
            await asyncio.sleep(0.2)
            most.append(len(started))

    settings = {"fully_async.max_concurrent_samples": 4, "fully_async.granularity": granularity, "train.steps": 3}
    train(settings, episode=second_samples_are_slow)
    assert most[0] == expected


def test_a_full_buffer_stops_admission(train):
    settings = {"rollout.max_staleness": 9, "train.steps": 10, "fully_async.max_concurrent_samples": 2}
    limited, free = (train(settings | {"fully_async.capacity_factor": factor}) for factor in (1.5, None))
    # Three that are finished, one being scored and one running.
    assert max(s["ledger/pending"] for s in limited.steps) <= 5 < max(s["ledger/pending"] for s in free.steps)


def test_stuck_episodes_give_up_their_slots(train):
    closed = []

    async def sometimes_stuck(episode, policy):
        try:
            await taking(lambda _: 600 if episode.prompt.row in (2, 5) else 0)(episode, policy)
        finally:
            closed.append(episode.prompt.row)

    settings = ONE_EPOCH | {"fully_async.max_concurrent_samples": 4, "rollout.episode_timeout": 1}
    run = train(settings, episode=sometimes_stuck)
    assert sorted(entry["row"] for entry in run.dropped if "timeout" in entry["reason"]) == [2, 5]
    assert (len(trained_rows(run)), total(run, "aborted_groups_filtered"), len(closed)) == (9, 2, 2 * ROWS)


def test_a_reward_that_always_raises_ends_the_run_with_its_error(train):
    with pytest.raises(MilesError, match=r"my_reward.*ZeroDivisionError") as failure:
        train({}, reward=lambda episode: 1 / 0)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)


def test_an_error_during_training_reaches_the_next_step_and_ends_every_episode(train):
    running = set()

    async def endless_from_the_third_batch(episode, policy):
        running.add(id(episode))
        try:
            await taking(lambda _: 600 if episode.group > 4 else 0.1 * (episode.group == 4))(episode, policy)
        finally:
            running.remove(id(episode))

    with pytest.raises(MilesError, match=r"my_filter.*ZeroDivisionError"):
        train({"train.steps": 9}, episode=endless_from_the_third_batch, filter=lambda g: 1 / (g.id - 4) and None)
    assert not running


def test_a_filter_that_refuses_everything_shows_the_rewards(train):
    with pytest.raises(MilesError, match=r"40 groups in a row.*zero_std_0.5.*Rewards: 0.5 \(80 times\).*What is"):
        train({"filter.names": ["nonzero_std"]}, reward=lambda episode: 0.5)


@pytest.mark.parametrize(
    ("name", "problem"),
    [("Impatient", "different, finished groups"), ("Picky", "chose none"), ("Upstream", "no put and get")],
)
def test_a_faulty_buffer_is_named(train, name, problem):
    with pytest.raises(MilesError, match=problem):
        train({"fully_async.buffer": f"my_buffers.{name}"})


def test_it_runs_with_no_trainer(train):
    assert trained_rows(train({"debug.rollout_only": True, "train.steps": 5})) == list(range(10))


def test_nothing_new_starts_during_an_evaluation_on_the_shared_engine(train):
    started, counts = [], []

    async def evaluator(point):
        await asyncio.sleep(0.01)
        before = len(started)
        await asyncio.sleep(0.3)
        counts.append(len(started) - before)
        return EvalResult({"score": 1})

    async def episode(episode, policy):
        started.append(episode)
        await taking(lambda _: 0.1)(episode, policy)

    settings = {"eval.interval": 1, "train.steps": 3, "fully_async.max_concurrent_samples": 2}
    train(settings, episode=episode, evaluator=evaluator)
    assert counts == [0] * 4


def test_quick_failures_among_slow_successes_are_not_failures_in_a_row(train):
    async def every_fourth_fails_at_once(episode, policy):
        if episode.group % 4 == 0:
            raise ConnectionError
        await taking(lambda _: 0.05)(episode, policy)

    settings = {"rollout.batch_size": 8, "rollout.max_failed_groups": 2, "train.steps": 3}
    assert len(train(settings, episode=every_fourth_fails_at_once).steps) == 3


def test_episodes_that_bring_their_own_tokens_need_no_engine(train):
    async def written(episode, policy):
        episode.segments[0].extend([9 + episode.index], [-1.0], [policy.version], trained=True)
        episode.status = "completed"

    assert len(train({"debug.train_only": True, "train.steps": 8}, episode=written).steps) == 8


def test_partial_rollouts_do_not_replace_it_in_silence(train):
    with pytest.raises(InputError, match="--partial-rollout"):
        train({"partial.enabled": True})
