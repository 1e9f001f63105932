import json

import pyarrow
import pyarrow.parquet
import pytest
from miles_bundled_data import source
from miles_bundled_language.info import LanguageInfo
from runs import Run, plugin, write_rows
from tiny_models import make_model

from miles_core import InputError
from miles_core.driver.context import Context
from miles_core.testing.tiny import BOS, byte_ids

LONG = "x" * 31
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]


@pytest.fixture
def read(plan_of):
    def run(path, changes=None):
        prompts = Context(plan_of({"data.path": path} | (changes or {}))).parts.one("source").value
        return [prompts.draw() for _ in range(len(prompts))]

    return run


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=1)
    return path


def tool(parameter):
    return {"name": "f", "parameters": {parameter: {"type": "string"}}}


def test_parquet_and_json_lines_give_the_same_plain_prompts(read, tmp_path):
    rows = [
        {"prompt": CHAT, "reward_model": {"ground_truth": "4"}, "extra_info": {"ids": [1, 2]}, "tools": [tool("a")]},
        {"prompt": CHAT[1:], "reward_model": {"ground_truth": "5"}, "extra_info": {"n": 0.5}, "tools": [tool("b")]},
    ]
    prompts = read(write_parquet(tmp_path / "rows.parquet", rows))
    assert prompts == read(write_rows(tmp_path / "rows.jsonl", rows))
    assert [(prompt.label, prompt.metadata) for prompt in prompts] == [
        ("4", {"ids": [1, 2], "reward_model": {"ground_truth": "4"}}),
        ("5", {"n": 0.5, "reward_model": {"ground_truth": "5"}}),
    ]
    assert type(prompts[0].metadata["ids"]) is list
    assert prompts[1].text == f"<s>{json.dumps([tool('b')])}[user]2 + 2?[assistant]"


@pytest.mark.parametrize("write", [write_rows, write_parquet])
def test_numeric_labels_keep_their_value(read, tmp_path, write):
    rows = [{"prompt": "?", "label": label} for label in (0, 9007199254740993)]
    assert [prompt.label for prompt in read(write(tmp_path / "rows", rows))] == [0, 9007199254740993]


@pytest.mark.parametrize(("content", "templated"), [("Hi", False), ("<s>Hi", False), ("Hi", True), (CHAT, False)])
def test_a_prompt_starts_with_exactly_one_bos(read, tmp_path, content, templated):
    (prompt,) = read(write_rows(tmp_path / "rows", [{"prompt": content}]), {"data.apply_chat_template": templated})
    assert prompt.token_ids[0] == BOS
    assert prompt.token_ids.count(BOS) == 1


def test_variables_reach_the_chat_template(read, tmp_path):
    (prompt,) = read(
        write_rows(tmp_path / "rows", [{"prompt": CHAT}]), {"data.chat_template_kwargs": {"opening": "So"}}
    )
    assert prompt.text.endswith("[assistant]So")


def test_tool_schemas_count_towards_the_prompt_limit(read, tmp_path, logs):
    rows = [{"prompt": "Hi", "tools": [tool("a")]}, {"prompt": "Hi", "tools": None}]
    limit = {"data.tool_key": "tools", "data.apply_chat_template": True, "data.max_prompt_len": 32}
    assert [prompt.row for prompt in read(write_rows(tmp_path / "rows", rows), limit)] == [1]
    assert any("Left out 1 of 2 prompts" in line and "line 1" in line for line in logs)
    with pytest.raises(InputError, match=r"All 1 prompts .* longer than 32 tokens"):
        read(write_rows(tmp_path / "rows", rows[:1]), limit)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_line_separators_change_nothing(read, tmp_path, encoding):
    texts = ["one", "two\u2028lines\x85", "thr\u00e9e"]
    lines = [json.dumps({"prompt": text}, ensure_ascii=False) for text in texts]
    (tmp_path / "rows").write_bytes(("\r\n".join(lines) + "\r\n\r\n").encode(encoding))
    assert [prompt.text for prompt in read(tmp_path / "rows")] == texts


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'["prompt"]', "holds a list"),
        (b'{"prompt": "a", "prompt": "b", "label": 1}', "appears twice"),
        (b'{"prompt": "caf\xe9", "label": 1}', "not UTF-8"),
        (b'{"prompt": "\\ud800", "label": 1}', "half of a character"),
        (b'{"text": "a", "label": 1}', "has no 'prompt'"),
        (b'{"prompt": "a"}', "has no 'label'"),
        (b'{"prompt": " ", "label": 1}', "not empty"),
        (b'{"prompt": 7, "label": 1}', "must be a text or a list"),
        (b'{"prompt": [{"content": "a"}], "label": 1}', "not a message"),
        (b'{"prompt": "a", "label": null}', "no label"),
        (b'{"prompt": "a", "label": 1, "metadata": [1]}', "must be an object"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(read, tmp_path, line, problem):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "fine", "label": 1}\n\n' + line)
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 3.*{problem}"):
        read(tmp_path / "rows.jsonl", {"reward.type": "gsm8k"})


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"", "has no rows"), (b"PAR1 cut off", "not a readable Parquet"), (b'{"a": 1, "b": 2}', "--input-key.*a, b")],
)
def test_an_unusable_file_is_named(read, tmp_path, content, problem):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(InputError, match=f"rows.*{problem}"):
        read(tmp_path / "rows")


