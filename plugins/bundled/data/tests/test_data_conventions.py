"""Rows as ShareGPT, Alpaca, OpenAI and spreadsheets write them mean what the plain row means."""

import hashlib
import json
import random
from decimal import Decimal
from pathlib import Path

import pytest
from miles_bundled_data.prompts import Examples
from miles_bundled_data.settings import DataSettings
from runs import write_rows
from tiny_models import make_model

from miles_core import InputError
from miles_core.driver.context import Context
from miles_core.testing.tiny import BOS, byte_ids, make_tokenizer

CALLS = (
    "{% for m in messages %}[{{ m.role }}]{{ '' + m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ ARGUMENTS }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
WRITES_JSON = CALLS.replace("ARGUMENTS", "c.function.arguments | tojson")
ADDS_TEXT = CALLS.replace("ARGUMENTS", "'' + c.function.arguments")
PRINTS = CALLS.replace("ARGUMENTS", "c.function.arguments")
# As Qwen3's, it gives the last reply a block of thinking, even an empty one.
REASONS = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}."
    "{% endfor %}{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)
SFT = {"rollout.source": "demonstrations"}
CONTINUED = {"continue_final_message": True}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments):
    return said("assistant", None, tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


def examples(rows, **settings):
    path = Path("rows.csv" if isinstance(rows, str) else "rows.jsonl")
    path.write_text(rows) if isinstance(rows, str) else write_rows(path, rows)
    return list(Examples(str(path), DataSettings(**settings)))


def trained_text(prompt):
    ((_, response, mask),) = prompt.metadata["segments"]
    return make_tokenizer().decode([token for token, trained in zip(response, mask, strict=True) if trained])


@pytest.fixture(scope="module")
def own_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("conventions"))


@pytest.fixture
def source_of(plan_of, own_model, tmp_path):
    def build(rows, changes=None, template=WRITES_JSON):
        (own_model / "chat_template.jinja").write_text(template)
        path = tmp_path / ("rows.csv" if isinstance(rows, str) else "rows.jsonl")
        path.write_text(rows) if isinstance(rows, str) else write_rows(path, rows)
        plan = plan_of({"data.path": path, "model.path": own_model} | (changes or {}))
        return Context(plan).parts.one("source").value

    return build


@pytest.mark.parametrize("template", [WRITES_JSON, ADDS_TEXT, PRINTS], ids=["writes_json", "adds_text", "prints"])
def test_a_tool_call_is_rendered_as_json_however_the_row_spells_it(source_of, template):
    function = {"name": "f", "arguments": '{"a":"\\u00e9"}'}
    calls = [
        calling(function["arguments"]),
        calling({"a": "é"}),
        said("assistant", None, tool_calls=[function]),
        said("assistant", "", tool_calls=json.dumps([{"function": function}])),
        said("assistant", None, function_call=function),
        {"from": "function_call", "value": json.dumps(function)},
    ]
    rows = [{"messages": [said("user", "?"), call, said("tool", "ok")]} for call in calls]
    prompts, demonstrations = source_of(rows, template=template), source_of(rows, SFT, template)
    replies = source_of([{"prompt": [said("user", "?")], "completion": [call]} for call in calls], SFT, template)
    for _ in rows:
        assert prompts.draw().text == '[user]?[assistant]f{"a": "é"}[tool]ok[assistant]'
        assert trained_text(demonstrations.draw()) == trained_text(replies.draw()) == 'f{"a": "é"}</s>'


def test_arguments_that_are_no_json_object_are_never_learnt_in_quotes(source_of):
    def rows(arguments):
        return [{"messages": [said("user", "?"), calling(arguments)]}]

    assert trained_text(source_of(rows(""), SFT).draw()) == "f{}</s>"
    assert trained_text(source_of(rows('print("x")'), SFT, PRINTS).draw()) == 'fprint("x")</s>'
    with pytest.raises(InputError, match=r"line 1.*arguments.*not a JSON object"):
        source_of(rows('{"a": 1'), SFT)


