"""What goes into the page. test_report_page.py shows it in a browser."""

import json
import shutil
import subprocess
import sys

import pytest
from miles_bundled_monitoring.report.spans import response_spans
from reports import make_run, runs_in, sample
from runs import contents

from miles_core.testing.tiny import byte_ids

STEPS = [{"step": step, "rollout/reward_mean": step / 8} for step in (1, 2, 3)]


@pytest.fixture
def report(miles):
    def run(folder, *words):
        result = miles("report", folder, *words)
        assert result.status == 0, result.err
        (described,) = runs_in(folder / "report.html")
        return described

    return run


def curve(run, name):
    return [(first, mean) for first, _, mean, _, _ in run["curves"][name]["points"]]


def first_episode(run):
    return run["episodes"]["steps"][0]["groups"][0]["episodes"][0]


def test_a_real_run_is_shown_as_logged_and_left_as_it_was(train, prompts, report):
    trained = train({"eval_sets.paths": {"sums": str(prompts)}})
    before = contents(trained.folder)
    run = report(trained.folder)
    assert {name: data for name, data in contents(trained.folder).items() if name != "report.html"} == before
    assert curve(run, "train/grad_norm") == [(s["step"], pytest.approx(s["train/grad_norm"])) for s in trained.steps]
    assert curve(run, "eval/sums") == [(row["step"], pytest.approx(row["eval/sums"])) for row in trained.evals]
    shown = [
        (step["step"], group["row"], episode["tokens"])
        for step in run["episodes"]["steps"]
        for group in step["groups"]
        for episode in group["episodes"]
    ]
    assert shown == [(s["step"], str(s["row"]), len(s["response_ids"])) for s in trained.samples]
    assert run["episodes"]["steps"][0]["groups"][0]["prompt"].startswith("<s>What is ")
    assert run["notes"] == []


def test_a_running_job_with_half_a_line_and_a_late_evaluation(tmp_path, model, report):
    late = [{"step": 2, "eval/a": 0.75}, {"step": 0, "eval/a": 0.25}]
    folder = make_run(tmp_path / "run", model, STEPS + late)
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "rollout/reward_mean": 0.')
    (folder / "samples" / ".partial-step-000004.jsonl-1234").write_text("{")
    run = report(folder)
    assert (run["step"], curve(run, "rollout/reward_mean")) == (3, [(1, 0.125), (2, 0.25), (3, 0.375)])
    assert curve(run, "eval/a") == [(0, 0.25), (2, 0.75)]


def test_time_is_counted_once(tmp_path, model, report):
    def seconds(step, /, **phases):
        return {"step": step, **{f"perf/{name}_seconds": value for name, value in phases.items()}}

    metrics = [
        seconds(0, eval=7),
        seconds(1, startup=20, step=19, rollout=10, reward=4, train=5, publish=2, overhead=3),
        seconds(2, step=18, rollout=10, train=5, publish=2),
        seconds(2, eval=100, eval_export=0.5),
    ]
    spent = report(make_run(tmp_path / "run", model, metrics))["seconds"]
    assert spent == {"startup": 20, "rollout": 16, "reward": 4, "train": 10, "publish": 4, "overhead": 4, "eval": 7.5}


