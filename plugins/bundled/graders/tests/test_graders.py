"""The graders beyond math and gsm8k, and `miles score`."""

import hashlib
import json
import os
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from miles_bundled_graders.choice import MultipleChoice
from miles_bundled_graders.coin import deterministic_random
from miles_bundled_graders.overlap import WordOverlap
from reward_server import reward_server
from runs import episode_of, read_rows, write_rows
from vision import picture

import miles_core
from miles_core import InputError, testing
from miles_core.testing import make_episode, make_prompt
from miles_core.testing.tiny import BOS, byte_ids, make_tokenizer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
CHECKS = [name for name in dir(testing.RewardContract) if name.startswith("test_")]


@pytest.fixture
def scored(miles, tmp_path):
    def run(rows, *flags, field="reward"):
        result = miles("score", write_rows(tmp_path / "rows.jsonl", rows), *flags)
        assert result.status == 0, result.err
        return [json.loads(line).get(field) for line in result.out.splitlines()]

    return run


def keeps_the_contract(settings, **attributes):
    suite = type("Suite", (testing.RewardContract,), {"settings": settings, **attributes})()
    for check in CHECKS:
        getattr(suite, check)()


def test_deepscaler_reads_what_follows_the_thinking_and_needs_no_tag(scored):
    cases = [
        ({"response": r"\boxed{42}" + " and so on" * 50}, 1),
        ({"response": r"<think>\boxed{41}</think>\boxed{42}"}, 1),
        ({"response": r"\boxed{42}</think>No idea."}, 0),
        ({"response": r"\boxed{42} ###Response No idea."}, 0),
        ({"response": r"<think>Perhaps \boxed{42}, but", "status": "truncated"}, 0),
        ({"response": r"Perhaps \boxed{42}, but", "status": "truncated", "prompt": "?<think>\n"}, 0),
        # The tokenizer may have dropped the closing tag as a special token.
        ({"response": r"So \boxed{42}", "prompt": "?<think>\n"}, 1),
    ]
    rows = [{"prompt": "?", "label": 42} | row for row, _ in cases]
    assert scored(rows, "--rm-type", "deepscaler") == [reward for _, reward in cases]


def test_dapo_reads_the_last_stated_answer_wherever_it_is(scored):
    cases = [
        ("Answer: 42", 42, 1),
        ("Answer: 42\n" + "And so on. " * 50, 42, 1),
        (r"\boxed{42}" + " and so on" * 50, 42, 1),
        ("Answer: 42\nNo, wait.\nanswer: 41", 42, -1),
        (r"\boxed{42}, no. Answer: 41", 42, -1),
        ("Answer: 41\n" + r"No, \boxed{42}", 42, 1),
        ("**Final Answer:**\n\n$$\n1,000\n$$", "1000", 1),
        (r"**Answer**: \$42.", "042", 1),
        (r"Answer: $\frac{1}{2}$", 0.5, 1),
        ("Answer: 0", "0.5", -1),
        ("Answer: -42", 42, -1),
        ("Answer: 41 or 42", 42, -1),
        ("Answer: 42 dollars", 42, 1),
        ("Answer: 42 million", 42, -1),
        ("<answer>42</answer> Done.", 42, 1),
        ("Answer: 9007199254740992", 9007199254740993, -1),
        ("It is 42. Answer:", 42, -1),
    ]
    rows = [{"response": response, "label": label} for response, label, _ in cases]
    graded = scored(rows, "--rm-type", "dapo", "--reward-key", "score", "--math-workers", 1)
    assert [(*case[:2], reward) for case, reward in zip(cases, graded, strict=True)] == cases
    assert scored(rows[2:4], "--rm-type", "dapo", "--reward-key", "acc") == [1, 0]


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("The Eiffel Tower!", "eiffel tower", 1),
        ("red red blue", "red green", 0.4),
        ("yes, it is", "yes", 0),
        ("Yes.", "yes", 1),
        ("no", "no way", 0),
        ("", "x", 0),
        ("A", "A", 1),
        ("\u201cCafe\u0301\u201d", "caf\u00e9", 1),
        ("15", "1.5", 0),
        ("-3", 3, 0),
        ("1,000.", 1000, 1),
        ("1990", "1990's", 0),
        (r"<think>Lyon?</think>It must be \boxed{\text{Paris}}", "Paris", 1),
        ("Lyon is smaller.\nAnswer: Paris", ["City of Light", "Paris"], 1),
        ("Lyon is smaller. <answer>Paris</answer>", {"text": ["Paris"]}, 1),
        ("Paris", '["City of Light", "Paris"]', 1),
    ],
)
def test_f1(response, label, expected):
    assert WordOverlap()(episode_of(response, label)) == pytest.approx(expected)


