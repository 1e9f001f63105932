"""Joining the items or blocks of a request into the messages and tools that a chat template takes."""

from miles_bundled_chat import Content, Message, images_in, joined

from miles_plugin_openenv.endpoint.api import Json
from miles_plugin_openenv.endpoint.fields import optional

# Command-line agents offer these to any model. No server here could run them, and every tool is shown anyway.
_SEARCHES = ("web_search", "tool_search")


class Conversation:
    def __init__(self) -> None:
        self.messages: list[Message] = []

    def tell(self, role: str, content: Content) -> None:
        """Add what the system or the user says.

        Many templates take one system message, at the start, and roles that alternate. So neighbours are joined, and
        later instructions come from the user: moving them to the start would change the past. So do images, for which
        few templates have a place in a system message.
        """
        is_opening = all(message["role"] == "system" for message in self.messages)
        role = "system" if role != "user" and is_opening and not images_in(content) else "user"
        if self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] = joined([self.messages[-1]["content"], content], "\n\n")
        else:
            self.messages.append({"role": role, "content": content})

    def begin_turn(self) -> Message:
        self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def add_result(self, call_id: str, content: Content, is_error: bool = False) -> None:
        # Otherwise a client that expects a server to remember its past would be answered as if it had none.
        if not any(call["id"] == call_id for turn in reversed(self.messages) for call in turn.get("tool_calls", ())):
            raise ValueError(f"the result for {call_id!r:.80} follows no tool call with that id")
        result: Message = {"role": "tool", "tool_call_id": call_id, "content": content}
        self.messages.append(result | {"is_error": True} if is_error else result)


def add_text(turn: Message, key: str, text: str) -> None:
    if text:
        turn[key] = f"{turn[key]}\n{text}" if turn.get(key) else text


def add_call(turn: Message, call_id: str, name: str, arguments: str) -> None:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    turn.setdefault("tool_calls", []).append(call)


def function_tool(name: str, description: str, parameters: Json) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def is_offered(tool: Json, *kinds: str) -> bool:
    """Say whether the model is shown the tool, or refuse it if only the API's vendor could describe or run it."""
    kind = optional(tool, "type", kinds[0])
    if kind not in kinds and not kind.startswith(_SEARCHES):
        raise ValueError(f"a tool of type {kind!r:.80} is not supported; give it as a function with a schema")
    return kind in kinds
