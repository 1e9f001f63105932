"""The endpoint's three APIs as they are on the wire, on a real chat with scripted replies."""

import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp
import pytest
from miles_bundled_chat import Chats
from miles_plugin_openenv.endpoint import Endpoint
from playing import new_episode, policy_saying, transcript

from miles_core.testing.bench import Bench

pytestmark = pytest.mark.xdist_group("openenv_endpoint")
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
HI = [{"role": "user", "content": "Hi"}]
CHAT, RESPONSES, MESSAGES = "/chat/completions", "/responses", "/messages"
HELLO = {CHAT: {"messages": HI}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HI, "max_tokens": 999}}
FUNCTION = {"type": "function", "name": "add", "parameters": SCHEMA}
each_api = pytest.mark.parametrize("path", HELLO)


def call(name="add", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Wire:
    """It sends raw requests, and keeps what the endpoint then asks of the chat."""

    def __init__(self, chat, episode):
        self.chat, self.episode, self.asked = chat, episode, []

    def count(self, messages, tools):
        return self.chat.count(messages, tools)

    async def reply(self, messages, tools, max_tokens, stop):
        self.asked.append({"messages": messages, "tools": tools})
        return await self.chat.reply(messages, tools, max_tokens, stop)

    async def send(self, path, body=None, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.endpoint.api_key}"} if headers is None else headers
        method = "GET" if body is None and not options else "POST"
        url = self.endpoint.base_url + path
        async with aiohttp.request(method, url, json=body, headers=headers, **options) as response:
            return response.status, await response.json()

    async def ask(self, path, **body):
        status, answer = await self.send(path, HELLO.get(path, {}) | body)
        assert status == 200, answer
        return answer


@pytest.fixture(scope="module")
def serving():
    chats = Chats(Bench().context)

    @asynccontextmanager
    async def serve(replies, context=1 << 20):
        episode = new_episode()
        wire = Wire(chats.start(episode, policy_saying(replies, context)), episode)
        wire.endpoint = Endpoint(wire)
        async with wire.endpoint.serving():
            yield wire

    return serve


@pytest.fixture
def talk(serving):
    """Run the async function that it decorates against an endpoint whose model gives these replies."""

    def with_replies(*replies, **options):
        async def main(script):
            async with serving(replies or ["Hello"], **options) as wire:
                await script(wire)

        return lambda script: asyncio.run(main(script))

    return with_replies


@each_api
def test_either_header_may_hold_the_token(talk, path):
    @talk()
    async def _(wire):
        key = wire.endpoint.api_key
        for headers in ({}, {"x-api-key": "wrong"}, {"Authorization": key}, {"x-api-key": f"Bearer {key}"}):
            status, answer = await wire.send(path, HELLO[path], headers)
            kind = "authentication_error" if path == MESSAGES else "invalid_request_error"
            assert (status, answer["error"]["type"]) == (401, kind)
        assert not wire.asked
        assert (await wire.send(path, HELLO[path], {"x-api-key": key, "Authorization": "Bearer other"}))[0] == 200


def test_an_unknown_path_is_told_what_is_served_and_is_no_refusal(talk):
    @talk()
    async def _(wire):
        status, answer = await wire.send("/embeddings", {})
        assert (status, answer["error"]["code"]) == (404, "unknown_url")
        assert "not serve POST /v1/embeddings. It serves POST /v1/chat/completions," in answer["error"]["message"]
        status, answer = await wire.send(MESSAGES)
        assert (status, answer["type"], answer["error"]["type"]) == (404, "error", "not_found_error")
        assert wire.endpoint.refusal is None


AUDIO = [{"role": "user", "content": [{"type": "audio"}]}]


@pytest.mark.parametrize(
    ("path", "cases"),
    {
        CHAT: [
            ({"logprobs": True}, "logprobs=True is not supported"),
            ({"messages": [*HI, {"content": "?"}]}, "messages[1]: role is missing"),
            ({"messages": [{"role": "human", "content": "Hi"}]}, "messages[0]: role must be one of"),
            ({"guided_choice": ["yes", "no"]}, "guided_choice=['yes', 'no'] is not supported"),
            ({"continue_final_message": True}, "continue_final_message=True is not supported"),
            ({"messages": [{"role": "tool", "tool_call_id": ["c"]}]}, "messages[0]: tool_call_id must be a text"),
            ({"messages": [{"role": "assistant", "tool_calls": [{"id": {}}]}]}, "tool_calls[0]: id must be a text"),
            ({"messages": ["Hi"]}, "messages[0] must be an object"),
            ({"messages": AUDIO}, "messages[0]: content of type 'audio'"),
            ({"tools": [FUNCTION]}, "tools[0]: function is missing"),
            ({"stop": [""]}, "stop must hold texts"),
            ({"stream": True, "stream_options": True}, "stream_options must be an object"),
        ],
        RESPONSES: [
            ({"tool_choice": "required"}, "tool_choice='required' is not supported"),
            ({"text": {"format": {"type": "json_schema"}}}, "text.format.type='json_schema' is not supported"),
            ({"include": ["message.output_text.logprobs"]}, "logprobs' is not supported"),
            ({"background": True}, "background is not supported"),
            ({"conversation": "c"}, "use previous_response_id"),
            ({"previous_response_id": "r"}, "previous_response_id='r' names no response"),
            ({"input": []}, "and not empty"),
            ({"input": AUDIO}, "input[0]: content of type 'audio'"),
            ({"input": [{"id": "m"}]}, "input[0]: id='m' names no item"),
            ({"input": [*HI, {"type": "computer_call"}]}, "input[1]: an item of type 'computer_call'"),
            ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0]: call_id is missing"),
            ({"input": [{"type": "function_call_output", "call_id": "c"}]}, "'c' follows no tool call"),
            ({"tools": [{"type": "code_interpreter"}]}, "tools[0]: a tool of type 'code_interpreter'"),
            ({"tools": [FUNCTION, FUNCTION]}, "tools[1]: two tools are called add"),
            ({"max_output_tokens": 0}, "max_output_tokens must be a whole number"),
            ({"store": "no"}, "store must be true or false"),
        ],
        MESSAGES: [
            ({"tool_choice": {"type": "any"}}, "tool_choice.type='any' is not supported"),
            ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format="),
            ({"thread": {"type": "fork"}}, "thread.type must be create or continue"),
            ({"thread": {"type": "continue", "previous_message_id": "m"}}, "previous_message_id='m' names no"),
            ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
            ({"messages": [*HI, {"role": "assistant", "content": "{"}]}, "cannot be prefilled"),
            ({"messages": [{"role": "tool", "content": "3"}]}, "messages[0]: role must be one of"),
            ({"messages": AUDIO}, "messages[0]: content of type 'audio'"),
            ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]: a tool of type 'bash_20250124'"),
            ({"tools": [{"name": "add"}]}, "tools[0]: input_schema is missing"),
        ],
    }.items(),
    ids=list(HELLO),
)
def test_a_bad_request_is_refused_with_its_cause_before_anything_is_sampled(talk, path, cases):
    @talk()
    async def _(wire):
        requests = [({"body": HELLO[path] | body}, cause) for body, cause in cases]
        for request, cause in [*requests, ({"data": "{"}, "is not JSON"), ({"body": []}, "must be a JSON object")]:
            status, answer = await wire.send(path, **request)
            assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), cause
            assert cause in answer["error"]["message"]
            assert cause in wire.endpoint.refusal
        assert not wire.asked
        await wire.ask(path)
        assert wire.endpoint.refusal is None