CHOICES = {"choices": ["carbon", "carbon dioxide", "12", "C. elegans"]}


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("B", "B"),
        ("(b)", "B"),
        ("C) 12", "C"),
        ("It cannot be A.\n\n**Answer:** (C)", "C"),
        ("The answer is A because it burns.", "A"),
        ("The answer is B. No, the correct answer is: **D**.", "D"),
        ("The answer is B, I think.", "B"),
        ("The answer is B. A is wrong.", "B"),
        ("Answer: C\n" + "Option D fails. " * 40, "C"),
        (r"So $\boxed{\text{(D)}}$ it is", "D"),
        (r"The answer is \(\boxed{A}\) for sure", "A"),
        (r"The answer is \boxed{A} or \boxed{B}", None),
        ("<think>Answer: A</think><answer>B</answer>", "B"),
        ("Option C is correct.", "C"),
        ("Answer: A or B", None),
        ("Answer: (A), (B), (C), (D)", None),
        ("The answer is not B.", None),
        ("A is correct. B is correct.", None),
        ("The answer is a gas.", None),
        ("Answer: A catalyst is needed", None),
        ("Answer: I do not know", None),
        ("Answer: C-14", None),
        ("A) carbon\nB) carbon dioxide\nC) 12\nD) C. elegans", None),
        ("It is carbon dioxide.", "B"),
        ("Answer: C. elegans", "D"),
        ("The answer is B. the gas", "B"),
        ("B. the gas", "B"),
        ("The answer is B, and C is wrong.", "B"),
        ("The answer is A, B or C, as it depends.", None),
        ("The answer is A or B depending on it.", None),
        ("It is carbon dioxide or carbon.", None),
        ("About 120.", None),
        ("Answer: 12.0", "C"),
        ("Answer: a or b", None),
        ("Answer: A. Or maybe B", None),
        ("A or B is correct", None),
        ("Answer: A) carbon or B) carbon dioxide", None),
        ("The answer is B.\n\nA) carbon is wrong.", "B"),
        ("Answer: B. Also A is a solid", "B"),
        ("", None),
    ],
)
def test_gpqa_rewards_the_one_letter_that_a_response_settles_on(response, letter):
    episodes = {label: make_episode(response, prompt=make_prompt("?", label, metadata=CHOICES)) for label in "ABCD"}
    assert [label for label in "ABCD" if MultipleChoice()(episodes[label])] == list(letter or "")


@pytest.mark.parametrize(
    ("label", "metadata"),
    [("(b)", {}), (1, CHOICES), ("1", CHOICES), ("Carbon dioxide", CHOICES), (None, {"correct_letter": "B"})],
)
def test_a_gpqa_label_is_a_letter_an_index_or_a_choice(label, metadata):
    prompt = make_prompt("?", label, metadata=metadata)
    assert [MultipleChoice()(make_episode(letter, prompt=prompt)) for letter in "ABC"] == [0, 1, 0]


@pytest.mark.parametrize(
    ("label", "metadata"), [(1, {}), ("neon", CHOICES), ("E", CHOICES), (4, CHOICES), ("1", {"choices": "[1, 2]"})]
)
def test_a_gpqa_label_that_names_no_one_choice_is_refused(label, metadata):
    with pytest.raises(ValueError, match="the label"):
        MultipleChoice().check_prompt(make_prompt("?", label, metadata=metadata))


def test_gpqa_keeps_the_contract():
    keeps_the_contract({"reward.type": "gpqa"}, prompt=make_prompt(label="B", metadata=CHOICES))


