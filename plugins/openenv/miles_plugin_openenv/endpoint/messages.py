"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from typing import Any

from miles_bundled_chat import Message, Reply, Tools

from miles_plugin_openenv.endpoint.api import MODEL, OVERFLOW, Json, Problem, Question, named_event, new_id
from miles_plugin_openenv.endpoint.conversation import Conversation, add_call, add_text, function_tool, is_offered
from miles_plugin_openenv.endpoint.fields import (
    content_in,
    content_of_parts,
    inside,
    limit_in,
    objects,
    optional,
    refuse_features,
    refuse_other_sampling,
    required,
    role_in,
    stops_in,
    text_in,
    text_of_part,
)

_HARMLESS: dict[str, tuple[Any, ...]] = {
    "tool_choice.type": ("auto", "none"),
    "output_config.format": (),
    "output_format": (),
}
_INSTEAD = {
    "mcp_servers": "let the agent call them, and give their tools in tools",
    "compaction": "ask for a summary in a message",
}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "api_error"}
# Claude Code opens its system prompt with this line. It differs each time, so every turn would begin a segment.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Messages:
    """It keeps an episode's threads, as the anthropic client's tool runner sends only what is new."""

    def __init__(self) -> None:
        self._threads: dict[str, Json] = {}

    def question(self, body: Json) -> Question:
        refuse_other_sampling(body, _HARMLESS)
        refuse_features(body, _INSTEAD)
        if not (messages := objects(body, "messages")):
            raise ValueError("messages must be a list, and not empty")
        conversation, held = Conversation(), self._held_for(body)
        if system := _BILLING_LINE.sub("", text_in(held, "system")):
            conversation.tell("system", system)
        for message in held["messages"]:
            _add_message(conversation, message)
        for place, message in enumerate(messages):
            with inside("messages", place):
                _add_message(conversation, message)
        if conversation.messages[-1]["role"] == "assistant":
            raise ValueError("the last message must not be the assistant's, as a reply cannot be prefilled")
        limit, stops = limit_in(body, "max_tokens"), stops_in(body, "stop_sequences")
        return Question(conversation.messages, _tools_in(body | held), limit, stops)

    def answer(self, body: Json, reply: Reply) -> Json:
        blocks: list[Json] = []
        if thinking := reply.message.get("reasoning_content"):
            # Clients drop a thinking block that has no signature. Nothing checks it.
            blocks.append({"type": "thinking", "thinking": thinking, "signature": new_id("")})
        if reply.text.strip() or not reply.tool_calls:
            blocks.append({"type": "text", "text": reply.text})
        for call in reply.message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        message_id = new_id("msg_")
        if body.get("thread"):
            held, turn = self._held_for(body), {"role": "assistant", "content": blocks}
            self._threads[message_id] = held | {"messages": [*held["messages"], *body["messages"], turn]}
        ending = "stop_sequence" if reply.stop else "end_turn"
        return {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": body.get("model", MODEL),
            "content": blocks,
            "stop_reason": "max_tokens" if reply.truncated else "tool_use" if reply.tool_calls else ending,
            "stop_sequence": reply.stop,
            "usage": {"input_tokens": reply.context_tokens, "output_tokens": reply.tokens},
        }

    def events(self, body: Json, answer: Json) -> Iterator[str]:
        ending = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
        unfilled: Json = dict.fromkeys(ending) | {"content": [], "usage": answer["usage"] | {"output_tokens": 0}}
        yield named_event("message_start", message=answer | unfilled)
        for index, block in enumerate(answer["content"]):
            blank, deltas = _taken_apart(block)
            yield named_event("content_block_start", index=index, content_block=block | blank)
            for delta in deltas:
                yield named_event("content_block_delta", index=index, delta=delta)
            yield named_event("content_block_stop", index=index)
        yield named_event("message_delta", delta=ending, usage=answer["usage"])
        yield named_event("message_stop")

    def error(self, problem: Problem) -> Json:
        # This API has no code for an overflow, so its clients look for these words.
        opening = "prompt is too long. " if problem.code == OVERFLOW else ""
        kind = _ERROR_TYPES.get(problem.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": opening + problem.message}}

    def _held_for(self, body: Json) -> Json:
        """Return the messages before the request's own, and the system prompt and tools that its thread began with."""
        thread = optional(body, "thread", Json())
        if not thread or thread.get("type") == "create":
            return {"messages": [], "system": body.get("system"), "tools": body.get("tools")}
        if thread.get("type") != "continue":
            raise ValueError(f"thread.type must be create or continue, not {thread.get('type')!r:.80}")
        if (previous := required(thread, "previous_message_id", str)) not in self._threads:
            raise ValueError(f"previous_message_id={previous!r:.80} names no message in a thread of this episode")
        held = self._threads[previous]
        if any(body.get(name) not in (None, held[name]) for name in ("system", "tools")):
            raise ValueError("system and tools cannot change within a thread")
        return held


def _add_message(conversation: Conversation, message: Json) -> None:
    role = role_in(message, "user", "assistant", "system")
    content = message.get("content")
    if content is None:
        raise ValueError("content is missing")
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else objects(message, "content")
    if role == "assistant":
        # In this API, neighbouring messages of one role are one turn.
        goes_on = bool(conversation.messages) and conversation.messages[-1]["role"] == "assistant"
        turn = conversation.messages[-1] if goes_on else conversation.begin_turn()
        for block in blocks:
            _add_to_turn(turn, block)
        return
    results = [block for block in blocks if block.get("type") == "tool_result"]
    for result in results:
        call_id, failed = required(result, "tool_use_id", str), optional(result, "is_error", False)
        conversation.add_result(call_id, content_in(result, "content"), failed)
    others = [block for block in blocks if block.get("type") != "tool_result"]
    if others or not results:
        conversation.tell(role, content_of_parts(others))


def _add_to_turn(turn: Message, block: Json) -> None:
    if block.get("type") == "tool_use":
        arguments = json.dumps(required(block, "input", dict), ensure_ascii=False)
        add_call(turn, required(block, "id", str), required(block, "name", str), arguments)
    elif block.get("type") in ("thinking", "redacted_thinking"):
        add_text(turn, "reasoning_content", optional(block, "thinking", ""))
    else:
        add_text(turn, "content", text_of_part(block))


def _tools_in(body: Json) -> Tools | None:
    if optional(body, "tool_choice", Json()).get("type") == "none":
        return []
    tools = []
    for place, tool in enumerate(objects(body, "tools")):
        with inside("tools", place):
            if is_offered(tool, "custom"):
                name, description = required(tool, "name", str), optional(tool, "description", "")
                tools.append(function_tool(name, description, required(tool, "input_schema", dict)))
    return None if body.get("tools") is None else tools


def _taken_apart(block: Json) -> tuple[Json, list[Json]]:
    """Return a block's fields as they are at its start, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    keys = ("thinking", "signature") if block["type"] == "thinking" else ("text",)
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