def test_miles_data_prints_rows_as_training_reads_them(miles, model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"question": "Hi", "answer": 0}])
    assert json.loads(miles("data", "rows.jsonl").out) == {"row": 0, "prompt": "Hi", "label": 0}
    rendered = miles("data", "rows.jsonl", "--hf-checkpoint", model, "--apply-chat-template")
    assert json.loads(rendered.out) == {"row": 0, "prompt": "<s>[user]Hi[assistant]", "label": 0, "tokens": 20}


def test_a_chat_that_pandas_wrote_gives_the_same_tokens_and_plain_values(read, tmp_path):
    import pandas

    rows = [{"prompt": CHAT, "label": [1, 2], "metadata": {"weights": [0.5]}}]
    pandas.DataFrame(rows).to_parquet("rows.parquet")
    (prompt,) = read("rows.parquet")
    assert [prompt] == read(write_rows(tmp_path / "rows.jsonl", rows))
    assert (type(prompt.label), type(prompt.label[0]), type(prompt.metadata["weights"][0])) == (list, int, float)


def test_a_row_may_bring_variables_for_the_template(read, tmp_path):
    rows = write_rows(
        tmp_path / "rows", [{"prompt": CHAT, "chat_template_kwargs": {"opening": "Hm"}}, {"prompt": CHAT}]
    )
    assert [prompt.text[-2:] for prompt in read(rows, {"data.chat_template_kwargs": {"opening": "So"}})] == ["Hm", "So"]


def test_a_prompt_that_holds_its_answer_is_refused(read, tmp_path):
    with pytest.raises(InputError, match=r"line 1: the prompt ends with the assistant's turn.*sft_loss"):
        read(write_rows(tmp_path / "rows", [{"messages": [*CHAT, {"role": "assistant", "content": "4"}]}]))


@pytest.fixture
def lazily(monkeypatch, plan_of, tmp_path):
    """Builds a source that measures only two rows at the start. Prompts of more than 30 letters are too long."""
    monkeypatch.setattr(source, "EAGER_ROWS", 2)

    def build(rows, changes=None, *plugins, state=None):
        rows = [{"prompt": row, "label": 1} if isinstance(row, str) else row for row in rows]
        given = {"data.path": write_rows(tmp_path / "rows.jsonl", rows), "data.max_prompt_len": 31}
        built = Context(plan_of(given | (changes or {}), *plugins)).parts.one("source").value
        if state:
            built.load_state_dict(json.loads(json.dumps(state)))
        return built

    return build


def drawn(prompts, count):
    return [prompts.draw().row for _ in range(count)]


def test_large_data_is_tokenised_as_it_is_drawn_and_long_prompts_are_counted(lazily, monkeypatch, logs):
    encoded, encode = [], LanguageInfo.encode
    monkeypatch.setattr(LanguageInfo, "encode", lambda model, text: encoded.append(text) or encode(model, text))
    prompts = lazily([LONG, "b", "c", LONG, "e", "x" * 10**6], {"train.epochs": 2})
    assert (encoded, len(prompts)) == ([LONG, "b"], 5)
    assert [prompt.row for prompt in iter(prompts.draw, None)] == [1, 2, 4] * 2
    assert prompts.step_metrics() == {"rollout/overlong_prompts": 6}
    assert max(map(len, encoded)) == len(LONG)
    assert any("Left out 1 of the first 2 prompts" in line for line in logs)
    assert any("line 4 as longer than 31 tokens" in line for line in logs)