@pytest.fixture
def server(monkeypatch):
    with reward_server(monkeypatch) as server:
        server.flags = ["--rm-type", "remote_rm", "--rm-url", server.url]
        yield server


def test_remote_rm_posts_side_by_side(server, scored):
    together = threading.Barrier(3, timeout=30)
    server.answer = lambda request: (together.wait(), (200, json.dumps({"score": request["label"], "other": 9})))[1]
    rows = [{"prompt": "caf\u00e9?", "response": "Yes", "label": label} for label in (-0.5, 0, 2)]
    assert scored(rows, *server.flags, "--reward-key", "score") == [-0.5, 0, 2]
    sent = [{name: request[name] for name in rows[0]} for request in server.requests]
    assert sorted(sent, key=lambda request: request["label"]) == rows


def test_remote_rm_keeps_the_contract_and_trains(server, train):
    keeps_the_contract({"remote_rm.url": server.flags[-1]}, name="remote_rm")
    run = train({"reward.type": "remote_rm", "remote_rm.url": server.flags[-1], "remote_rm.concurrency": 2})
    assert [sample["reward"] for sample in run.samples] == [len(sample["response"]) / 4 for sample in run.samples]


def test_a_file_with_no_verdict_at_all_fails(server, miles, tmp_path):
    server.answer = lambda request: (404, "")
    result = miles("score", write_rows(tmp_path / "rows.jsonl", [{"response": "a"}]), *server.flags)
    assert result.status == 1
    assert "No row got a verdict" in result.err


def classifier(folder, labels=1, template=True, model_type="llama"):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 300, "pad_token_id": 0, "max_position_embeddings": 64, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, num_labels=labels, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}" if template else None
    tokenizer.save_pretrained(folder)
    return lambda ids: pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_a_reward_model_reads_the_conversation_in_its_own_template(scored, train, tmp_path):
    score = classifier("judge")
    rows = [{"prompt": CHAT, "response": "4"}]
    assert scored(rows, "--reward-model", "judge") == [score(byte_ids("system=Be brief.;user=2 + 2?;assistant=4;"))]
    data = {"data.path": write_rows(tmp_path / "chat.jsonl", [{"prompt": "Hi"}]), "data.apply_chat_template": True}
    for sample in train(data | {"reward_model.path": "judge", "train.steps": 1}).samples:
        assert sample["reward"] == score(make_tokenizer().encode(f"user=Hi;assistant={sample['response']};")[1:])
    keeps_the_contract({"reward_model.path": "judge"})


def test_a_reward_model_reads_the_question_with_every_part_of_a_long_answer(scored):
    score = classifier("judge")
    halves = ["x" * 40, "abcde" * 8]
    rows = [
        {"prompt": question, "response": "".join(parts)}
        for question in ("Hi", "Ho")
        for parts in (halves, halves[::-1])
    ]
    worst = [
        min(score(byte_ids(f"user={row['prompt']};assistant={half};")).expected for half in halves) for row in rows
    ]
    assert worst[0] != pytest.approx(worst[2], abs=1e-3)
    assert scored(rows, "--reward-model", "judge") == pytest.approx(worst, abs=1e-5)


def test_a_reward_model_drops_only_the_middle_of_a_long_chat_and_refuses_a_long_question(scored, miles, tmp_path):
    score = classifier("judge")
    turns = [("user", "Q"), ("assistant", "a"), ("user", "x" * 30), ("assistant", "b"), ("user", "R")]
    rows = [{"prompt": [{"role": role, "content": text} for role, text in turns], "response": "4"}]
    assert scored(rows, "--reward-model", "judge") == [score(byte_ids("user=Q;assistant=a;user=R;assistant=4;"))]
    write_rows(tmp_path / "long.jsonl", [{"prompt": "x" * 60, "response": "4"}])
    result = miles("score", "long.jsonl", "--reward-model", "judge")
    assert (result.status, "line 1" in result.err, "takes 77 tokens" in result.err) == (2, True, True), result.err


def test_a_reward_model_reads_the_messages_of_any_source_and_no_special_token_of_an_answer():
    score, end = classifier("judge"), make_tokenizer().eos_token
    prompt = replace(make_prompt("As the policy's template has it"), messages=CHAT[1:])
    for answer, read in (("4", "4"), (end, f"{end[0]} {end[1:]}")):
        reward = testing.score(make_episode(answer, prompt=prompt), [], {"reward_model.path": "judge"})
        assert reward == score(byte_ids(f"user=2 + 2?;assistant={read};"))


