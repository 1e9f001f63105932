"""From messages in OpenAI's form to the text and tokens of the model's chat template."""

import copy
import re
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from miles_bundled_chat.content import with_text
from miles_bundled_chat.fitting import Fitting
from miles_bundled_chat.messages import Message, Tools
from miles_core import Attachment, RunContext, Tokenized

# A noncharacter. Tokens never span it, and it never becomes one.
BREAK = "\ufdd0"


class ChatFormat:
    """It gives the run's renderer messages that are safe, and in the form that the template takes."""

    def __init__(self, context: RunContext, template_arguments: Mapping[str, Any]) -> None:
        model, self._renderer, self._arguments = context.model, context.renderer, template_arguments
        specials = [str(token) for token in model.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
        self._fittings: dict[str, Fitting] = {}

    def with_arguments(self, template_arguments: Mapping[str, Any]) -> "ChatFormat":
        """Return a format in which a row's own arguments override the run's."""
        own = copy.copy(self)
        own._arguments = {**self._arguments, **template_arguments}
        vars(own).pop("fitting", None)
        return own

    @cached_property
    def fitting(self) -> Fitting:
        """Rows share one unless their switches differ, which may turn thinking on."""
        switches = repr(sorted((name, value) for name, value in self._arguments.items() if isinstance(value, bool)))
        if switches not in self._fittings:
            self._fittings[switches] = Fitting(self._render, lambda text: self._renderer.parse(text, [], ""))
        return self._fittings[switches]

    def text(self, messages: list[Message], tools: Tools | None, opened: bool | None = None) -> str:
        """Render the conversation. None stands for the tools among the template's arguments."""
        tools = self._arguments.get("tools") if tools is None else tools
        return self._render(*self.fitting.fit(list(map(self._as_plain_text, messages)), tools or []), opened)

    def _render(self, messages: list[Message], tools: Tools, opened: bool | None) -> str:
        """`opened` says whether the assistant's next turn is begun. By default a row may go on with its own."""
        arguments = {**self._arguments, "tools": tools or None}
        if opened is not None or messages[-1]["role"] != "assistant":
            arguments |= {"continue_final_message": False, "add_generation_prompt": opened is not False}
        return self._renderer.text(messages, **arguments)

    def tokens(self, text: str, is_start: bool) -> Tokenized:
        token_ids, attachments = list[int](), list[Attachment]()
        for place, piece in enumerate(text.encode(errors="replace").decode().split(BREAK)):
            tokenized = self._renderer.tokenize(piece, is_start=is_start and not place)
            attachments += [own.shifted(len(token_ids)) for own in tokenized.attachments]
            token_ids += tokenized.token_ids
        return Tokenized(token_ids, tuple(attachments))

    def without_specials(self, text: str) -> str:
        return self._special.sub("", text)

    def _as_plain_text(self, message: Message) -> Message:
        """A program's output that spells a special token must not end its turn, or begin another's."""
        if message["role"] not in ("user", "tool"):
            return message
        broken = partial(self._special.sub, lambda match: match[0][0] + BREAK + match[0][1:])
        return message | {"content": with_text(message["content"], broken)}
