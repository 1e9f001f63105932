"""Messages in OpenAI's form, as clients send them and as templates take them."""

import copy
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from miles_bundled_vision import opening_with_images

from miles_bundled_chat.content import Content, joined, with_text
from miles_core import Episode

Message = dict[str, Any]
Tools = list[dict[str, Any]]
THINKING = "reasoning_content"


def opening_of(episode: Episode) -> list[Message]:
    """Return the row's messages, or its text as the user's turn."""
    return copy.deepcopy(opening_with_images(episode.prompt))


def add_for_the_user(messages: list[Message], content: Content) -> None:
    """It joins a last turn of the user, since many templates refuse two of those in a row."""
    if messages[-1]["role"] == "user":
        messages[-1]["content"] = joined([messages[-1]["content"], content], "\n\n")
    else:
        messages.append({"role": "user", "content": content})


def normalised(messages: Sequence[Message]) -> list[Message]:
    """Join each content's texts, make each call's arguments an object, and give each result its tool's name."""
    normal, names = list(map(_normalised, messages)), dict[Any, str]()
    for message in normal:
        names |= {call.get("id"): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message.setdefault("name", names[message.get("tool_call_id")])
    return normal


def _normalised(message: Message) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = joined([content])
        if message["role"] == "assistant" and not isinstance(content, str):
            raise ValueError("a message of the assistant may hold only text")
    role = "system" if message["role"] == "developer" else message["role"]
    normal = {key: value for key, value in message.items() if value} | {"role": role, "content": content}
    if calls := message.get("tool_calls"):
        normal["tool_calls"] = [
            call | {"type": "function", "function": _with_arguments_decoded(call["function"])} for call in calls
        ]
    return normal


def _with_arguments_decoded(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # An agent may quote a call that was not valid JSON.
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return {"name": function["name"], "arguments": arguments}


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """Return the message with `change` applied to the arguments of each call."""
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def identity(place: int, message: Message) -> str:
    """An echo has that of its original, even if a client has dropped its thinking or changed its calls' ids."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps([place, message["role"], with_text(message["content"], str.strip), calls], sort_keys=True)
