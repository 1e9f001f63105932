"""Finding out what a chat template writes, by trying it, and putting in words what it would drop in silence."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import pairwise, product
from os.path import commonprefix

from miles_bundled_vision import image_mark, image_part

from miles_bundled_chat.content import Part, images_in, joined, text_of, text_part
from miles_bundled_chat.messages import THINKING, Message, Tools, with_arguments
from miles_core import InputError, MilesError, ParsedReply, ToolCall

PROBE_CALL = ToolCall("some_tool", {"some_argument": "some value"})
_SCHEMA = {"type": "object", "properties": {"some_argument": {"type": "string", "description": "Any."}}}
PROBE_TOOLS = [{"type": "function", "function": {"name": "some_tool", "description": "Any.", "parameters": _SCHEMA}}]
_ASKING, _ID, _SAID, _THOUGHT = {"role": "user", "content": "?"}, "c0000n000", "some words", "some thought"
_CALLING: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _ID, "type": "function", "function": vars(PROBE_CALL)}],
}
_RESULT = {"role": "tool", "content": "some result", "tool_call_id": _ID, "name": PROBE_CALL.name}
_THINKING_FIELDS = (THINKING, "thinking", "reasoning")
_IN_WORDS = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
_PART_OF_A_TAG = re.compile(r"[<\[][^>\]]*\Z")


class Fitting:
    """`render` takes messages, tools, and whether to open the assistant's next turn."""

    def __init__(
        self, render: Callable[[list[Message], Tools, bool], str], parse: Callable[[str], ParsedReply]
    ) -> None:
        self._render, self._parse = render, parse

    def _try(self, messages: list[Message], tools: Tools = PROBE_TOOLS, opened: bool = False) -> str:
        try:
            return self._render(messages, tools, opened)
        except MilesError:
            raise
        except Exception:
            # A template refuses what it does not support with any kind of error.
            return ""

    @cached_property
    def _call_form(self) -> tuple[bool, bool] | None:
        """Say whether a call needs its arguments as text, and no content beside it. None if no form is written."""
        for form in product((False, True), (False, True)):
            text = self._try([_ASKING, _in_form(_CALLING, *form), _RESULT])
            if "some value" in text and repr(PROBE_CALL.arguments) not in text:
                return form
        return None

    @property
    def writes_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def _shows_tools(self) -> bool:
        return self._try([_ASKING]) not in ("", self._try([_ASKING], []))

    @cached_property
    def _writes_results(self) -> bool:
        """One that knows nothing of tools may still write any role's name, which its model has never seen."""
        calling = _in_form(_CALLING, *self._call_form) if self._call_form else {"role": "assistant", "content": _SAID}
        return (self.writes_calls or self._shows_tools) and _RESULT["content"] in self._try([_ASKING, calling, _RESULT])

    @cached_property
    def _shows_images_in_results(self) -> bool:
        calling = _in_form(_CALLING, *self._call_form) if self._call_form else {"role": "assistant", "content": _SAID}
        result = _RESULT | {"content": [text_part(_RESULT["content"]), image_part(digest := "0" * 64)]}
        # The renderer raises this if the template has left the image out.
        with suppress(InputError):
            text = self._try([_ASKING, calling, result])
            return image_mark(digest) in text and _RESULT["content"] in text
        return False

    @cached_property
    def _takes_system(self) -> bool:
        return _SAID in self._try([{"role": "system", "content": _SAID}, _ASKING], [])

    @cached_property
    def _thinks_in_content(self) -> bool:
        fields = dict.fromkeys(_THINKING_FIELDS, _THOUGHT)
        chats = [_ASKING, {"role": "assistant", "content": _SAID} | fields], [_ASKING, _CALLING | fields, _RESULT]
        has_field = any(_THOUGHT in self._try(chat) for chat in chats)
        return not has_field and self._parse(f"<think>{_THOUGHT}</think>").thinking == _THOUGHT

    @cached_property
    def rendered_call(self) -> tuple[str, str]:
        """These are a prompt, and the reply that makes `PROBE_CALL` after it, up to the end of the turn."""
        if self._call_form is None:
            return "", _calls_in_words(_CALLING)["content"]
        whole = self._try([_ASKING, _in_form(_CALLING, *self._call_form)])
        prompt = _PART_OF_A_TAG.sub("", commonprefix([whole, self._try([_ASKING], opened=True)]))
        closing = self._try([_ASKING, {"role": "assistant", "content": _SAID}]).partition(_SAID)[2]
        return prompt, whole[len(prompt) :].removesuffix(closing)

    def fit(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        messages = [self._with_thinking(own) if own.get(THINKING) else own for own in messages]
        if any("tool_calls" in own for own in messages):
            messages = [_in_form(own, *form) if (form := self._call_form) else _calls_in_words(own) for own in messages]
        if any(own["role"] == "tool" for own in messages) and not self._writes_results:
            messages = _results_in_words(messages)
        if (
            any(own["role"] == "tool" and images_in(own["content"]) for own in messages)
            and not self._shows_images_in_results
        ):
            messages = _images_after_results(messages)
        if tools and not self._shows_tools:
            return self._with_guide(messages, tools), []
        return messages, tools

    def _with_thinking(self, message: Message) -> Message:
        if not self._thinks_in_content:
            return message | dict.fromkeys(_THINKING_FIELDS, message[THINKING])
        return message | {"content": f"<think>{message[THINKING]}</think>{message['content']}"}

    def _with_guide(self, messages: list[Message], tools: Tools) -> list[Message]:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        example = self.rendered_call[1] if self.writes_calls else _IN_WORDS
        guide, (first, *rest) = f"You have these tools:\n{listed}\nTo call one, write {example}", messages
        if first["role"] == "system":
            return [first | {"content": joined([first["content"], guide], "\n\n")}, *rest]
        if self._takes_system:
            return [{"role": "system", "content": guide}, *messages]
        return [first | {"content": joined([guide, first["content"]], "\n\n")}, *rest]


def _in_form(message: Message, as_text: bool, without_content: bool) -> Message:
    if as_text:
        message = with_arguments(
            message, lambda own: own if isinstance(own, str) else json.dumps(own, ensure_ascii=False)
        )
    return message | {"content": None} if without_content and "tool_calls" in message else message


def _calls_in_words(message: Message) -> Message:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    content = joined([message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)])
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _results_in_words(messages: list[Message]) -> list[Message]:
    """Results join the user's turns beside them, as many templates refuse two of those in a row."""
    worded: list[Message] = []
    for before, message in pairwise([{"role": None}, *messages]):
        roles = {before["role"], message["role"]}
        if message["role"] == "tool":
            message = {"role": "user", "content": joined(["<tool_response>", message["content"], "</tool_response>"])}
        if "tool" in roles and roles <= {"tool", "user"}:
            worded[-1] = worded[-1] | {"content": joined([worded[-1]["content"], message["content"]], "\n")}
        else:
            worded.append(message)
    return worded


def _images_after_results(messages: list[Message]) -> list[Message]:
    """The user shows them, in the turn after the last of the results."""
    moved: list[Message] = []
    waiting: list[Part] = []
    for message in messages:
        if message["role"] == "tool":
            waiting += images_in(message["content"])
            message = message | {"content": text_of(message["content"], "[image]")}
        elif waiting and message["role"] == "user":
            message, waiting = message | {"content": joined([waiting, message["content"]])}, []
        elif waiting:
            moved.append({"role": "user", "content": waiting})
            waiting = []
        moved.append(message)
    return [*moved, {"role": "user", "content": waiting}] if waiting else moved
