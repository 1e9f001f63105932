"""Files as people bring them give the rows of a clean one, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from miles_bundled_data.formats import json_rows, row
from miles_bundled_data.prompts import Examples
from miles_bundled_data.rows import read_rows
from miles_bundled_data.settings import DataSettings
from runs import write_rows

from miles_core import InputError

CLEAN = [("What is 2, plus 3?", "5"), ('Caf\u00e9; "two"\nlines', "027"), ("  indented ", "1.10")]
ROWS = [{"prompt": prompt, "label": label} for prompt, label in CLEAN]
LINES = "".join(json.dumps(fields, ensure_ascii=False) + "\n" for fields in ROWS)
CHAT = [{"role": "user", "content": "It's 2 + 2?"}]


def table(header=("prompt", "label"), rows=CLEAN, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def parquet(rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, **options), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def examples(path, splits=("train",), **settings):
    return list(Examples(str(path), DataSettings(**settings), splits))


def pairs(path, *arguments, **settings):
    return [(example.content, example.label) for example in examples(path, *arguments, **settings)]


def fields_of(path):
    return [each.fields for each in read_rows(path, ["c0"])]


SAME = {
    "lines.jsonl": LINES,
    "no-suffix": LINES,
    "lines.json.gz": gzip.compress(LINES.encode("utf-16")),
    "cat.jsonl": "\ufeff" + LINES.replace("}\n", "}\r\n \r\n\ufeff"),
    "array.json": json.dumps(ROWS),
    "indented.jsonl": "\n" + json.dumps(ROWS, indent=2),
    "jq.json": "\n".join(json.dumps(fields, indent=2) for fields in ROWS),
    "case.jsonl": LINES.replace('"prompt"', '"Prompt"', 1).replace('"label"', '"LABEL"'),
    "rows.parquet": parquet(ROWS),
    "rows.parquet.gz": gzip.compress(parquet(ROWS)),
    "plain.csv": table(),
    "PLAIN.CSV.GZ": gzip.compress(table().encode()),
    "table.txt": table(),
    "excel.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": table().replace("\n", "\r"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "no-mark.csv": table().encode("utf-16-le"),
    "tabs.tsv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "case.csv": table((" Question ", "ANSWER")),
    "title.csv": "Sums for March,\n,\n" + table(),
    "title-semicolons.csv": "Sums, for March\n\n" + table(delimiter=";"),
    "blank.csv": table(rows=[CLEAN[0], (), ("", " "), *CLEAN[1:], ("", "", "")]),
    "trailing.csv": table(("prompt", "label", ""), [(*pair, "") for pair in CLEAN]),
    "pandas.csv": table(("", "prompt", "label"), [(n, *pair) for n, pair in enumerate(CLEAN)]),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "odd [name].csv": table(),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows(name):
    found = examples(put(name, SAME[name]))
    assert [(each.content, each.label, each.metadata) for each in found] == [(*pair, {}) for pair in CLEAN]


def prompted(prompt, **more):
    return json.dumps({"prompt": prompt, **more}) + "\n"


REFUSED = {
    "comma.csv": ('prompt,label\n\n"a\nb",1\nWhat is 2, plus 3?,5\n', "line 5 has 3 cells, but the header in line 1"),
    "short.csv": ("prompt,label\na\n", "line 2 has 1 cells"),
    "slipped.csv": ("prompt,label,\na,1,000\n", "line 2 has '000' in column 3, which has no name"),
    "quote.csv": ('prompt,label\na,1\n"b,2\nc,3\n', "line 3 has a quote that is not closed"),
    "quote.tsv": ('prompt\tlabel\n"Hi" she said\t1\n', "line 2 has a quote"),
    "twice.csv": ("prompt,label,label\na,1,2\n", "line 1 has the column 'label' twice"),
    "cases.csv": ("prompt,Label,LABEL\na,1,2\n", "line 2 has both 'Label' and 'LABEL'"),
    "joined.csv": ("prompt,label\na,1\n\ufeffprompt,label\n", "line 3 repeats the header"),
    "groups.csv": ("Input,Result\nprompt,label\na,1\n", "line 2 looks like the header, but line 1"),
    "headless.csv": ("What?,1\nWhy?,2\n", "--input-key.*What"),
    "total.csv": ("prompt,label\na,1\nTotal,1\n", "line 3 looks like a row of totals"),
    "fence.csv": ("```csv\nprompt,label\na,1\n```\n", "line 1 is a code fence"),
    "latin.csv": ("prompt,label\ncaf\u00e9,1\n".encode("cp1252"), "line 2 is not UTF-8"),
    "header.csv": ("prompt,label\n", "has no rows"),
    "repr.csv": (table(rows=[("[{'role': 'user'} {'role': 'user'}]", 1)]), "line 2: 'prompt' holds"),
    "numpy.csv": ("prompt,metadata\na,{'ids': ['x' 'y']}\n", "line 2: 'metadata' holds"),
    "book.xlsx": (b"PK\x03\x04...", "Excel workbook"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "Compressed file ended"),
    "cut-16.jsonl": (LINES.encode("utf-16")[:-1], "truncated data"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], "line 13 is not valid JSON: a comma or the array's"),
    "broken.json": (json.dumps(ROWS, indent=1).replace('"027"', "'027'"), "line 8 is not valid JSON"),
    "comma.json": ('[\n{"prompt": "a"},\n]', "line 3.*a comma after the last row"),
    "two.json": ('[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2.*more after the array"),
    "texts.json": ('["a"]', "line 1 holds a str"),
    "two-a-line.jsonl": ('{"prompt": "a"}{"prompt": "b"}', "line 1 is not valid JSON: Extra data"),
    "two-prompts.jsonl": ('{"question": "Add.", "input": "1, 2"}', "--input-key.*input, question"),
    "late-label.jsonl": (prompted("a") + prompted("b", answer=1), "line 1 has no 'answer', but .*line 2 has"),
    "video.jsonl": (prompted([{"role": "user", "content": [{"type": "video"}]}]), "line 1.*which is not text"),
    "tools.jsonl": (prompted("a", tools='[{"name": '), "line 1: 'tools' holds"),
    "digits.jsonl": (
        prompted("a", tools='[{"name": ' + "9" * 5000 + "}]"),
        "line 1: 'tools' holds a number with more than",
    ),
    "deep.jsonl": ('{"prompt": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "line 1 is nested deeper than .* 100"),
    "deeper.jsonl": ('{"x": ' + "[" * 10**6, "line 1 is nested deeper"),
    "deeper.json": ("[" * 10**6, "line 1 is nested deeper"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_cause_is_named(name):
    content, problem = REFUSED[name]
    with pytest.raises(InputError, match=f"{name}.*{problem}"):
        examples(put(name, content))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl", prompted),
        ("a.json", lambda text: f"[{prompted(text)}]"),
        ("a.csv", lambda text: table(["prompt"], [[text]])),
        ("a.parquet", lambda text: parquet([{"prompt": text}])),
    ],
)
def test_a_row_has_a_limit(monkeypatch, name, write):
    assert pairs(put(name, write("x" * 2_000_000))) == [("x" * 2_000_000, None)]
    monkeypatch.setattr(row, "MAX_CHARACTERS", 1000)
    with pytest.raises(InputError, match=r"(line 1|line 2|row 0) is longer than the limit"):
        examples(name)


@pytest.mark.parametrize("seed", range(20))
def test_any_cells_come_back_from_any_format(monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(json_rows, "_CHUNK", chance.randint(2, 40))

    def cell():
        return "".join(chance.choices(",;\t|\"'\n \\{}[]\u2028\x85\u00e9\U0001f600x0", k=chance.randint(0, 30)))

    names = [f"c{n}" for n in range(chance.randint(1, 4))]
    rows = [{name: cell() + "x" * (name == "c0") for name in names} for _ in range(chance.randint(1, 40))]
    text = table(names, [fields.values() for fields in rows], delimiter=chance.choice(",;\t") if names[1:] else ",")
    assert fields_of(put("a.csv", text.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"])))) == rows
    rows = [
        fields | {"list": chance.choice([None, [], [{"n": -1.5e-7, "texts": [cell(), None]}, None, {"flag": True}]])}
        for fields in rows
    ]
    assert fields_of(put("a.jsonl", "\n".join(json.dumps(fields, ensure_ascii=False) for fields in rows))) == rows
    assert fields_of(put("a.json", json.dumps(rows, indent=chance.choice([None, 2]), ensure_ascii=seed % 2))) == rows
    assert fields_of(put("a.parquet", parquet(rows))) == rows


@pytest.mark.parametrize(
    ("written", "label"),
    [
        ("0.1", 0.1),
        ("0.0", 0.0),
        ("0.10000000000000001", 0.1),
        ("0.300000000000000000", 0.3),
        ("9007199254740993.0", "9007199254740993.0"),
        ("3.14159265358979323846", "3.14159265358979323846"),
        ("1e400", "1e400"),
        ("1e-400", "1e-400"),
        ("123456789012345678901234567890", 123456789012345678901234567890),
    ],
)
def test_a_number_that_no_float_holds_stays_text(written, label):
    assert pairs(put("a.jsonl", f'{{"prompt": "?", "label": {written}}}')) == [("?", label)]


def test_a_table_inside_a_cell_is_not_taken_for_the_header():
    prompt = "Fill in:\nquestion,answer\n1 + 1,\n"
    assert pairs(put("a.csv", table(["prompt"], [[prompt]]))) == [(prompt, None)]


def test_a_narrow_float_is_not_widened():
    schema = pyarrow.schema({"prompt": pyarrow.string(), "label": pyarrow.float32()})
    rows = [{"prompt": "?", "label": label} for label in (0.1, None)]
    assert pairs(put("a.parquet", parquet(rows, schema=schema))) == [("?", 0.1), ("?", None)]


@pytest.mark.parametrize("as_text", [json.dumps, repr])
def test_a_table_holds_nested_values_as_text(as_text):
    nested = {"prompt": CHAT, "reward_model": {"ground_truth": 4}, "extra_info": {"a": None}, "tools": [{"name": "f"}]}
    (example,) = examples(put("a.csv", table([*nested, "level"], [[*map(as_text, nested.values()), "easy"]])))
    assert (example.content, example.label, example.tools) == (CHAT, 4, [{"name": "f"}])
    assert (example.metadata["a"], example.metadata["level"]) == (None, "easy")


def test_messages_are_put_as_a_template_expects_them():
    parts = [{"type": "text", "text": "It's 2"}, {"type": "text", "text": " + 2?"}]
    assert pairs(put("a.jsonl", prompted([{"role": " User", "content": parts}]))) == [(CHAT, None)]


def test_the_choice_of_columns_is_logged(logs):
    (example,) = examples(put("a.jsonl", prompted("a", question="b", Solution=0, tools="a saw")))
    assert (example.content, example.label, example.metadata) == ("a", 0, {"question": "b", "tools": "a saw"})
    assert logs == ["a.jsonl: found the prompt in 'prompt', the label in 'Solution'."]


def test_a_folder_and_a_glob_are_read_in_the_order_of_their_names(logs):
    put("set [1]/part-2.csv", table(rows=CLEAN[:1]))
    put("set [1]/part-10.jsonl.gz", gzip.compress(json.dumps(ROWS[1]).encode()))
    put("set [1]/part-11/a.parquet", parquet(ROWS[2:]))
    put("set [1]/.cache/a.json", "{}")
    put("set [1]/README.md", "Sums")
    assert pairs("set [1]") == CLEAN
    assert any("not reading README.md" in line for line in logs)
    assert pairs("set*/part-*") == CLEAN[:2]
    with pytest.raises(InputError, match=r"No data file matches set\*/\*\.tsv"):
        pairs("set*/*.tsv")


def test_a_folder_does_not_mix_the_test_set_into_training():
    put("set/train.jsonl", LINES)
    put("set/latest.jsonl", LINES)
    assert pairs("set") == 2 * CLEAN
    put("set/test/0.jsonl", LINES)
    with pytest.raises(InputError, match="several splits"):
        pairs("set")


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


def test_a_dataset_is_read_by_config_and_split(datasets):
    card = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("main", "other"))
    put("sums/README.md", f"---\nconfigs:\n{card}---\n")
    for name, rows in {"main/train": ROWS[:2], "main/test": ROWS[2:], "other/train": ROWS[:1]}.items():
        put(f"sums/{name}.parquet", parquet(rows))
    assert pairs("sums:main") == CLEAN[:2]
    assert pairs("sums:main:test") == pairs("sums:main", ("test", "validation")) == CLEAN[2:]
    with pytest.raises(InputError, match=r"Config name is missing(.|\n)*other"):
        pairs("sums::train")


def test_a_saved_dataset_is_read_as_it_was_selected(datasets):
    tools = [[{"name": "f", "parameters": {name: 1}}] for name in "ab"]
    features = datasets.Features({"prompt": datasets.Value("string"), "tools": datasets.List(datasets.Json())})
    whole = datasets.Dataset.from_dict({"prompt": ["a", "b"], "tools": tools}, features)
    datasets.DatasetDict({"train": whole.select([1, 0]), "extra": whole}).save_to_disk("saved")
    assert [example.tools for example in examples("saved")] == tools[::-1]
    assert [example.tools for example in examples("saved::extra")] == tools
    with pytest.raises(InputError, match=r"saved::SPLIT\. It has: train, extra"):
        examples("saved", ("test",))


def test_a_dataset_needs_its_extra_and_a_mistyped_file_does_not(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"owner/sums is no file.*miles-core\[datasets\]"):
        pairs("owner/sums")
    put("data/a.jsonl", LINES)
    for mistyped in ("dta/a.jsonl", "data/a"):
        with pytest.raises(InputError, match="No such file"):
            pairs(mistyped)


def test_miles_data_shows_metadata_and_keeps_a_terminal_safe(miles, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "\x1b[2J\x9b", "label": 1, "level": 2}])
    result = miles("data", "a.jsonl")
    assert result.out == '{"row": 0, "prompt": "\\u001b[2J\\u009b", "label": 1, "metadata": {"level": 2}}\n'