def test_a_body_that_cannot_be_unpacked_is_no_outage(talk):
    @talk()
    async def _(wire):
        headers = {"x-api-key": wire.endpoint.api_key, "Content-Encoding": "gzip"}
        assert (await wire.send(CHAT, HELLO[CHAT], headers))[0] == 400
        assert not wire.endpoint.failure.done()


@each_api
def test_the_engines_failure_is_kept_and_is_a_server_error(talk, path):
    @talk(None)
    async def _(wire):
        status, answer = await wire.send(path, HELLO[path])
        assert (status, answer["error"]["type"]) == (500, "api_error" if path == MESSAGES else "server_error")
        assert "scripted engine" in str(wire.endpoint.failure.result())


def test_a_reply_that_is_cut_off_says_so(talk):
    @talk()
    async def _(wire):
        response = await wire.ask(RESPONSES, max_output_tokens=2)
        assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        assert response["output"][0]["content"][0]["text"] == "He"
        message = await wire.ask(MESSAGES, max_tokens=3)
        assert (message["stop_reason"], message["content"]) == ("max_tokens", [{"type": "text", "text": "Hel"}])
        assert wire.endpoint.cap == "cut_off"


def test_a_stop_sequence_ends_a_message(talk):
    @talk()
    async def _(wire):
        answer = await wire.ask(MESSAGES, stop_sequences=["ll"])
        assert answer["content"] == [{"type": "text", "text": "He"}]
        assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "ll")


