"""OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator
from typing import Any

from miles_bundled_chat import Reply

from miles_plugin_openenv.endpoint.api import MODEL, Json, Problem, Question, new_id, openai_error
from miles_plugin_openenv.endpoint.conversation import Conversation
from miles_plugin_openenv.endpoint.fields import (
    content_in,
    inside,
    limit_in,
    objects,
    optional,
    refuse_other_sampling,
    required,
    role_in,
    stops_in,
    text_in,
)

_HARMLESS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": (),
    # Agents that were written for vLLM or SGLang force a reply's form, or its beginning, with these.
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"), ()),
    **dict.fromkeys(("ebnf", "regex"), ()),
    "continue_final_message": (False,),
}


class Completions:
    def question(self, body: Json) -> Question:
        refuse_other_sampling(body, _HARMLESS)
        optional(body, "stream_options", Json())
        if not (messages := objects(body, "messages")):
            raise ValueError("messages must be a list, and not empty")
        conversation = Conversation()
        for place, message in enumerate(messages):
            with inside("messages", place):
                _add_message(conversation, message)
        tools = [] if body.get("tool_choice") == "none" else body.get("tools")
        for place, tool in enumerate(objects(body, "tools") if tools else ()):
            with inside("tools", place):
                required(required(tool, "function", dict), "name", str)
        limit, stops = limit_in(body, "max_completion_tokens", "max_tokens"), stops_in(body, "stop")
        return Question(conversation.messages, tools, limit, stops)

    def answer(self, body: Json, reply: Reply) -> Json:
        message = dict(reply.message)
        if reply.tool_calls and not message["content"].strip():
            message["content"] = None
        finish = "length" if reply.truncated else "tool_calls" if reply.tool_calls else "stop"
        counts = {"prompt_tokens": reply.context_tokens, "completion_tokens": reply.tokens}
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": body.get("model", MODEL),
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": counts | {"total_tokens": sum(counts.values())},
        }

    def events(self, body: Json, answer: Json) -> Iterator[str]:
        (choice,) = answer["choices"]
        message = choice["message"]
        deltas = [{key: message[key]} for key in ("reasoning_content", "content") if key in message]
        deltas[0]["role"] = "assistant"
        deltas += [{"tool_calls": [call | {"index": i}]} for i, call in enumerate(message.get("tool_calls", ()))]
        chunks: list[Json] = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
        if optional(body, "stream_options", Json()).get("include_usage"):
            chunks.append({"choices": [], "usage": answer["usage"]})
        head = {key: answer[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        for chunk in chunks:
            yield f"data: {json.dumps(head | chunk)}\n\n"
        yield "data: [DONE]\n\n"

    def error(self, problem: Problem) -> Json:
        return openai_error(problem)


def _add_message(conversation: Conversation, message: Json) -> None:
    role = role_in(message, "user", "assistant", "tool", "system", "developer")
    content = text_in(message, "content") if role == "assistant" else content_in(message, "content")
    if role not in ("assistant", "tool"):
        return conversation.tell(role, content)
    optional(message, "tool_call_id", "")
    for place, call in enumerate(objects(message, "tool_calls")):
        with inside("tool_calls", place):
            optional(call, "id", "")
            required(required(call, "function", dict), "name", str)
    conversation.messages.append(message | {"content": content})