def test_an_empty_list_of_calls_is_no_call(source_of):
    # Llama 3.1's template asks only whether the key is there.
    template = "{% for m in messages %}{{ 'call' if 'tool_calls' in m else m.content }}{% endfor %}"
    rows = [{"messages": [said("user", "a"), said("assistant", "b", tool_calls=[]), said("user", "c")]}]
    assert source_of(rows, template=template).draw().text == "abc"


def test_a_tools_parameters_may_be_text():
    schema = {"type": "object"}
    (example,) = examples([{"prompt": "?", "tools": [{"function": {"name": "f", "parameters": json.dumps(schema)}}]}])
    assert example.tools == [{"function": {"name": "f", "parameters": schema}}]


def test_sharegpt_rows_are_chats(source_of):
    turns = [("human", "Hi"), ("gpt", "Hm"), ("observation", "4"), ("gpt", "Four")]
    conversation = [{"from": speaker, "value": text, "weight": int(text != "Hm")} for speaker, text in turns]
    rows = [{"conversations": value, "system": "Add."} for value in (conversation, json.dumps(conversation))]
    rows.append({"conversations": [said("system", "Add."), *(said(t["from"], t["value"]) for t in conversation)]})
    for example in examples(rows):
        assert [(message["role"], message["content"]) for message in example.content] == [
            ("system", "Add."),
            ("user", "Hi"),
            ("assistant", "Hm"),
            ("tool", "4"),
            ("assistant", "Four"),
        ]
    assert trained_text(source_of(rows, SFT).draw()) == "Four</s>"
    with pytest.raises(InputError, match=r"line 1: 'conversations' holds a turn from 'narrator'"):
        examples([{"conversations": [{"from": "narrator", "value": "Once"}]}])


@pytest.mark.parametrize("input_key", [None, "instruction"])
def test_an_alpaca_row_keeps_its_input(input_key):
    more = [{"input": "1, 2"}, {"input": ""}, {}, {"input": 0}, {"context": "3, 4"}, {"input": "5", "system": "Hi."}]
    rows = [{"instruction": "Add.", "output": "3"} | fields for fields in more]
    texts = ["Add.\n\n1, 2", "Add.", "Add.", "Add.\n\n0", "Add.\n\n3, 4", "Hi.\n\nAdd.\n\n5"]
    assert [(each.content, each.label) for each in examples(rows, input_key=input_key)] == [(t, "3") for t in texts]
    (example,) = examples([rows[-1] | {"history": [["A", "B"]]}], input_key=input_key, apply_chat_template=True)
    assert example.content == [
        said("system", "Hi."),
        said("user", "A"),
        said("assistant", "B"),
        said("user", "Add.\n\n5"),
    ]


@pytest.mark.parametrize("by_row", [False, True])
def test_a_reply_that_is_begun_is_continued(source_of, by_row):
    endings = [[said("assistant", "<think>\n")], [said("assistant", "It is")], []]
    rows = [{"messages": [said("user", "?"), *ending]} for ending in endings]
    rows += [rows[0] | {"chat_template_kwargs": {"opening": own}} for own in ("<think>\n", "<think>\n</think>\n")]
    if by_row:
        rows = [row | {"chat_template_kwargs": row.get("chat_template_kwargs", {}) | CONTINUED} for row in rows]
    prompts = source_of(rows, {} if by_row else {"data.chat_template_kwargs": CONTINUED}, REASONS)
    replies = [prompts.draw().text.removeprefix("[user]?.[assistant]") for _ in rows]
    assert replies == ["<think>\n", "<think></think>It is", "", "<think>\n", "<think>\n"]


def test_a_row_may_take_back_the_flag_to_continue_and_fine_tuning_trains_the_whole_turn(source_of):
    row, flag = {"messages": [said("user", "?"), said("assistant", "4")]}, {"data.chat_template_kwargs": CONTINUED}
    with pytest.raises(InputError, match="give the answer away"):
        source_of([row | {"chat_template_kwargs": {"continue_final_message": False}}], flag)
    assert trained_text(source_of([row], flag | SFT).draw()) == "4</s>"


