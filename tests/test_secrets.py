"""No credential reaches what a run writes or shows, and a resume gets it again or says so."""

import json
import traceback
from pathlib import Path

import pytest
import yaml
from loguru import logger
from miles_bundled_monitoring.run_files import shareable_settings
from reward_server import reward_server
from runs import as_words, contents, plugin

from miles_core import InputError, MilesError
from miles_core.driver import api
from miles_core.driver.context import Context
from miles_core.types import redaction

KEY = "k3y-0f-the-judge"


@pytest.fixture(autouse=True)
def _forgotten_afterwards(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})


@pytest.fixture
def server(monkeypatch):
    """It fails for the first row, and echoes what it was sent just where a message cuts its answer off."""

    def answer(request):
        echo = f"{'.' * 190}{KEY} {request['path']}"
        return (503, echo) if request["label"] == 0 else (200, len(request["response"]) / 4)

    with reward_server(monkeypatch) as server:
        server.answer = answer
        yield server


def leaks(folder, *texts):
    written = {name: content.decode(errors="replace") for name, content in contents(folder).items()}
    return [name for name, text in (written | dict(enumerate(texts))).items() if KEY[:8] in text]


@pytest.mark.parametrize("way", ["typed", "interpolated", "token"])
def test_a_key_is_sent_and_never_kept(miles, server, settings, tmp_path, monkeypatch, way):
    monkeypatch.setenv("JUDGE", KEY)
    Path("run.yaml").write_text(f"remote_rm:\n  url: {server.url}?v=2&api_key=${{oc.env:JUDGE}}")
    words = {
        "typed": ["--rm-url", f"{server.url}?v=2&api_key={KEY}"],
        "interpolated": ["run.yaml"],
        "token": ["--rm-url", server.url, "--rm-token-variable", "JUDGE"],
    }[way]
    changes = {"reward.type": None, "train.steps": 1, "run.save": "run", "dump.path": "run/dump-{rollout_id}.jsonl"}
    changes["eval_sets.paths"] = {"sums": settings["data.path"]}
    given = [*words, *as_words(settings | changes), "--n-samples-per-prompt", 2]
    results = [miles("train", *given, "--dry-run"), miles("train", *given), miles("report", "run")]
    assert "503" in (tmp_path / "run/dropped.jsonl").read_text()

    server.requests.clear()
    if way == "typed":
        refused = miles("train", "--load", "run", "--num-rollout", 2)
        assert (refused.status, server.requests) == (2, [])
        assert "--rm-url (remote_rm.url)" in refused.err
        assert "Give it again" in refused.err
    results.append(miles("train", "--load", "run", "--num-rollout", 2, *(words if way == "typed" else [])))
    assert [result.status for result in results] == [0] * 4, results[-1].err
    sent = ("/grade", f"Bearer {KEY}") if way == "token" else (f"/grade?v=2&api_key={KEY}", None)
    assert {(request["path"], request["token"]) for request in server.requests} == {sent}
    assert leaks(tmp_path / "run", *(result.out + result.err for result in results)) == []


def test_python_gets_no_key_in_its_log_or_its_traceback(train, tmp_path):
    url = f"http://me:{KEY}@judge.invalid/score"

    def reward(episode):
        raise ValueError(f"cannot reach {url} with {KEY}")

    lines = []
    handler = logger.add(lines.append, diagnose=True)
    try:
        with pytest.raises(MilesError) as failure:
            train({"data.chat_template_kwargs": {"source": url}}, plugin("reward", reward))
    finally:
        logger.remove(handler)
    shown = ["".join(lines), "".join(traceback.format_exception(failure.value))]
    assert all("in reward" in text and "judge.invalid" in text for text in shown)
    assert leaks(tmp_path, *shown) == []


def test_functions_get_the_real_values(plan_of):
    url = f"http://127.0.0.1/?key={KEY}"
    assert Context(plan_of({"remote_rm.url": url})).flags["--rm-url"] == url


