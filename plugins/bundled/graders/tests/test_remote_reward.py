"""What `remote_rm` sends, and how it tells a server's outage from a reply that breaks it."""

import asyncio
import base64
import io
from pathlib import Path

import pytest
from PIL import Image
from reward_server import reward_server
from runs import episode_of, write_rows

from miles_core import Group, InputError
from miles_core.driver.context import Context

FAILURES = [(500, ""), (502, ""), (504, ""), (403, ""), (302, ""), (None, "")]
FAILURES += [(200, "<html>"), (200, '{"error": "oops"}'), (200, '"high"'), (200, "[" * 5000)]
REFUSALS = [(400, ""), (413, ""), (422, "")]


def short(failure):
    return str(failure)[:30]


@pytest.fixture
def server(monkeypatch):
    with reward_server(monkeypatch) as server:
        yield server


@pytest.fixture
def grade(server, plan_of):
    """It grades the replies in turn, each in a group of its own, and gives their episodes."""

    async def in_turn(rewards, episodes):
        for episode in episodes:
            await rewards.score(Group(0, episode.prompt, [episode]))
        return episodes

    def run(*replies, changes=None):
        rewards = Context(plan_of({"remote_rm.url": server.url} | (changes or {}))).rewards
        return asyncio.run(in_turn(rewards, [episode_of(r) if isinstance(r, str) else r for r in replies]))

    return run


def test_the_answer_is_sent_beside_the_response_with_the_token(server, grade, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "open-sesame-1\n")
    episode = episode_of("Look it up. [tool: 42] It is 7.", 42)
    episode.last_turn = "It is 7."
    grade(episode, changes={"remote_rm.token_variable": "JUDGE_TOKEN"})
    (request,) = server.requests
    assert (request["response"], request["answer"], request["label"]) == (episode.response, "It is 7.", 42)
    assert request["token"] == "Bearer open-sesame-1"


@pytest.mark.parametrize("failure", FAILURES + REFUSALS, ids=short)
def test_a_reply_that_breaks_a_working_server_is_wrong(server, grade, failure):
    server.answer = lambda request: failure if request["response"] == "garbage" else (200, 0.75)
    assert [episode.reward for episode in grade("fine", "garbage", "fine")] == [0.75, 0, 0.75]


@pytest.mark.parametrize("failure", FAILURES + REFUSALS, ids=short)
def test_a_server_that_breaks_for_everyone_gives_no_verdict(server, grade, failure):
    server.answer = lambda request: failure if len(server.requests) > 1 else (200, 0.75)
    assert [episode.reward for episode in grade("fine", "fine too")] == [0.75, None]


def test_before_any_verdict_only_a_refusal_of_the_content_is_wrong(server, grade):
    server.answer = lambda request: (int(request["response"]), "")
    episodes = grade("400", "413", "422", "401", "404", "500")
    assert [episode.reward for episode in episodes] == [0, 0, 0, None, None, None]
    assert "answered 404" in episodes[4].error


@pytest.mark.parametrize("answer", [(429, ""), (503, ""), (200, "null")], ids=short)
def test_a_server_that_is_busy_or_abstains_gives_no_verdict(server, grade, answer):
    server.answer = lambda request: answer if request["response"] == "later" else (200, 0.75)
    assert [episode.reward for episode in grade("fine", "later")] == [0.75, None]


@pytest.mark.parametrize("failed_tries", [1, 2, 3])
def test_a_reply_gets_its_verdict_when_an_outage_ends(server, grade, failed_tries):
    server.answer = lambda request: (500, "") if 1 < len(server.requests) <= 1 + failed_tries else (200, 0.75)
    assert [episode.reward for episode in grade("fine", "fine too")] == [0.75, 0.75]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"remote_rm.token_variable": "pasted-token-1"}, "is not set"),
        ({"remote_rm.token_variable": "TWO_LINES"}, "the token alone"),
        ({"remote_rm.url": "localhost:8000/grade?key=pasted-token-1"}, "must be like"),
        ({"remote_rm.url": "http://127.0.0.1/caf\u00e9?key=pasted-token-1"}, "percent-encoded"),
        ({"remote_rm.url": "http://me:pasted-token-1@127.0.0.1/"}, "--rm-token-variable"),
        ({"remote_rm.url": "http://127.0.0.1/?key=${oc.env:KEY}"}, "only a config file"),
    ],
)
def test_what_could_not_be_sent_is_refused_without_being_shown(plan_of, monkeypatch, changes, problem):
    monkeypatch.setenv("TWO_LINES", "pasted-token-1\nmore")
    with pytest.raises(InputError, match=problem) as refusal:
        plan_of({"remote_rm.url": "http://127.0.0.1/"} | changes)
    assert "pasted-token-1" not in str(refusal.value)


def test_images_are_sent_as_the_model_saw_them(server, miles):
    Image.new("LA", (4, 2), (0, 0)).save("clear.png")
    rows = [{"prompt": "?", "image": "clear.png", "response": "a"}, {"prompt": "?", "response": "b"}]
    assert miles("score", write_rows(Path("rows.jsonl"), rows), "--rm-url", server.url).status == 0
    with_one, without = sorted(server.requests, key=lambda request: request["response"])
    (url,) = with_one["images"]
    sent = Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/png;base64,"))))
    assert sent.getcolors() == [(8, (255, 255, 255))]
    assert "images" not in without