def test_a_prompt_carries_what_it_was_rendered_with(source_of):
    tools, chat = [{"name": "f"}], [said("user", "?")]
    rows = [{"prompt": chat, "tools": tools, "chat_template_kwargs": {"a": 1}}, {"prompt": chat}, {"prompt": "?"}]
    prompts = source_of(rows, {"data.chat_template_kwargs": {"a": 0, "b": 2}})
    expected = [{"tools": tools, "a": 1, "b": 2}, {"a": 0, "b": 2}, {"a": 0, "b": 2}]
    assert [prompts.draw().template_arguments for _ in rows] == expected


@pytest.mark.parametrize(
    "media",
    [
        {"audio": {"array": [0.0]}},
        {"videos": ["cat.mp4"]},
        {"multimodal_inputs": {"images": ["cat.png"]}},
        {"prompt": [said("user", "?", audio=["cat.wav"])]},
        {"prompt": [said("user", [{"type": "text", "text": "?"}, {"type": "input_audio"}])]},
    ],
)
def test_a_row_with_more_than_text_and_images_is_refused(media):
    without = {"prompt": "?", "image": None, "images": [], "audio": "", "image_id": 7, "metadata": {"image": "debian"}}
    assert examples([without])[0].metadata["image"] == "debian"
    with pytest.raises(InputError, match=r"line 2.*shown only"):
        examples([without, {"prompt": "?"} | media])


def test_a_reply_in_a_column_of_its_own_is_held_to_text_too(source_of):
    def rows(part):
        return [{"prompt": [said("user", "?")], "completion": [said("assistant", [part])]}]

    assert trained_text(source_of(rows({"type": "text", "text": "4"}), SFT).draw()) == "4</s>"
    with pytest.raises(InputError, match=r"line 1: the reply.*has an image"):
        source_of(rows({"type": "image"}), SFT)


def semicolons(*labels):
    return "prompt;label\n" + "".join(f"?;{label}\n" for label in labels)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["2,5", "1.234,5", "-0,125", "1,5E-03", "1 234,50"], ["2.5", "1234.5", "-0.125", "1.5E-03", "1234.50"]),
        (["12,5 %", "2,5 kg", "x = 0,5"], ["12.5 %", "2.5 kg", "x = 0.5"]),
        (["1.200", "1,200", "2,5"], ["1200", "1.200", "2.5"]),
        (["1.200", "1.000.000", "1\xa0200"], ["1200", "1000000", "1200"]),
        (["1.200", "1,200", "2.5"], ["1.200", "1,200", "2.5"]),
        (["2,5", "(1,2)", "1,2,3", "2, 5", "027", ""], ["2.5", "(1,2)", "1,2,3", "2, 5", "027", ""]),
    ],
)
def test_a_column_settles_its_decimal_mark(written, read):
    assert [example.label for example in examples(semicolons(*written))] == read


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        (["7", "1.200"], r"line 3: 'label' holds '1\.200', which is ambiguous"),
        (["1,200", "1.200"], r"line 2: 'label' holds '1,200', which is ambiguous"),
        (["3.5", "2,5"], r"line 3: .*decimal comma \('2,5' in line 3\) and a decimal point \('3\.5' in line 2\)"),
    ],
)
def test_a_label_that_its_column_does_not_settle_is_refused(written, problem):
    with pytest.raises(InputError, match=problem):
        examples(semicolons(*written))


def test_any_number_with_a_decimal_comma_keeps_its_value():
    chance = random.Random(0)
    values = [Decimal(chance.randint(-(10**n), 10**n)).scaleb(-chance.randint(0, 4)) for n in [*range(12)] * 30]
    marks = str.maketrans(",.", ".,")
    written = [format(value, chance.choice(["f", ",f", "E"])).translate(marks) for value in values]
    assert [Decimal(example.label) for example in examples(semicolons(*written))] == values


