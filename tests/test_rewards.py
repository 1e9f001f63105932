import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from miles_bundled_graders.math import MathReward, MathSettings
from miles_bundled_graders.numbers import FinalInteger, LastNumber, label_number
from runs import episode_of, plugin, write_rows

from miles_core import InputError
from miles_core.testing import ScriptedPolicy, make_episode, make_prompt, score

POWER_TOWER = r"\boxed{9^{9^{9^{9}}}}"
LATEX = [r"\sqrt{2}", r"2\pi"]
OTHER_LOCALES = ["1.234.567", "1.234,567", "3,1416", "3:45", "#DIV/0!"]


@pytest.fixture(scope="module")
def math_reward():
    reward = MathReward(MathSettings(workers=1, timeout=2))
    yield reward
    reward.close()


def grade_all(reward, pairs):
    async def main():
        return await asyncio.gather(*(reward(episode_of(response, label)) for response, label in pairs))

    return asyncio.run(main())


MATH_CASES = [
    (r"\boxed{\frac{1}{2}}", "0.5", 1),
    (r"\boxed{1/2}", 0.5, 1),
    (r"\boxed{0}", "0.5", 0),
    (r"\boxed{0}", 0, 1),
    (r"\boxed{42}" + " and so on" * 40, 42, 1),
    (r"\boxed{41}, no: \boxed{42}", 42, 1),
    (r"\boxed{42}, no: \boxed{41}", 42, 0),
    (r"\boxed{42} or \boxed{4", 42, 1),
    ("It is 42.", 42, 0),
    (r"\boxed{}", 42, 0),
    (r"\boxed{9007199254740993}", 9007199254740993, 1),
    (r"\boxed{9007199254740992}", 9007199254740993, 0),
    (r"\boxed{27}", 27.0, 1),
    (r"\boxed{27}", "027", 1),
    (r"\boxed{1,000}", "1000", 1),
    (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
    (r"\boxed{2\sqrt{2}}", r"So it is $\boxed{\sqrt{8}}$.", 1),
    (r"\boxed{\{2, 1\}}", r"\{1,2\}", 1),
    (r"\boxed{\sqrt{3}}", r"\sqrt{2}", 0),
    (r"\boxed{\frac{1}{3}}", "0.5", 0),
]


def test_math_verdicts(math_reward):
    verdicts = grade_all(math_reward, [case[:2] for case in MATH_CASES])
    assert [(*case[:2], verdict) for case, verdict in zip(MATH_CASES, verdicts, strict=True)] == MATH_CASES


def test_math_grades_off_the_main_thread(math_reward):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade_all, math_reward, [(r"\boxed{1/2}", "0.5")]).result() == [1]


def test_time_in_the_queue_does_not_count_against_an_answer():
    reward = MathReward(MathSettings(workers=1, timeout=1))
    try:
        assert grade_all(reward, [(rf"\boxed{{(x+{n})^2}}", f"x^2+{2 * n}x+{n * n}") for n in range(100)]) == [1] * 100
    finally:
        reward.close()


