"""Finding tool calls in a reply, in the formats of the common model families."""

import json
import re
from contextlib import suppress
from typing import Any

from miles_core import ToolCall

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\s]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_LEADING_MARK = re.compile(r"\s*(?:\[TOOL_CALLS\]|<\|python_tag\|>)")


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the thinking, whose opening tag may be part of the prompt, and what follows it."""
    thinking, end, rest = text.partition("</think>")
    if end:
        return thinking + end, rest
    return (text, "") if text.lstrip().startswith("<think>") else ("", text)


def parse_tool_calls(text: str, tools: list[dict[str, Any]]) -> tuple[str, list[ToolCall]]:
    """Return the content and the calls, or raise ValueError for a call that cannot be read."""
    if bodies := _TAGGED.findall(text):
        return _TAGGED.sub("", text), [_tagged_call(body, tools) for body in bodies]
    if mark := _LEADING_MARK.match(text):
        return "", _calls_in(text[mark.end() :])
    # Llama writes a call with no mark at all, so an answer in JSON is told from one by the name.
    with suppress(ValueError):
        calls = _calls_in(text)
        if calls and all(_schema_of(call.name, tools) is not None for call in calls):
            return "", calls
    return text, []


def _tagged_call(body: str, tools: list[dict[str, Any]]) -> ToolCall:
    if not (function := _FUNCTION.fullmatch(body)):
        return _call_in(_json(body))
    properties = (_schema_of(function[1], tools) or {}).get("properties") or {}
    arguments = dict(_PARAMETER.findall(function[2]))
    for name, text in arguments.items():
        # This format has no types, so the schema says what is not text.
        if not _takes_text(properties.get(name)):
            with suppress(ValueError):
                arguments[name] = _json(text.lower() if text in ("True", "False") else text)
    return ToolCall(function[1], arguments)


def _takes_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return True
    return "string" in schema.get("type", "") or any(map(_takes_text, schema.get("anyOf", ())))


def _schema_of(name: str, tools: list[dict[str, Any]]) -> dict[str, Any] | None:
    functions = (tool["function"] for tool in tools)
    return next((function.get("parameters") or {} for function in functions if function["name"] == name), None)


def _calls_in(text: str) -> list[ToolCall]:
    value = _json(text)
    return [_call_in(item) for item in (value if isinstance(value, list) else [value])]


def _call_in(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('it must be a JSON object with a "name" and "arguments"')
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = _json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError('its "arguments" must be a JSON object')
    return ToolCall(value["name"], arguments)


def _json(text: str) -> Any:
    """Read only what can be sent on as strict JSON in UTF-8."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value