def test_a_huge_run_is_bounded_and_keeps_its_ends_and_spikes(tmp_path, model, report):
    metrics = [{"step": step, "train/loss": 99 if step == 777 else 1} for step in range(1, 3001)]
    metrics[5]["train/loss"], metrics[8]["train/loss"] = float("nan"), "tensor(1.)"
    samples = [sample(("a", 1, 0), step=step) for step in range(2, 101)]
    samples += [sample(("<" + "x" * 9000 + ">", 1, 0))]
    samples += [sample(("b", 1, 0), group=group, episode=index) for group in range(6) for index in range(1, 12)]
    run = report(make_run(tmp_path / "run", model, metrics, samples))
    points = run["curves"]["train/loss"]["points"]
    assert len(points) <= 500
    assert (points[0][0], points[-1][1], max(point[4] for point in points)) == (1, 3000, 99)
    assert run["curves"]["train/loss"]["notFinite"] == {"count": 2, "from": 6}
    steps = run["episodes"]["steps"]
    assert (len(steps), steps[0]["step"], steps[-1]["step"], run["episodes"]["stepCount"]) == (20, 1, 100, 100)
    assert [(len(group["episodes"]), group["size"]) for group in steps[0]["groups"]] == [(8, 12), *[(8, 11)] * 3]
    head, gap, tail = first_episode(run)["segments"][0]["spans"]
    assert (head["text"], tail["text"]) == ("<" + "x" * 1499, "x" * 1499 + ">")
    assert gap == {"tokens": 6002, "leftOut": True}


def test_spans_follow_masks_and_versions_and_keep_a_split_character_whole(tmp_path, model, report):
    four = byte_ids("\u56db")
    first = sample(
        (byte_ids("It is ") + four[:2], 1, 0), (four[2:], 1, 1), ("[tool]", 0, 1), ("ok", 1, -1), label=10**20
    )
    second = sample(("more", 1, 1), prompt="Summary.", segment=1)
    run = report(make_run(tmp_path / "run", model, STEPS, [first, second]))
    one, two = first_episode(run)["segments"]
    assert [(span["text"], span["tokens"], span["trained"], span["version"]) for span in one["spans"]] == [
        ("It is ", 8, True, 0),
        ("\u56db", 1, True, 1),
        ("[tool]", 6, False, 1),
        ("ok", 2, True, -1),
    ]
    assert (one["context"], two["context"], two["spans"][0]["text"]) == (None, "<s>Summary.", "more")
    assert run["episodes"]["steps"][0]["groups"][0]["label"] == "100000000000000000000"


def test_a_span_keeps_the_space_that_a_sentencepiece_decoder_would_strip():
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.WordLevel({"\u2581one": 0, "\u2581two": 1, "?": 2}, "?"))
    tokenizer.decoder = decoders.Metaspace()
    row = {"prompt_ids": [2], "response_ids": [0, 1], "loss_mask": [1, 0], "versions": [0, 0]}
    assert [span["text"] for span in response_spans(row, tokenizer, 10)] == [" one", " two"]


def test_without_the_tokenizer_it_says_so_and_takes_another(tmp_path, model, report, miles):
    folder = make_run(tmp_path / "run", "/gone/model", STEPS, [sample(("Yes", 1, 0), ("!", 0, 0))])
    run = report(folder)
    assert "--hf-checkpoint" in run["notes"][0]
    assert first_episode(run)["response"] == "Yes!"
    assert [(s["tokens"], s["trained"]) for s in first_episode(run)["segments"][0]["spans"]] == [(3, True), (1, False)]
    assert report(folder, "--hf-checkpoint", model)["notes"] == []
    assert "no readable tokenizer.json" in miles("report", folder, "--hf-checkpoint", tmp_path).err
    shutil.copytree(model, folder / "hf")
    assert report(folder)["notes"] == []


