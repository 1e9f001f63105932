"""OpenAI's Responses API."""

import time
from collections.abc import Iterator
from typing import Any

from miles_bundled_chat import Message, Reply

from miles_plugin_openenv.endpoint.api import MODEL, Json, Problem, Question, new_id, openai_error
from miles_plugin_openenv.endpoint.conversation import Conversation, add_call, add_text
from miles_plugin_openenv.endpoint.fields import (
    content_in,
    inside,
    limit_in,
    objects,
    optional,
    refuse_features,
    refuse_other_sampling,
    required,
    role_in,
    text_in,
)
from miles_plugin_openenv.endpoint.response_events import events_of
from miles_plugin_openenv.endpoint.response_tools import ResponseTools, call_in

_HARMLESS: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("auto", "none"),
    "text.format.type": ("text",),
    "top_logprobs": (0,),
}
_INSTEAD = {
    "background": "wait for the response",
    "conversation": "use previous_response_id, or send the whole input",
    "prompt": "send its text as instructions",
}
_LOGPROBS = "message.output_text.logprobs"


class Responses:
    """It keeps an episode's responses, as later requests may refer to them and to their items."""

    def __init__(self) -> None:
        self.stored: dict[str, Json] = {}
        self._histories: dict[str, list[Json]] = {}
        self._items: dict[str, Json] = {}
        self._response_of_call: dict[str, str] = {}

    def question(self, body: Json) -> Question:
        refuse_other_sampling(body, _HARMLESS)
        if _LOGPROBS in optional(body, "include", list[Any]()):
            raise ValueError(f"include={_LOGPROBS!r} is not supported, as replies are sampled to be trained on")
        refuse_features(body, _INSTEAD)
        optional(body, "store", True)
        conversation, (earlier, new) = Conversation(), self._items_in(body)
        if instructions := optional(body, "instructions", ""):
            conversation.tell("system", instructions)
        for item in earlier:
            self._add_item(conversation, item)
        for place, item in enumerate(new):
            with inside("input", place):
                self._add_item(conversation, item)
        if not conversation.messages:
            raise ValueError("input must be a text or a list of items, and not empty")
        functions = ResponseTools(body).functions
        tools = [] if body.get("tool_choice") == "none" else None if body.get("tools") is None else functions
        return Question(conversation.messages, tools, limit_in(body, "max_output_tokens"))

    def answer(self, body: Json, reply: Reply) -> Json:
        output = _output_of(reply, ResponseTools(body))
        response = {
            "id": (response_id := new_id("resp_")),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.get("model", MODEL),
            "status": "incomplete" if reply.truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
            "error": None,
            "output": output,
            "usage": _usage_of(reply),
            "parallel_tool_calls": True,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": objects(body, "tools"),
            **{key: body.get(key) for key in ("instructions", "max_output_tokens", "metadata", "previous_response_id")},
        }
        self._response_of_call |= {item["call_id"]: response_id for item in output if "call_id" in item}
        if optional(body, "store", True):
            earlier, new = self._items_in(body)
            self.stored[response_id], self._histories[response_id] = response, [*earlier, *new, *output]
            self._items |= {item["id"]: item for item in output}
        return response

    def events(self, body: Json, answer: Json) -> Iterator[str]:
        return events_of(answer)

    def error(self, problem: Problem) -> Json:
        return openai_error(problem)

    def _items_in(self, body: Json) -> tuple[list[Json], list[Json]]:
        """Return the items up to the end of the previous response, and the request's own."""
        previous = optional(body, "previous_response_id", "")
        if previous and previous not in self._histories:
            raise ValueError(f"previous_response_id={previous!r:.80} names no response that this episode has stored")
        given = body.get("input")
        new = [{"role": "user", "content": given}] if isinstance(given, str) else objects(body, "input")
        return self._histories.get(previous, []), new

    def _add_item(self, conversation: Conversation, item: Json) -> None:
        kind = optional(item, "type", "item_reference" if list(item) == ["id"] else "message")
        if kind == "item_reference":
            if (item_id := required(item, "id", str)) not in self._items:
                raise ValueError(f"id={item_id!r:.80} names no item that this episode has stored")
            self._add_item(conversation, self._items[item_id])
        elif kind == "message":
            role = role_in(item, "user", "assistant", "system", "developer")
            if role == "assistant":
                add_text(_turn_for_text(conversation), "content", text_in(item, "content"))
            else:
                conversation.tell(role, content_in(item, "content"))
        elif kind == "reasoning":
            thinking = text_in(item, "content") or text_in(item, "summary")
            add_text(_turn_for_text(conversation), "reasoning_content", thinking)
        elif kind in ("function_call", "custom_tool_call"):
            call_id = required(item, "call_id", str)
            add_call(self._turn_for_call(conversation, call_id), call_id, *call_in(item))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            conversation.add_result(required(item, "call_id", str), content_in(item, "output"))
        else:
            raise ValueError(f"an item of type {kind!r:.80} is not supported")

    def _turn_for_call(self, conversation: Conversation, call_id: str) -> Message:
        last = next((message for message in reversed(conversation.messages) if message["role"] != "tool"), None)
        if last is None or last["role"] != "assistant":
            return conversation.begin_turn()
        # Some agents put each result right after its call, which does not make two turns of one.
        responses = {self._response_of_call.get(call["id"]) for call in last.get("tool_calls", ())} - {None}
        is_open = last is conversation.messages[-1] or self._response_of_call.get(call_id) in responses
        return last if is_open else conversation.begin_turn()


def _turn_for_text(conversation: Conversation) -> Message:
    """Return the turn that thinking or text belongs to. One that has text and no calls is over."""
    last = conversation.messages[-1] if conversation.messages else None
    if last is not None and last["role"] == "assistant" and (last.get("tool_calls") or not last["content"]):
        return last
    return conversation.begin_turn()


def _output_of(reply: Reply, tools: ResponseTools) -> list[Json]:
    output: list[Json] = []
    if thinking := reply.message.get("reasoning_content"):
        thought = {"type": "reasoning_text", "text": thinking}
        output.append({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": [thought]})
    if reply.text.strip() or not reply.tool_calls:
        text = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        status = "incomplete" if reply.truncated else "completed"
        message = {"type": "message", "id": new_id("msg_"), "role": "assistant", "status": status}
        output.append({**message, "content": [text]})
    return output + [tools.item_of(call) for call in reply.message.get("tool_calls", ())]


def _usage_of(reply: Reply) -> Json:
    # Clients insist on the details, which are not counted here.
    return {
        "input_tokens": reply.context_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": reply.context_tokens + reply.tokens,
    }
