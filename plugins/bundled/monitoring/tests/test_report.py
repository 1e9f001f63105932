"""What goes into the page. test_report_page.py shows it in a browser."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial
from itertools import accumulate

import pytest
from loguru import logger
from miles_bundled_monitoring.report.spans import Tokens
from reports import first_episode, first_group, make_run, reported, rows_of, runs_in, sample
from runs import contents, plugin, write_rows

from miles_core import MilesError, StepFinished
from miles_core.testing.tiny import byte_ids

STEPS = [{"step": step, "rollout/reward_mean": step / 8} for step in (1, 2, 3)]


@pytest.fixture
def report(miles):
    return partial(reported, miles)


def curve(run, name):
    return list(zip(accumulate(run["curves"][name]["strides"]), run["curves"][name]["values"], strict=True))


def test_a_real_run_is_shown_as_logged_and_left_as_it_was(train, prompts, report):
    trained = train({"eval_sets.paths": {"sums": str(prompts)}})
    before = contents(trained.folder)
    run = report(trained.folder)
    assert {name: data for name, data in contents(trained.folder).items() if name != "report.html"} == before
    assert curve(run, "train/grad_norm") == [(s["step"], pytest.approx(s["train/grad_norm"])) for s in trained.steps]
    assert curve(run, "eval/sums") == [(row["step"], pytest.approx(row["eval/sums"])) for row in trained.evals]
    shown = [
        (step["step"], group["row"], episode["tokens"])
        for step in run["episodes"][0]["steps"]
        for group in step["groups"]
        for episode in group["episodes"]
    ]
    assert shown == [(s["step"], str(s["row"]), len(s["response_ids"])) for s in trained.samples]
    assert first_group(run)["prompt"][0].startswith("<s>What is ")
    assert (run["notes"], run["providers"]["schedule"], run["episodes"][1]["set"]) == ([], "sync", "sums")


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


def test_every_step_keeps_its_value_until_a_run_has_too_many(tmp_path, model, report, monkeypatch):
    losses = [99 if step == 777 else 1 / 3 for step in range(1, 3001)]
    losses[5], losses[8] = float("nan"), "tensor(1.)"
    folder = make_run(tmp_path / "run", model, rows_of(train__loss=losses, tokens=[12345678901]))
    run = report(folder)
    assert curve(run, "train/loss")[4:7] == [(5, 0.333333333), (6, None), (7, 0.333333333)]
    assert (len(curve(run, "train/loss")), curve(run, "tokens")) == (3000, [(1, 12345678901)])
    monkeypatch.setattr("miles_bundled_monitoring.report.curves.MOST_VALUES", 2400)
    thinned = report(folder)["curves"]["train/loss"]
    assert (len(thinned["values"]), thinned["strides"][0], thinned["ends"][-1]) == (300, 1, 3000)
    assert (thinned["highs"][77], thinned["values"][77]) == (99, pytest.approx(10.2))
    assert thinned["notFinite"] == {"count": 2, "from": 6}


def test_few_steps_and_episodes_are_kept_but_always_the_best_and_the_worst(tmp_path, model, report):
    rewards = {(5, 10): 7, (4, 9): -3, (0, 11): 0.25}
    samples = [sample(("<" + "x" * 9000 + ">", 1, 0)), *(sample(("a", 1, 0), step=step) for step in range(2, 104))]
    places = [(group, index) for group in range(6) for index in range(1, 12)]
    samples += [sample(("b", 1, 0), group=g, episode=i, reward=rewards.get((g, i), 0.5)) for g, i in places]
    metrics = rows_of(rollout__reward_mean=[{37: -1, 58: 2}.get(step, 0) for step in range(1, 104)])
    run = report(make_run(tmp_path / "run", model, metrics, samples))
    (source,) = run["episodes"]
    assert [own["step"] for own in source["steps"]] == sorted([1, *range(5, 101, 5), 103, 37, 58])
    step = source["steps"][0]
    assert (source["stepCount"], step["groupCount"], step["episodeCount"]) == (103, 6, 67)
    sizes = [(group["row"], len(group["episodes"]), group["size"]) for group in step["groups"]]
    assert sizes == [("0", 8, 12), ("1", 8, 11), ("4", 8, 11), ("5", 8, 11)]
    odd = [(own["reward"], own["rank"]) for g in step["groups"] for own in g["episodes"] if own["reward"] != "0.5"]
    assert odd == [("0.25", None), ("-3", "worst"), ("7", "best")]
    head, gap, tail = first_episode(run)["segments"][0]["spans"]
    assert (head["parts"], tail["parts"]) == (["<" + "x" * 1499], ["x" * 1499 + ">"])
    assert gap == {"tokens": 6002, "leftOut": True}


def test_each_evaluation_set_keeps_its_best_its_worst_and_a_failure(tmp_path, model, report):
    def line(name, row, reward):
        result = {"reward": reward, "reward_terms": {}, "status": "completed", "tokens": 3, "label": None}
        return {"step": 0, "dataset": name, "row": row, "episode": 0, "prompt": "?", "response": "!", **result}

    (evals := make_run(tmp_path / "run", model) / "evals").mkdir()
    lines = [line("a", row, {30: 2, 31: -1, 32: None}.get(row, 0.5)) for row in range(40)] + [line("b", 0, 9)]
    write_rows(evals / "step-000000.jsonl", lines)
    one, two = (source["steps"][0] for source in report(tmp_path / "run")["episodes"])
    assert [int(group["row"]) for group in one["groups"]] == [*range(13), 30, 31, 32]
    assert (one["episodeCount"], two["episodeCount"], two["groups"][0]["episodes"][0]["rank"]) == (40, 1, None)
    write_rows(evals / "step-000000.jsonl", [lines[0], lines[1] | {"tokens": "many"}, lines[2]])
    with pytest.raises(AssertionError, match="line 2: it is not an episode"):
        report(tmp_path / "run")


def test_a_long_conversation_loses_its_middle_and_a_group_shares_its_opening(tmp_path, model, report):
    def chat(question, length):
        replies = [{"role": "assistant", "content": f"{turn:<400}"} for turn in range(length)]
        return [{"role": "user", "content": question}, *replies]

    chats = [chat("Why?", 50), chat("How?", 1)]
    samples = [sample(("a", 1, 0), episode=index, messages=own) for index, own in enumerate(chats)]
    group = first_group(report(make_run(tmp_path / "run", model, STEPS, samples)))
    long, other = (episode["turns"] for episode in group["episodes"])
    assert (group["opening"][0]["parts"], other[0]["parts"]) == (["Why?"], ["How?"])
    assert [own.get("leftOut") or own["parts"][0][:2] for own in long[19:22]] == ["19", 10, "30"]
    assert "100 characters left out" in long[0]["parts"][0]


def test_a_run_keeps_its_warnings_and_a_resume_drops_those_of_undone_steps(train, report, tmp_path):
    def observe(event):
        if isinstance(event, StepFinished):
            logger.warning("Odd at {} on https://me:hunter2@host.invalid/", event.step)
        if isinstance(event, StepFinished) and event.step == 2:
            logger.warning("Undone.")

    def refuse(group):
        raise RuntimeError("Broken filter.")

    def said(run):
        shown = report(run)["warnings"]["shown"]
        return [(own["step"], own["count"], own["message"]) for own in shown if own["step"]]

    folder = train({"run.save_interval": 1}, plugin("observer", observe)).folder
    odd = "Odd at 1 on https://(hidden)@host.invalid/"
    assert said(folder) == [(1, 2, odd), (2, 1, "Undone.")]
    with (folder / "warnings.jsonl").open("a") as log:
        log.write('{"step": 2, "mess')
    assert said(folder)[2:] == [(2, 1, "A line of warnings.jsonl cannot be read.")]
    with pytest.raises(MilesError):
        train({"run.load": folder, "run.step": 1, "run.save": tmp_path / "branch"}, plugin("filter", refuse))
    first, *_, last = said(tmp_path / "branch")
    assert (first, last[0]) == ((1, 1, odd), 1)
    assert re.match(r"The run failed: .*Broken filter", last[2])
    assert "Undone." not in (tmp_path / "branch" / "warnings.jsonl").read_text()


def test_spans_follow_masks_and_versions_and_keep_a_split_character_whole(tmp_path, model, report):
    four = byte_ids("\u56db")
    first = sample(
        (byte_ids("It is ") + four[:2], 1, 0), (four[2:], 1, 1), ("[tool]", 0, 1), ("ok", 1, -1), label=10**20
    )
    second = sample(("more", 1, 1), prompt="Summary.", segment=1)
    run = report(make_run(tmp_path / "run", model, STEPS, [first, second]))
    one, two = first_episode(run)["segments"]
    assert [(*span["parts"], span["tokens"], span["trained"], span["version"]) for span in one["spans"]] == [
        ("It is ", 8, True, 0),
        ("\u56db", 1, True, 1),
        ("[tool]", 6, False, 1),
        ("ok", 2, True, -1),
    ]
    assert (one["context"], two["context"], two["spans"][0]["parts"]) == ([], ["<s>Summary."], ["more"])
    assert first_group(run)["label"] == "100000000000000000000"


def test_a_span_keeps_the_space_that_a_sentencepiece_decoder_would_strip():
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.WordLevel({"\u2581one": 0, "\u2581two": 1, "?": 2}, "?"))
    tokenizer.decoder = decoders.Metaspace()
    row = {"prompt_ids": [2], "response_ids": [0, 1], "loss_mask": [1, 0], "versions": [0, 0]}
    assert [span["parts"] for span in Tokens(row, tokenizer, None).response(10)] == [[" one"], [" two"]]


def test_without_the_tokenizer_it_says_so_and_takes_another(tmp_path, model, report, miles):
    folder = make_run(tmp_path / "run", "/gone/model", STEPS, [sample(("Yes", 1, 0), ("!", 0, 0))])
    run = report(folder)
    assert "--hf-checkpoint" in run["notes"][0]
    assert first_episode(run)["response"] == ["Yes!"]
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
    assert first_episode(report(folder))["segments"][0]["spans"][0]["parts"] == ["Yes"]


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
    assert first_episode(*runs_in(tmp_path / "run" / "report.html"))["segments"][0]["spans"][0]["parts"] == ["a"]