def test_answers_that_never_finish_are_wrong_and_block_no_other():
    before = set(psutil.Process().children())
    reward = MathReward(MathSettings(workers=2, timeout=1))
    try:
        assert grade_all(reward, [(POWER_TOWER, 1)] * 3 + [(r"\boxed{1/2}", 0.5)] * 5) == [0] * 3 + [1] * 5
        assert len(set(psutil.Process().children()) - before) <= 2
    finally:
        reward.close()
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("3 + 4 = 7.", "She has 3+4=<<3+4=7>>7 pens.\n#### 7", 1),
        ("7, or rather 8", "#### 7", 0),
        ("It costs $1,250.00.", "#### 1,250", 1),
        ("1,2,3", 3, 0),
        ("The change is -$5", "#### -5", 1),
        ("Pages 3-5", 5, 0),
        ("It is -5", 5, 0),
        ("0", "0.5", 0),
        ("about .5", "0.5", 1),
        ("0", 0, 1),
        ("No idea.", 0, 0),
        ("9007199254740993", 9007199254740993, 1),
        ("9007199254740992", "9007199254740993", 0),
        ("27", 27.0, 1),
        ("27", "027", 1),
        ("9" * 5000, 9, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_gsm8k_takes_the_last_number(response, label, expected):
    assert LastNumber()(episode_of(response, label)) == expected


@pytest.mark.parametrize("label", [None, "", "many", "3,5", True, *LATEX, *OTHER_LOCALES, [1, 2], float("nan")])
def test_a_label_that_is_no_plain_number_is_refused(label):
    with pytest.raises(ValueError, match="label"):
        label_number(label)


def test_the_quickstart_reward_needs_the_reply_to_end():
    assert FinalInteger()(episode_of("2 + 3 = 5.", 5)) == 1
    assert FinalInteger()(episode_of("2 + 3 = 5.", 5, status="truncated")) == 0


def test_terms_are_summed_by_weight_and_logged(train):
    class Rank:
        def score_group(self, episodes):
            return range(len(episodes))

    async def constant(episode):
        return 0.5

    changes = {"reward.type": None, "reward.terms": {"rank": 2, "constant": -1}, "train.steps": 1}
    run = train(changes, plugin("reward", Rank(), "rank"), plugin("reward", constant, "constant"))
    assert [sample["reward"] for sample in run.samples[:4]] == [-0.5, 1.5, 3.5, 5.5]
    assert (run.steps[0]["rollout/reward/rank"], run.steps[0]["rollout/reward/constant"]) == (1.5, 0.5)


def test_an_episode_may_bring_its_own_reward(train):
    async def self_scoring(episode, policy):
        await policy.generate(episode)
        episode.reward = episode.index / 4

    run = train({"reward.type": None, "train.steps": 1}, plugin("episode", self_scoring))
    assert [sample["reward"] for sample in run.samples[:4]] == [0, 0.25, 0.5, 0.75]


UPSTREAM_STYLE = """
from types import SimpleNamespace
from miles_core import Refusal

def plain(args, sample):
    assert sample.prompt == "Hi" and isinstance(sample.response, str)
    assert len(sample.tokens) == 3 + sample.response_length
    return sample.label + sample.metadata["bonus"] + args.rollout_temperature

async def waiting(args, sample, **kwargs):
    return plain(args, sample)

async def grouped(args, samples):
    return [{"score": plain(args, sample), "other": 0} for sample in samples]

def sorting(args, samples):
    samples.sort(key=lambda sample: -sample.response_length)
    return [sample.response_length for sample in samples]

def masking(args, sample):
    sample.remove_sample = True

def refusing(args, samples):
    return Refusal("first") if samples[0].group_index == 0 else True

def later_groups(args, samples, **kwargs):
    whole = samples[0].reward
    assert (whole[args.reward_key] if args.reward_key else whole) == samples[0].get_reward_value(args) == 12.8
    return SimpleNamespace(keep=samples[0].group_index > 0, reason="early")
"""


@pytest.mark.parametrize(
    ("function", "changes"),
    [("plain", {}), ("waiting", {}), ("grouped", {"custom_rm.by_group": True, "reward_dict.key": "score"})],
)
def test_functions_written_for_upstream_run_unchanged(train, tmp_path, function, changes):
    (tmp_path / "mine.py").write_text(UPSTREAM_STYLE)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "label": 2, "metadata": {"bonus": 10}}])
    paths = {"custom_rm.path": f"mine.{function}", "custom_filter.path": "mine.later_groups"}
    run = train(changes | paths | {"data.path": rows, "train.steps": 1})
    assert {sample["reward"] for sample in run.samples} == {12.8}
    assert [entry["reason"] for entry in run.dropped] == ["early"]


def test_a_dict_reward_needs_its_key(train, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(args, sample):\n    return {'score': 1}")
    with pytest.raises(InputError, match=r"keys \['score'\].*--reward-key"):
        train({"custom_rm.path": "mine.reward"})


def test_miles_score_prints_a_reward_per_row(miles, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"response": "It is 4", "label": 4}, {"response": "", "label": "#### 4"}])
    result = miles("score", "rows.jsonl", "--rm-type", "gsm8k")
    assert [json.loads(line)["reward"] for line in result.out.splitlines()] == [1, 0]


def test_what_a_function_does_to_its_samples_is_honoured_or_refused(train, tmp_path):
    (tmp_path / "mine.py").write_text(UPSTREAM_STYLE)
    run = train({"custom_rm.path": "mine.sorting", "custom_rm.by_group": True, "custom_filter.path": "mine.refusing"})
    assert all(sample["reward"] == len(sample["response_ids"]) for sample in run.samples)
    assert [entry["reason"] for entry in run.dropped] == ["first"]
    with pytest.raises(InputError, match="remove_sample would have no effect"):
        train({"custom_rm.path": "mine.masking"})


@pytest.mark.parametrize("reward", ["gsm8k", "math", "final_integer"])
@pytest.mark.parametrize(("turns", "expected"), [(["2+2"], 0), (["2+2", "No."], 0), (["5", r"\boxed{4}"], 1)])
def test_what_a_tool_said_is_not_the_models_answer(reward, turns, expected):
    async def with_a_tool(episode, policy):
        for _ in turns:
            await policy.generate(episode)
            policy.observe(episode, policy.model.encode(r"\boxed{4}" if expected == 0 else r"\boxed{7}"))

    episode = ScriptedPolicy(turns).play(with_a_tool, make_episode())
    assert score(episode, [], {"reward.type": reward}) == expected


@pytest.mark.parametrize("reward", ["gsm8k", "math", "deepscaler", "f1"])
@pytest.mark.parametrize("forged", ["1.0", "nan"])
def test_an_agent_cannot_write_its_own_reward(tmp_path, reward, forged):
    async def in_a_sandbox(episode, policy):
        # The working folder is the sandbox, and the tool reports on it.
        (tmp_path / "score").write_text((await policy.generate(episode)).text)
        await policy.generate(episode)
        policy.observe(episode, policy.model.encode(rf"Answer: \boxed{{{(tmp_path / 'score').read_text()}}}"))

    episode = ScriptedPolicy([forged, "Done."]).play(in_a_sandbox, make_episode(prompt=make_prompt(label=1)))
    assert forged in episode.response
    assert score(episode, [], {"reward.type": reward}) == 0


def test_math_grades_from_a_process_of_its_own(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"response": r"\boxed{\frac{1}{2}}", "label": 0.5}])
    command = [sys.executable, "-m", "miles_core", "score", "rows.jsonl", "--rm-type", "math"]
    assert json.loads(subprocess.check_output(command, timeout=120))["reward"] == 1
