"""Giving a chat's tool calls the form that the model's template takes."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from miles_bundled_data.nested import Chat


def with_calls_fitted(chat: Chat, render: Callable[[Chat], str]) -> Chat:
    """Return the chat with its tool calls' `arguments` as objects, or as JSON text if the template takes only that.

    Most templates write the JSON themselves, and so would quote a text. Some, such as DeepSeek-V3's, paste it in.
    """
    if not any(message.get("tool_calls") for message in chat):
        return chat
    fitted = _with_arguments(chat, _decoded)
    as_texts = _with_arguments(fitted, _encoded)
    try:
        text = render(fitted)
    except Exception:
        with suppress(Exception):
            render(as_texts)
            return as_texts
        raise
    for arguments in (call["function"].get("arguments") for m in fitted for call in m.get("tool_calls") or ()):
        if isinstance(arguments, str) and _quoted(arguments) in text and arguments not in text:
            raise ValueError(f"a tool call's arguments, {arguments!r:.80}, are not a JSON object")
        if isinstance(arguments, dict) and (printed := text.count(repr(arguments))):
            # The template may have pasted the object in as Python prints it.
            with suppress(Exception):
                if render(as_texts).count(repr(arguments)) < printed:
                    return as_texts
    return fitted


def _with_arguments(chat: Chat, change: Callable[[Any], Any]) -> Chat:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if "arguments" not in (function := call["function"]):
            return call
        return call | {"function": function | {"arguments": change(function["arguments"])}}

    return [m | {"tool_calls": list(map(changed, m["tool_calls"]))} if m.get("tool_calls") else m for m in chat]


def _decoded(arguments: Any) -> Any:
    """Other text stays as it is: some tools take code."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            if isinstance(value := json.loads(arguments.strip() or "{}"), dict):
                return value
    return {} if arguments is None else arguments


def _encoded(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else _quoted(arguments)


def _quoted(value: Any) -> str:
    """As a template's `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False)
