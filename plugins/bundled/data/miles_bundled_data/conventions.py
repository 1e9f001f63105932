"""How ShareGPT, Alpaca and OpenAI spell a conversation, put as the messages that chat templates know."""

import json
from typing import Any

from miles_bundled_data.nested import OTHER_ROLES, Chat, Message, checked_message, checked_prompt, from_text, is_missing


def with_usual_roles(chat: Chat) -> Chat:
    """A template would print another role as it stands, or pass the message over. Raises ValueError."""
    return [_usual(message) for message in chat]


def _usual(message: Message) -> Message:
    if role := OTHER_ROLES.get(message["role"].lower()):
        message = message | {"role": role}
    if message["role"] == "function_call":
        message = message | {"role": "assistant", "content": "", "function_call": message["content"]}
    if "tool_calls" not in message and "function_call" not in message:
        return message
    calls = message.get("tool_calls") or message.get("function_call") or []
    if isinstance(calls, str):
        calls = from_text(calls) if calls.strip() else []
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls):
        raise ValueError(f"holds the tool calls {calls!r:.80}, which are not objects with a name and arguments")
    rest = {key: value for key, value in message.items() if key not in ("tool_calls", "function_call")}
    # OpenAI gives a call no content, which some templates cannot take.
    rest["content"] = rest.get("content") or ""
    return rest | {"tool_calls": [_as_function(call) for call in calls]} if calls else rest


def _as_function(call: dict[str, Any]) -> dict[str, Any]:
    if "function" in call:
        return call
    outer = {key: call[key] for key in call.keys() & {"id"}}
    return outer | {"type": "function", "function": {key: call[key] for key in call if key not in ("id", "type")}}


def with_schemas_decoded(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Parquet can hold `parameters` that differ by tool only as text. Raises ValueError."""

    def decoded(tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(function := tool.get("function"), dict):
            return tool | {"function": decoded(function)}
        if isinstance(parameters := tool.get("parameters"), str) and parameters.lstrip().startswith("{"):
            return tool | {"parameters": from_text(parameters)}
        return tool

    return [decoded(tool) for tool in tools]


def whole_prompt(prompt: str | Chat, companions: dict[str, Any], as_chat: bool) -> str | Chat:
    """Join the prompt with what Alpaca's and ShareGPT's rows keep in columns beside it. It may raise ValueError."""
    given = {
        name: value
        for name, value in companions.items()
        if not is_missing(value) and value != [] and str(value).strip()
    }
    texts = {name: _text(value) for name, value in given.items() if name != "history"}
    system = [{"role": "system", "content": texts["system"]}] if "system" in texts else []
    if not isinstance(prompt, str):
        return prompt if prompt[0]["role"] == "system" else [*map(checked_message, system), *prompt]
    prompt = "\n\n".join([prompt, *(texts[name] for name in ("input", "context") if name in texts)])
    history = _history(given.get("history", []))
    if as_chat or history:
        return checked_prompt([*system, *history, {"role": "user", "content": prompt}])
    return checked_prompt(f"{texts['system']}\n\n{prompt}" if system else prompt)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _history(pairs: Any) -> Chat:
    pairs = from_text(pairs) if isinstance(pairs, str) else pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"comes with the history {pairs!r:.80}, which is not a list of [instruction, reply] pairs")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