@pytest.mark.parametrize(
    ("path", "none", "tool"),
    [(RESPONSES, "none", FUNCTION), (MESSAGES, {"type": "none"}, {"name": "add", "input_schema": SCHEMA})],
)
def test_a_request_without_tools_gets_the_rows_and_one_that_chooses_none_gets_none(talk, path, none, tool):
    @talk()
    async def _(wire):
        await wire.ask(path)
        await wire.ask(path, tools=[tool], tool_choice=none)
        assert [asked["tools"] for asked in wire.asked] == [None, []]


@pytest.mark.parametrize(("path", "key"), [(CHAT, "messages"), (RESPONSES, "input")])
def test_the_template_gets_one_system_message_at_the_start(talk, path, key):
    @talk()
    async def _(wire):
        parts = [{"type": "text", "text": text} for text in ("Be", "brief.")]
        opening = [{"role": "system", "content": "Code."}, {"role": "developer", "content": parts}, *HI]
        await wire.ask(path, **{key: opening})
        later = [{"role": "assistant", "content": "Hello"}, {"role": "system", "content": "Hurry."}, *HI]
        await wire.ask(path, **{key: opening + later})
        first = "<s>[system]Code.\n\nBe\nbrief.[user]Hi[assistant]Hello</s>"
        assert transcript(wire.episode) == [first + "[user]Hurry.\n\nHi[assistant]Hello</s>"]


def test_counting_tokens_samples_nothing(talk):
    @talk()
    async def _(wire):
        for path, key in (("/messages/count_tokens?beta=true", "messages"), ("/responses/input_tokens", "input")):
            short, long = [await wire.ask(path, **{key: [{"role": "user", "content": "x" * n}]}) for n in (4, 404)]
            assert long["input_tokens"] - short["input_tokens"] == 400
            assert (await wire.send(path, {}))[0] == 400
        assert (wire.asked, wire.endpoint.refusal) == ([], None)


def test_a_stored_response_can_be_fetched_continued_and_referred_to(talk):
    @talk("One", "Two", "Three")
    async def _(wire):
        first = await wire.ask(RESPONSES, instructions="Old.")
        assert await wire.send(f"/responses/{first['id']}") == (200, first)
        second = await wire.ask(RESPONSES, input="More", previous_response_id=first["id"], store=False)
        assert (await wire.send(f"/responses/{second['id']}"))[0] == 404
        assert (await wire.send(RESPONSES, {"input": "?", "previous_response_id": second["id"]}))[0] == 400
        reference = {"type": "item_reference", "id": first["output"][0]["id"]}
        await wire.ask(RESPONSES, input=[*HI, reference, {"role": "user", "content": "More"}])
        # Instructions hold for their own request alone.
        expected = [*HI, {"role": "assistant", "content": "One"}, {"role": "user", "content": "More"}]
        assert [asked["messages"] for asked in wire.asked[1:]] == [expected] * 2


def test_a_thread_keeps_its_system_prompt_tools_and_messages(talk):
    @talk("One", "Two")
    async def _(wire):
        tools = [{"name": "add", "input_schema": SCHEMA}]
        first = await wire.ask(MESSAGES, thread={"type": "create"}, system="Be brief.", tools=tools)
        thread = {"type": "continue", "previous_message_id": first["id"]}
        await wire.ask(MESSAGES, thread=thread)
        opening, later = wire.asked
        assert later == opening | {"messages": [*opening["messages"], {"role": "assistant", "content": "One"}, *HI]}
        _, answer = await wire.send(MESSAGES, HELLO[MESSAGES] | {"thread": thread, "system": "Other."})
        assert "cannot change within a thread" in answer["error"]["message"]