def test_large_data_is_still_checked_at_the_start(lazily):
    with pytest.raises(InputError, match="line 4: the reward gsm8k cannot score"):
        lazily([*"abc", {"prompt": "d", "label": "many"}], {"reward.type": "gsm8k"})
    with pytest.raises(InputError, match=r"line 4: the reply \(--label-key\)"):
        lazily([*"abc", {"prompt": "d", "label": None}], {"rollout.source": "demonstrations"})
    with pytest.raises(InputError, match="All 5 prompts"):
        lazily([LONG] * 5)
    assert drawn(lazily([LONG] * 5 + ["f"]), 2) == [5, 5]


def test_a_reward_that_checks_tokens_gets_them(lazily):
    class Picky:
        __call__ = len

        def check_prompt(self, prompt):
            if prompt.token_ids[-1] == byte_ids("z")[0]:
                raise ValueError("it ends in z")

    assert len(lazily("abcd", {}, plugin("reward", Picky()))) == 4
    with pytest.raises(InputError, match=r"line 4.*it ends in z"):
        lazily("abcz", {}, plugin("reward", Picky()))


@pytest.mark.parametrize("stop", [0, 3, 7, 11])
def test_large_data_resumes_exactly(lazily, stop):
    rows, shuffled = [LONG if n % 3 == 2 else str(n) for n in range(10)], {"data.shuffle": True}
    drawn(unbroken := lazily(rows, shuffled), stop)
    resumed = lazily(rows, shuffled, state=unbroken.state_dict())
    assert drawn(resumed, 12) == drawn(unbroken, 12)
    assert resumed.state_dict() == unbroken.state_dict()


def test_only_rows_that_were_given_must_stay_as_they_were(lazily):
    first = lazily(["a", "b", LONG, "d", "e"])
    assert drawn(first, 3) == [0, 1, 3]
    state = first.state_dict()
    assert lazily(["a", "b", "shortened", "d", "mended", "added"], state=state).draw().text == "mended"
    for rows in (["a", "b", LONG, "D", "e"], ["a", "b", LONG, {"prompt": "d", "label": 2}, "e"], ["a", "b"]):
        with pytest.raises(InputError, match="not those that the checkpoint was trained on"):
            lazily(rows, state=state)
    with pytest.raises(InputError, match="not those"):
        lazily(["a", "b", LONG, "d", "e"], {"data.apply_chat_template": True}, state=state)
    drawn(first, 2)
    with pytest.raises(InputError, match="there were 5, and now are 6"):
        lazily(["a", "b", LONG, "d", "e", "added"], state=first.state_dict())


def test_other_tokens_for_the_same_rows_are_refused_on_resume(lazily):
    drawn(first := lazily([{"prompt": CHAT[1:]}]), 1)
    with pytest.raises(InputError, match="give other tokens"):
        lazily([{"prompt": CHAT[1:]}], {"data.chat_template_kwargs": {"opening": "So"}}, state=first.state_dict())


def test_a_run_that_meets_a_row_that_cannot_be_rendered_goes_on_once_it_is_mended(train, monkeypatch, tmp_path):
    monkeypatch.setattr(source, "EAGER_ROWS", 2)
    model = make_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }} is {{ 6 // (messages[0].content | int) }}")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": text} for text in "123450"])
    changes = {"model.path": model, "data.path": rows, "data.apply_chat_template": True, "train.steps": 3}
    folders = {"run.save": tmp_path / "mended", "run.load": tmp_path / "mended"}
    with pytest.raises(InputError, match="line 6 cannot be rendered"):
        train(changes | folders)
    assert Run(tmp_path / "mended").checkpoints == ["step-000002"]
    write_rows(rows, [{"prompt": text} for text in "123456"])
    train(changes | folders).assert_same_as(train(changes))