def test_a_hub_model_is_looked_for_in_the_cache(tmp_path, model, report, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    folder = make_run(tmp_path / "run", "lab/tiny", STEPS, [sample(("Yes", 1, 0))])
    assert report(folder)["notes"]
    cached = tmp_path / "models--lab--tiny"
    shutil.copytree(model, cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    assert first_episode(report(folder))["segments"][0]["spans"][0]["text"] == "Yes"


@pytest.mark.parametrize("settings", [{"reward": {"type": "none"}}, {"loss": {"objective": "sft_loss"}}])
def test_a_run_without_a_reward_shows_none(tmp_path, model, report, settings):
    run = report(make_run(tmp_path / "run", model, [STEPS[0] | {"train/nll": 2}], settings=settings))
    assert (list(run["curves"]), run["hasReward"]) == (["train/nll"], False)


def test_credentials_stay_out_of_the_page(tmp_path, model, report):
    settings = {
        "a": {"options": {"api-key": "hunter2", "token": "hunter2"}, "urls": ["https://me:hunter2@host/x?key=hunter2"]}
    }
    settings |= {"data": {"label_key": "answer"}, "loss": {"per_token": True}}
    shown = report(make_run(tmp_path / "run", model, STEPS, settings=settings))["settings"]
    assert "hunter2" not in (tmp_path / "run" / "report.html").read_text("utf-8")
    assert json.loads(shown["a.urls"]) == ["https://(hidden)@host/x?(hidden)"]
    assert (shown["data.label_key"], shown["loss.per_token"]) == ('"answer"', "true")


def test_metrics_alone_will_do_as_an_editor_saves_them(tmp_path, report):
    (tmp_path / "metrics.jsonl").write_bytes(b'\xef\xbb\xbf{"step": 1, "x": 2}\r\n\r\n{"step": 2, "x": 3}')
    run = report(tmp_path)
    assert curve(run, "x") == [(1, 2), (2, 3)]
    assert "config.yaml cannot be read" in run["notes"][0]


def test_a_file_with_no_line_feed_is_not_taken_for_half_a_line(tmp_path, miles):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\r{"step": 2}\r')
    assert "line 1: it is not JSON" in miles("report", tmp_path).err


def test_several_runs_get_names_that_differ(tmp_path, model, miles):
    for name in ("a/run", "b/run"):
        make_run(tmp_path / name, model, STEPS)
    assert miles("report", "a/run", "b/run/metrics.jsonl", "a/run/").status == 0
    assert [run["name"] for run in runs_in(tmp_path / "report.html")] == ["a/run", "b/run"]
    assert miles("report", "b/run", "--report-output", "new/b.html").status == 0
    assert [run["name"] for run in runs_in(tmp_path / "new" / "b.html")] == ["run"]


@pytest.mark.parametrize(
    ("file", "line", "words", "message"),
    [
        (None, "", [], "takes RUN_DIR..."),
        (None, "", ["nowhere"], "nowhere is not a folder"),
        (None, "", ["."], "holds no metrics.jsonl. Did you mean"),
        (None, "", ["run", "--report-output", "run/metrics.jsonl"], "ends in .html"),
        (None, "", ["run", "--report-output", "run/config.yaml/a.html"], "Cannot write"),
        ("metrics.jsonl", '{"step": 4,', ["run"], "metrics.jsonl, line 4: it is not JSON"),
        ("metrics.jsonl", "[4]", ["run"], "line 4: it is not an object"),
        ("samples/step-000001.jsonl", '{"step": 1}', ["run"], "line 2: it is not a sample: it has no 'group'"),
        ("samples/step-000001.jsonl", json.dumps(sample(("a", 1, 0), versions=[])), ["run"], "differ in length"),
    ],
)
def test_bad_input_is_named_and_nothing_changes(tmp_path, model, miles, file, line, words, message):
    folder = make_run(tmp_path / "run", model, STEPS, [sample(("a", 1, 0))])
    if file:
        with (folder / file).open("a") as stream:
            stream.write(line + "\n")
    before = contents(tmp_path)
    result = miles("report", *words)
    assert (result.status, contents(tmp_path)) == (2, before)
    assert message in result.err


def test_it_needs_neither_torch_nor_transformers(tmp_path, model):
    make_run(tmp_path / "run", model, STEPS, [sample(("a", 1, 0))])
    script = "import sys; sys.modules.update(torch=None, transformers=None); import miles_core.__main__"
    subprocess.run([sys.executable, "-c", script, "report", "run"], check=True)
    assert first_episode(*runs_in(tmp_path / "run" / "report.html"))["segments"][0]["spans"][0]["text"] == "a"