def result_of(item, output="3"):
    return {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": output}


def test_results_between_the_calls_of_a_response_leave_it_one_turn(talk):
    @talk("<think>Hm</think>Well." + call(a=1) + call(a=2), call(a=3), "Done")
    async def _(wire):
        items = [*HI]
        for _ in range(3):
            for item in (await wire.ask(RESPONSES, input=items, tools=[FUNCTION]))["output"]:
                items += [item, result_of(item)] if "call_id" in item else [item]
        messages = wire.asked[-1]["messages"]
        assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool", "assistant", "tool"]
        assert (messages[1]["reasoning_content"], messages[1]["content"]) == ("Hm", "Well.")
        assert len(wire.episode.segments) == 1


def test_two_responses_in_a_row_stay_two_turns(talk):
    @talk()
    async def _(wire):
        thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
        one, two = ({"role": "assistant", "content": text} for text in ("One", "Two"))
        await wire.ask(RESPONSES, input=[*HI, one, thought, two, *HI])
        assert wire.asked[0]["messages"] == [*HI, one, two | {"reasoning_content": "Hm"}, *HI]


def test_requests_in_the_manner_of_codex(talk):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: /./"}}
    options = {
        "instructions": "Code.",
        "tools": [patch, {"type": "namespace", "name": "maths", "tools": [FUNCTION]}, {"type": "web_search"}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
        "prompt_cache_key": "k",
    }

    @talk(call("patch", input="+é\n") + call("maths__add", a=1) + call("patch", diff="x"), "Done")
    async def _(wire):
        items = [said("developer", "No network."), said("user", "In /app."), said("user", "Fix it.")]
        custom, named, mistaken = calls = (await wire.ask(RESPONSES, input=items, **options))["output"]
        assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", "+é\n")
        assert (named["namespace"], named["name"], named["arguments"]) == ("maths", "add", '{"a": 1}')
        assert (mistaken["type"], mistaken["arguments"]) == ("function_call", '{"diff": "x"}')
        results = [result_of(item, [{"type": "input_text", "text": "ok"}]) for item in calls]
        await wire.ask(RESPONSES, input=[*items, *calls, *results, said("developer", "Hurry.")], **options)
        functions = [tool["function"] for tool in wire.asked[0]["tools"]]
        assert [function["name"] for function in functions] == ["patch", "maths__add"]
        assert "a: /./" in functions[0]["description"]
        (text,) = transcript(wire.episode)
        assert "[system]Code.\n\nNo network.[user]In /app.\n\nFix it.[assistant]" in text
        assert text.endswith("[tool]ok[tool]ok[tool]ok[user]Hurry.[assistant]Done</s>")


def test_requests_in_the_manner_of_claude_code(talk):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    @talk("<think>Hm</think>" + call(a=1) + call(a=2), "Done")
    async def _(wire):
        async def ask(*messages):
            return await wire.ask(
                "/v1/messages?beta=true",
                messages=messages,
                system=[text(f"x-anthropic-billing-header: cch={len(messages)};"), text("Code."), text("Be brief.")],
                tools=[{"name": "add", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}],
                thinking={"type": "adaptive"},
                output_config={"effort": "high"},
                context_management={"edits": []},
                metadata={"user_id": "u"},
                max_tokens=32000,
                temperature=1,
            )

        _, one, two = blocks = (await ask({"role": "user", "content": [text("Hi")]}))["content"]
        results = [
            {"type": "tool_result", "tool_use_id": one["id"], "content": [text("3")]},
            {"type": "tool_result", "tool_use_id": two["id"], "content": "No.", "is_error": True},
        ]
        await ask(*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": [*results, text("Go.")]})
        assert [tool["function"]["name"] for tool in wire.asked[0]["tools"]] == ["add"]
        turn, *later = wire.asked[1]["messages"][2:]
        assert turn["reasoning_content"] == "Hm"
        assert later == [
            {"role": "tool", "tool_call_id": one["id"], "content": "3"},
            {"role": "tool", "tool_call_id": two["id"], "content": "No.", "is_error": True},
            {"role": "user", "content": "Go."},
        ]
        (whole,) = transcript(wire.episode)
        assert "[system]Code.\nBe brief.[user]Hi[assistant]" in whole