@pytest.mark.parametrize(
    "words",
    [
        f"--rm-url http://h/ http://h/?key={KEY}",
        f"--lr http://h/?{KEY}",
        f"--plugin sglang --sglang-urls http://h:1/?key={KEY}",
        f"--plugin sglang --sglang-api-key {KEY}",
        f"--hf-checkpoint https://me:{KEY}@h/model",
        f"""--apply-chat-template-kwargs {{"a":[{{"password":"{KEY}"}}],"HF_TOKEN":"{KEY}"}}""",
    ],
)
def test_no_setting_shows_one(miles, words):
    result = miles("train", "quickstart", *words.split(), "--dry-run")
    assert KEY not in result.out + result.err


def test_ordinary_words_of_a_query_stay_legible_elsewhere(plan_of):
    redact = plan_of({"remote_rm.url": f"http://h/?v=1&task=reward&code={KEY}%21"}).config.redact
    assert redact(f"1 reward for {KEY}!") == "1 reward for (hidden)"
    assert redact("at 'http://u@h/a?v=1&b'.") == "at 'http://(hidden)@h/a?v=(hidden)&(hidden)'."


FROM_THE_ENVIRONMENT = r"""
model: {path: '${oc.env:NAME}'}
data:
  path: ${oc.env:NAME}.jsonl
  chat_template_kwargs: {a: [{b: '\${x}\\${model.path}'}], c: '${oc.env:UNSET,${train.steps}}'}
rollout: {stop: [a, '${model.path}!']}
run: {seed: '${oc.env:NUMBER}'}
optim: {lr: '${oc.decode:${oc.env:NUMBER}}'}
reward: {type: math}
train: {steps: 3}
"""


def test_what_comes_from_the_environment_is_saved_unresolved_and_read_again(miles, tmp_path, monkeypatch):
    def plan(path, name, number):
        monkeypatch.setenv("NAME", name)
        monkeypatch.setenv("NUMBER", number)
        (tmp_path / f"own/{name}.jsonl").touch()
        return api._plan(path, None, (), api.TRAIN_SLOTS)

    (tmp_path / "own").mkdir()
    Path("own/run.yaml").write_text(FROM_THE_ENVIRONMENT)
    first = plan("own/run.yaml", KEY, "7")
    Path("saved.yaml").write_text(first.to_yaml())
    assert KEY not in first.to_yaml() + json.dumps(first.values)
    assert yaml.safe_load(first.to_yaml())["run"]["seed"] == "${oc.env:NUMBER}"
    assert first.values["run.seed"] == 7
    again = plan("saved.yaml", "other", "8").config
    assert again == plan("own/run.yaml", "other", "8").config
    assert (again.rollout.stop, again.optim.lr) == (("a", "other!"), 8)
    assert again.sections["data"].chat_template_kwargs == {"a": [{"b": "${x}\\other"}], "c": "3"}
    monkeypatch.delenv("NAME")
    assert "variable NAME, which is not set" in miles("train", "saved.yaml", "--dry-run").err


@pytest.mark.parametrize(
    "url",
    [
        f"${{oc.env:BASE}}/score?code={KEY}",
        f"http://h/?api_key={KEY}&base=${{oc.env:BASE}}",
        f"${{oc.env:UNSET,'http://h/?code={KEY}'}}",
    ],
)
def test_a_literal_key_beside_an_interpolation_is_hidden_too(miles, settings, monkeypatch, url):
    monkeypatch.setenv("BASE", "http://h")
    Path("run.yaml").write_text(yaml.safe_dump({"remote_rm": {"url": url}}))
    saved = miles("train", "run.yaml", *as_words(settings), "reward.type=null", "--dry-run").out
    assert KEY not in saved
    Path("saved.yaml").write_text(saved)
    assert "Give it again" in miles("train", "saved.yaml", "--dry-run").err


def test_a_report_shows_no_key_of_an_older_or_a_damaged_config(tmp_path):
    (tmp_path / "config.yaml").write_text(f"a: [{{url: 'http://h?key={KEY}'}}]")
    assert KEY not in str(shareable_settings(tmp_path))
    for damaged in (f"url: {KEY}: b", "a: &a [1]\nb: *a"):
        (tmp_path / "config.yaml").write_text(damaged)
        with pytest.raises(InputError) as refusal:
            shareable_settings(tmp_path)
        assert KEY not in str(refusal.value)
