"""The policy cannot gain by avoiding a verdict, and an outage is not held against it."""

import asyncio
import errno
import math
import re
import signal
import socket
import statistics
import subprocess
import sys
import urllib.error

import httpx
import pytest
from environments import ROOT
from runs import Run, plugin, plugin_with

from miles_core import Generation, Group, NoVerdict, PluginError, Provider, Segment, evaluate, is_outage
from miles_core.testing import ScriptedEngine, ScriptedPolicy, make_episode, make_prompt, score
from miles_core.testing.bench import Bench

ONE_STEP = {"train.steps": 1}


def scored(reward, replies, label=4, settings=None):
    prompt = make_prompt(label=label)
    group = Group(0, prompt, [make_episode(reply, prompt=prompt, index=i) for i, reply in enumerate(replies)])
    asyncio.run(Bench([plugin("reward", reward)] if reward else [], settings).context.rewards.score(group))
    return [episode.reward for episode in group.episodes]


def raising(error):
    def function(*_):
        raise error

    return function


def caused(error, cause):
    error.__cause__ = cause
    return error


def answered(status):
    request = httpx.Request("POST", "http://127.0.0.1/")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status, request=request))


class IllegalMove(Exception):
    pass


@pytest.mark.parametrize(
    "error",
    [
        *(ValueError(), KeyError(), SyntaxError(), ZeroDivisionError(), AttributeError(), AssertionError()),
        *(RuntimeError(), IllegalMove(), RecursionError(), MemoryError(), SystemExit(0)),
        *(FileNotFoundError(), OSError(errno.E2BIG, ""), subprocess.TimeoutExpired("python", 1)),
        *(answered(413), urllib.error.HTTPError("", 422, "", {}, None)),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_that_a_reply_can_cause_is_a_wrong_answer(error):
    assert scored(lambda e: raising(error)() if e.index else 0.5, ["4", "x"]) == [0.5, 0]


@pytest.mark.parametrize(
    "error",
    [
        *(NoVerdict(), ConnectionResetError(), TimeoutError(), socket.gaierror(-2, ""), OSError(errno.ENOSPC, "")),
        *(httpx.ConnectError(""), answered(503), answered(401), urllib.error.URLError("")),
        caused(ValueError(), ConnectionRefusedError()),
        ExceptionGroup("", [ValueError(), httpx.ReadTimeout("")]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_outage_gives_no_verdict(error):
    assert is_outage(error)
    assert scored(lambda e: raising(error)() if e.index else 0.5, ["4", "x"]) == [0.5, None]


@pytest.mark.parametrize("reply", ["x", "", "nan", "inf", "1e999"])
def test_garbage_is_never_above_the_groups_lowest(reply):
    assert scored(lambda e: -abs(float(e.answer) - 4), ["4.5", "1", reply]) == [-0.5, -3, -3]


def test_a_reply_that_keeps_the_reward_computing_is_wrong():
    def run_it(episode):
        exec(episode.answer)
        return 1

    assert scored(run_it, ["pass", "while True: pass"], settings={"reward.timeout": 0.3}) == [1, 0]


def test_one_reply_does_not_cost_its_group_their_rewards():
    class Centred:
        def score_group(self, episodes):
            numbers = [int(episode.answer) for episode in episodes]
            return [number - sum(numbers) / len(numbers) for number in numbers]

    assert scored(Centred(), ["1", "x", "5"]) == [-2, -2, 2]


def test_a_term_that_raises_forfeits_the_other_terms():
    providers = [Provider("always", lambda *_: lambda e: 5), Provider("number", lambda *_: lambda e: int(e.answer))]
    settings = {"plugins": [plugin_with(miles_reward=lambda: providers)], "reward.terms": {"always": 1, "number": 1}}
    assert scored(None, ["1", "x"], settings=settings) == [6, 0]


def test_garbage_is_trained_against_and_its_first_traceback_shown(miles, settings, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(args, sample):\n    return int('x1'[sample.index % 4 == 3])")
    given = ["--hf-checkpoint", settings["model.path"], "--prompt-data", settings["data.path"], "--save", "run"]
    sizes = ["--rollout-batch-size", 2, "--n-samples-per-prompt", 4, "--rollout-max-response-len", 4]
    result = miles("train", *given, *sizes, "--num-rollout", 1, "--custom-rm-path", "mine.reward")
    assert result.status == 0, result.err
    assert result.err.count("Traceback") == result.err.count('mine.py", line 2') == 1
    (step,) = Run(tmp_path / "run").steps
    assert step["rollout/reward_mean"] == 0.25
    assert (step["rollout/forfeited_episodes"], step["rollout/failed_episodes"]) == (6, 0)
    assert step["train/grad_norm"] > 0


def test_a_group_of_nothing_but_garbage_gets_the_steps_lowest(train):
    run = train(ONE_STEP, plugin("reward", lambda episode: -episode.index if episode.group else int("x")))
    assert [sample["reward"] for sample in run.samples] == [-3, -3, -3, -3, 0, -1, -2, -3]


@pytest.mark.parametrize("working_groups", [0, 2])
@pytest.mark.parametrize("fault", [lambda: {}["label"], lambda: math.inf], ids=["raises", "infinite"])
def test_a_reward_that_fails_on_everything_ends_the_run(train, working_groups, fault):
    reward = plugin("reward", lambda episode: episode.index if episode.group < working_groups else fault())
    changes = {"rollout.max_failed_groups": 4, "train.steps": 1 + working_groups}
    with pytest.raises(PluginError, match="4 groups in a row") as caught:
        train(changes, reward)
    assert isinstance(caught.value.__cause__, KeyError | ArithmeticError)


def test_an_illegal_move_is_wrong_but_a_failure_before_any_move_is_not(train):
    async def game(episode, policy):
        if episode.index == 0:
            raise KeyError("no such level")
        await policy.generate(episode)
        episode.reward = -0.5 if episode.index == 1 else 2
        if episode.index == 2:
            episode.segments.append(Segment([]))
            raise IllegalMove

    run = train(ONE_STEP | {"reward.type": None}, plugin("episode", game))
    assert [(sample["episode"], sample["reward"]) for sample in run.samples] == [(1, -0.5), (2, -0.5), (3, 2)] * 2


def test_deliberate_forfeits_do_not_end_the_run(train):
    async def loses(episode, policy):
        await policy.generate(episode)
        episode.forfeit("It made an illegal move.")

    run = train({"rollout.max_failed_groups": 1}, plugin("episode", loses), plugin("reward", lambda episode: 1))
    assert run.column("rollout/reward_mean") == [0, 0]


@pytest.mark.parametrize("name", ["episode/tool_calls", "tool_calls"])
def test_details_are_logged_and_not_added(train, name):
    async def counts(episode, policy):
        await policy.generate(episode)
        episode.reward, episode.reward_terms[name] = 0.25, 7

    (step,) = train(ONE_STEP, plugin("episode", counts), plugin("reward", lambda episode: 0.5)).steps
    assert (step["rollout/reward_mean"], step[f"rollout/reward/{name}"]) == (0.75, 7)


@pytest.mark.parametrize("page", ["README.md", "docs/rewards.md"])
@pytest.mark.parametrize(
    ("turn", "expected"),
    [("It is 4.", 1), ("Let me look.", 0), ("1 2 3 4 5 6 7 8 9", 0), ("14", 0), ("0.4", 0), ("-4", 0)],
)
def test_the_reward_that_the_docs_teach_cannot_be_gamed(tmp_path, page, turn, expected):
    async def with_a_tool(episode, policy):
        await policy.generate(episode)
        policy.observe(episode, policy.model.encode(" 4"))

    source, function = re.search(r"```python\n(# my_.*?def (\w+).*?)```", (ROOT / page).read_text(), re.S).groups()
    (tmp_path / "taught.py").write_text(source)
    episode = ScriptedPolicy([turn]).play(with_a_tool, make_episode(prompt=make_prompt(label="4")))
    assert score(episode, [], {"reward.type": f"taught.{function}"}) == expected


def test_an_exit_in_a_task_of_the_reward_is_a_wrong_answer(train):
    async def run_the_reply(index):
        return index or sys.exit(0)

    async def reward(episode):
        return sum(await asyncio.gather(run_the_reply(episode.index)))

    run = train(None, plugin("reward", reward))
    assert [sample["reward"] for sample in run.samples] == [0, 1, 2, 3] * 4


def test_an_engine_that_only_interrupts_ends_the_run(train, monkeypatch):
    class Idle(ScriptedEngine):
        async def generate(self, request):
            self.exchanges.append(request)
            assert len(self.exchanges) < 1000
            return Generation([], [], "interrupted")

    monkeypatch.setattr("miles_core.rollout.sampler._RETRY_SECONDS", (0, 0))
    with pytest.raises(PluginError, match=r"engine 'mine'.*`interrupted` with no token 3 times"):
        train(None, plugin("engine", Idle()))


def test_a_reward_that_must_compare_still_finds_the_reply_that_breaks_it():
    class Standardised:
        def score_group(self, episodes):
            numbers = [int(episode.answer) for episode in episodes]
            return [(number - statistics.mean(numbers)) / statistics.stdev(numbers) for number in numbers]

    assert scored(Standardised(), ["x", "1", "y", "3", "5"]) == [-1, -1, -1, 0, 1]


@pytest.mark.parametrize("terms", [{"length": 1, "number": 1}, {"number": 1, "length": 1}])
def test_making_one_reward_raise_is_no_way_out_of_anothers_penalty(terms):
    def length(episode):
        return -len(episode.answer)

    def number(episode):
        return int(episode.answer)

    both = plugin_with(miles_reward=lambda: [Provider.of(own, default=False) for own in (length, number)])
    assert scored(None, ["1", "xxxxx"], settings={"plugins": [both], "reward.terms": terms}) == [0, -5]


def test_an_evaluation_keeps_the_penalty_of_an_episode_that_raises(settings, prompts):
    async def game(episode, policy):
        await policy.generate(episode)
        episode.reward = -5 if episode.prompt.row else 0
        if episode.prompt.row:
            raise IllegalMove

    given = {"model.path": settings["model.path"], "eval_sets.paths": {"s": str(prompts)}}
    metrics = evaluate(settings=given | {"eval_sets.max_response_len": 2}, plugins=[plugin("episode", game)])
    assert metrics["eval/s"] == -35 / 8


def test_what_a_library_for_time_limits_raises_is_a_wrong_answer():
    class TimedOut(BaseException):
        pass

    assert scored(lambda episode: raising(TimedOut())() if episode.index else 1, ["a", "b"]) == [1, 0]


def test_a_reward_keeps_its_own_alarm():
    def spin(episode):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            while episode.index:
                pass
        except IllegalMove:
            return -1
        return 1

    earlier = signal.signal(signal.SIGALRM, raising(IllegalMove()))
    try:
        assert scored(spin, ["a", "b"]) == [1, -1]
    finally:
        signal.signal(signal.SIGALRM, earlier)


def test_a_search_that_finds_nothing_in_a_thread_is_a_wrong_answer(train):
    async def first_match(episode):
        return await asyncio.to_thread(next, iter([1][: episode.index]))

    run = train(ONE_STEP | {"reward.timeout": 20}, plugin("reward", first_match))
    assert [sample["reward"] for sample in run.samples] == [0, 1, 1, 1] * 2