def test_a_reward_model_reads_a_continued_turn_as_one():
    score = classifier("judge")
    prompt = replace(make_prompt(), messages=[*CHAT[1:], {"role": "assistant", "content": "It is "}])
    reward = testing.score(make_episode("4", prompt=prompt), [], {"reward_model.path": "judge"})
    assert reward == score(byte_ids("user=2 + 2?;assistant=It is 4;"))


@pytest.mark.parametrize(("fits", "rewards"), [(0, [None, None]), (30, [0.5, 0])])
def test_a_reward_model_that_fails_gives_no_verdict_unless_the_answer_made_it(
    miles, tmp_path, monkeypatch, fits, rewards
):
    def forward(self, input_ids, **inputs):
        if input_ids.shape[1] > fits:
            raise torch.OutOfMemoryError
        return SimpleNamespace(logits=torch.tensor([[0.5]]))

    classifier("judge")
    monkeypatch.setattr(transformers.LlamaForSequenceClassification, "forward", forward)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "response": "x" * length} for length in (1, 30)])
    result = miles("score", "rows.jsonl", "--reward-model", "judge")
    assert [json.loads(line)["reward"] for line in result.out.splitlines()] == rewards


def test_a_reward_model_refuses_a_row_with_an_image(miles, tmp_path):
    classifier("judge")
    picture(0).save("a.png")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "image": "a.png", "response": "x"}])
    assert "a reward model reads only text" in miles("score", "rows.jsonl", "--reward-model", "judge").err


def test_a_reward_model_without_a_template_reads_the_plain_text(scored):
    score = classifier("judge", template=False, model_type="bert")
    rows = [{"prompt": "1+1=", "response": "2"}]
    assert scored(rows, "--reward-model", "judge") == [score([BOS, *byte_ids("1+1=2")])]


def test_an_encoder_reads_the_prompt_and_the_answer_as_a_pair(scored):
    classifier("judge", template=False, model_type="bert")
    for file in Path("judge").glob("tokenizer*"):
        file.unlink()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "why", "so", "?"]
    transformers.BertTokenizer(vocab={word: id for id, word in enumerate(words)}).save_pretrained("judge")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained("judge")
    logits = plain(torch.tensor([[2, 5, 7, 3, 6, 3]]), token_type_ids=torch.tensor([[0, 0, 0, 0, 1, 1]])).logits
    rows = [{"prompt": "Why?", "response": "So"}]
    assert scored(rows, "--reward-model", "judge") == [pytest.approx(logits.item(), abs=1e-5)]


def test_what_is_no_reward_model_is_refused(train, model):
    with pytest.raises(InputError, match=r"no trained reward model.*score\.weight"):
        train({"reward_model.path": model})
    classifier("two", labels=2)
    with pytest.raises(InputError, match="has 2 outputs"):
        train({"reward_model.path": "two"})


FOR_TRL = """
def level(prompts, completions, completion_ids, Solution, trainer_state, log_metric, **kwargs):
    assert prompts[0] == [{"role": "user", "content": "Hi"}] and completions[0][0]["role"] == "assistant"
    prompts[0].clear()
    log_metric("step", trainer_state.global_step)
    return [solution + len(ids) for solution, ids in zip(Solution, completion_ids)]

async def only_math(completions, task, **kwargs):
    return [len(completion) if kind == "math" else None for completion, kind in zip(completions, task)]

def only_code(completions, task):
    return [0.25 if kind == "code" else None for kind in task]

def too_few(completions, **kwargs):
    return []
"""


def test_trl_functions_get_the_chat_and_every_column_and_are_logged_by_name(train, tmp_path):
    (tmp_path / "mine.py").write_text(FOR_TRL)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "Solution": 10, "task": "code"}])
    functions = {"trl.reward_funcs": ["mine.level", "mine.only_code"], "trl.reward_weights": [2, -1]}
    run = train(functions | {"data.path": rows, "data.apply_chat_template": True})
    assert all(sample["reward"] == 2 * (10 + len(sample["response_ids"])) - 0.25 for sample in run.samples)
    assert run.column("rollout/reward/trl/only_code") == [0.25, 0.25]
    assert run.column("rollout/reward/trl/metrics/step") == [0, 1]