def test_each_file_and_column_has_its_own_decimal_mark_and_text_stays_text(source_of, tmp_path):
    (first, _) = examples("prompt;label;weight;ids\n1,5;2.5;0,5;1,2\n?;1;1;1,2,3\n")
    assert (first.content, first.label, first.metadata) == ("1,5", "2.5", {"weight": "0.5", "ids": "1,2"})
    assert trained_text(source_of(semicolons("2,5"), SFT).draw()) == "2,5</s>"
    (folder := tmp_path / "set").mkdir()
    (folder / "a.csv").write_text(semicolons("1.200", "2,5"))
    (folder / "b.csv").write_text(semicolons("1.200", "2.5"))
    prompts = source_of([], {"data.path": folder})
    assert [prompts.draw().label for _ in range(4)] == ["1200", "2.5", "1.200", "2.5"]


def test_miles_score_grades_decimal_commas_as_the_clean_file(miles):
    rows = [("2.5", "2,5"), ("1234.5", "1.234,5"), ("1200", "1.200"), ("1.2", "1.200")]
    Path("a.csv").write_text("response;label\n" + "".join(f"\\boxed{{{said}}};{label}\n" for said, label in rows))
    lines = miles("score", "a.csv", "--rm-type", "math").out.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [1, 1, 1, 0]


CALLED = [said("user", "?"), calling('{"a": 1}'), said("tool", "ok")]


@pytest.mark.parametrize(
    ("rows", "changes", "known_by", "text_then", "now"),
    [
        (semicolons("2,5"), {}, ["?", "2,5", {}], "?", ("?", "2.5")),
        (
            [{"instruction": "Add.", "input": "1"}],
            {"data.input_key": "instruction"},
            ["Add.", None, {"input": "1"}],
            "Add.",
            ("Add.\n\n1", None),
        ),
        (
            [{"messages": CALLED}],
            {},
            [CALLED, None, {}],
            '[user]?[assistant]f"{\\"a\\": 1}"[tool]ok[assistant]',
            ('[user]?[assistant]f{"a": 1}[tool]ok[assistant]', None),
        ),
    ],
    ids=["decimal_comma", "alpaca", "tool_call"],
)
def test_a_checkpoint_of_rows_that_were_read_as_written_resumes(source_of, rows, changes, known_by, text_then, now):
    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

    state = {"rows": 1, "position": 1, "passed_over": 0, "gaps": "", "digest": digest([0, *known_by, None, {}])}
    state["rendering"] = [0, digest([BOS, *byte_ids(text_then)])]
    (resumed := source_of(rows, changes)).load_state_dict(state)
    prompt = resumed.draw()
    assert (prompt.text, prompt.label) == now
    source_of(rows, changes).load_state_dict(resumed.state_dict())
    with pytest.raises(InputError, match="give other tokens"):
        source_of(rows, changes).load_state_dict(resumed.state_dict() | {"rendering": [0, "other"]})


@pytest.mark.parametrize("cell", ["2,5 Kilometer", "R$ 2,50", "CHF 2,50", "2,5 zł", "2,5 m^2", "-€2,5", "1,5·10^3"])
def test_a_decimal_comma_is_read_beside_any_unit_or_currency(cell):
    assert examples(f"prompt;label\nq;{cell}\n")[0].label == cell.replace(",", ".")


def test_the_nan_of_pandas_is_a_missing_value():
    missing = dict.fromkeys(("input", "system", "history", "image", "metadata"), float("nan"))
    assert examples([{"instruction": "q", "output": "a"} | missing])[0].content == "q"


@pytest.mark.parametrize("turn", [{"value": "q", "from": "human"}, {"name": "Al", "role": "user", "content": "q"}])
def test_a_chat_in_a_cell_may_have_its_keys_in_any_order(turn):
    chat, text = examples(f'prompt,label\n"{[turn]}",1\n"{[{"value": 1}]}",1\n')
    assert (chat.content[0]["role"], chat.content[0]["content"], text.content) == ("user", "q", "[{'value': 1}]")


@pytest.mark.parametrize("role", ["model", "AI", "bot"])
def test_other_names_of_the_assistant_are_its_turns(role):
    assert examples([{"messages": [said("user", "q"), said(role, "a")]}])[0].content[1]["role"] == "assistant"


@pytest.mark.parametrize("column", ["picture", "question_image", "image_filename"])
def test_an_image_under_another_usual_name_is_found(column):
    assert examples([{"prompt": "q", "label": 1, column: "a.png"}])[0].image_cells == {column: "a.png"}