def test_a_none_leaves_one_trl_function_out_and_all_none_is_no_verdict(scored, tmp_path):
    (tmp_path / "mine.py").write_text(FOR_TRL)
    rows = [{"prompt": "?", "completion": "abc", "task": task} for task in ("math", "code", None)]
    assert scored(rows, "--trl-reward-funcs", "mine.only_math", "mine.only_code") == [3, 0.25, None]


@pytest.mark.parametrize(
    ("flags", "status", "problem"),
    [
        ("--trl-reward-funcs mine.only_code", 2, "line 1: the reward trl cannot score this row: only_code takes the"),
        ("--trl-reward-funcs mine.level", 2, "Give --hf-checkpoint"),
        ("--trl-reward-funcs mine.too_few", 1, "too_few returned 0 rewards for 1"),
        ("--trl-reward-funcs mine.too_few --trl-reward-weights 1 2", 2, "2 weights for 1"),
        ("--trl-reward-funcs os.path.join", 2, "must be a function fn(completions"),
        ("--custom-rm-path mine.only_code", 2, "Give it with --trl-reward-funcs"),
        ("--rm-type remote_rm", 2, "needs --rm-url"),
        ("--rm-url localhost:8000", 2, "must be like http://"),
        ("--rm-type dapo --reward-key pred", 2, "score or acc"),
        ("--rm-type f1", 2, "line 1: the reward f1 cannot score this row: it has no label"),
        ("--rm-type f1 --reward-key score", 2, "nothing in this run reads it"),
        ("--rm-type boxed_math", 2, "offer: math"),
    ],
)
def test_a_grader_that_cannot_work_says_why(miles, tmp_path, flags, status, problem):
    (tmp_path / "mine.py").write_text(FOR_TRL)
    result = miles("score", write_rows(tmp_path / "rows.jsonl", [{"response": "a"}]), *flags.split())
    assert (result.status, problem in result.err) == (status, True), result.err


@pytest.mark.integration
def test_the_rewards_that_trl_ships_run_unchanged(scored):
    replies = [r"<think>Half.</think>\boxed{\frac{1}{2}}", r"\boxed{0.5}", "<think>Hm.</think>No idea."]
    rows = [{"prompt": CHAT, "response": reply, "solution": r"$\frac{1}{2}$"} for reply in replies]
    functions = ["trl.rewards.accuracy_reward", "trl.rewards.think_format_reward"]
    assert scored(rows, "--trl-reward-funcs", *functions, "--trl-reward-weights", 1, 0.25) == [1.25, 1, 0.25]


MIXED = [
    {"response": r"\boxed{\frac12} of 8", "label": "0.5", "metadata": {"rm_type": "math"}},
    {"response": "Answer: B", "label": "B", "rm_type": "gpqa"},
    {"response": "red blue", "label": "red", "metadata": {"rm_type": " f1 "}},
    {"response": "It is 7", "label": 7, "metadata": {"rm_type": "dapo"}},
]
UNTYPED = {"response": "It is 7", "label": 7, "metadata": {"rm_type": None}}


def test_a_rows_rm_type_goes_before_the_flag_and_a_function_before_both(scored, tmp_path):
    assert scored(MIXED) == pytest.approx([1, 1, 2 / 3, -1])
    assert scored([*MIXED, UNTYPED], "--rm-type", "gsm8k") == pytest.approx([1, 1, 2 / 3, -1, 1])
    assert scored(MIXED[3:], "--reward-key", "acc") == [0]
    (tmp_path / "mine.py").write_text("def reward(args, sample): return 5")
    assert (
        scored([*MIXED, {"response": "", "label": 1, "rm_type": "mine"}], "--custom-rm-path", "mine.reward") == [5] * 5
    )
    summed = ["--custom-rm-path", "mine.reward", "--reward-terms", "gsm8k", 2, "custom_rm", 1]
    assert scored([MIXED[3], UNTYPED], *summed) == [3, 7]


@pytest.mark.parametrize("flag", [None, "deterministic_random"])
def test_a_rows_rm_type_grades_training_and_evaluation(train, tmp_path, flag):
    rows = [{"prompt": "?", "label": "#", "rm_type": name} for name in ("dapo", "math")]
    data = {"data.path": write_rows(tmp_path / "rows.jsonl", rows), "reward.type": flag, "train.steps": 1}
    run = train(data | {"eval_sets.paths": {"hard": str(write_rows(tmp_path / "hard.jsonl", rows[:1]))}})
    assert {(sample["row"], sample["reward"]) for sample in run.samples} == {(0, -1), (1, 0)}
    assert run.steps[0][f"rollout/reward/{flag or 'by_row'}/dapo"] == -1
    assert {row["eval/hard"] for row in read_rows(run.folder / "metrics.jsonl") if "eval/hard" in row} == {-1}


@pytest.mark.parametrize(
    ("rm_type", "flags", "problem"),
    [
        ("ifbench", "--rm-type f1", "its rm_type 'ifbench' is none of math,"),
        ("remote_rm", "--rm-type f1", "needs remote_rm.url"),
        ("reward_model", "", "needs reward_model.path"),
        ("gsm8k", "--rm-type f1", "for its rm_type gsm8k, the label 'red' does not end in a plain number"),
        (None, "", "it has no rm_type. No reward is chosen. Give --rm-type"),
        ("gpqa", "--reward-terms f1 1 math 1", "could replace any of f1, math"),
    ],
)
def test_a_row_whose_rm_type_cannot_grade_it_is_refused_before_any_is_graded(miles, tmp_path, rm_type, flags, problem):
    first = {"response": "red", "label": "red", "rm_type": None if flags else "f1"}
    result = miles("score", write_rows(tmp_path / "rows", [first, first | {"rm_type": rm_type}]), *flags.split())
    assert (result.status, result.out, "line 2" in result.err, problem in result.err) == (2, "", True, True), result.err


def test_a_label_that_no_one_checked_is_no_wrong_answer():
    with pytest.raises(miles_core.NoVerdict, match="the label 'many'"):
        testing.score(make_episode("3", prompt=make_prompt(label="many")), [], {"reward.type": "gsm8k"})


def test_miles_score_takes_a_table_and_sums_up(miles, tmp_path):
    (tmp_path / "rows.csv").write_text("Answer;Response\n4;It is 4\n027;27\n1;\n5;6\n")
    result = miles("score", "rows.csv", "--rm-type", "gsm8k")
    assert [json.loads(line)["reward"] for line in result.out.splitlines()] == [1, 1, 0, 0]
    assert "Mean reward: 0.5. Rows: 4" in result.err


@pytest.mark.acceptance
def test_gsm8k_agrees_with_the_published_labels(scored):
    """MILES_GSM8K_SOLUTIONS names example_model_solutions.jsonl of OpenAI's grade-school-math, or its first rows."""
    assert "MILES_GSM8K_SOLUTIONS" in os.environ, test_gsm8k_agrees_with_the_published_labels.__doc__
    rows = [
        {"label": problem["ground_truth"], "response": attempt["solution"], "is_correct": attempt["is_correct"]}
        for problem in read_rows(Path(os.environ["MILES_GSM8K_SOLUTIONS"]))[:600]
        for attempt in problem.values()
        if isinstance(attempt, dict)
    ]
    assert len(rows) == 2400
    assert scored(rows, "--rm-type", "gsm8k") == [row["is_correct"] for row in rows]


def test_the_choice_by_row_keeps_the_contract():
    prompt = testing.make_prompt(metadata={"rm_type": "gsm8k"})
    keeps_the_contract({"reward.type": None}, name="by_row", prompt=prompt)


def test_the_coin_falls_as_a_hash_of_the_episodes_repr_says():
    for response in ["", 'it\'s, "so"', "naïve 🙂\n", *map(str, range(40))]:
        episode = make_episode(response)
        content = repr((episode.prompt.token_ids + episode.response_ids, episode.response))
        assert deterministic_random(episode) == hashlib.sha256(content.encode()).digest()[0] % 2
