"""The renderer `chat_template`: the model's own chat template, tokenizer and image processor."""

import json
import re
from collections.abc import Sequence
from typing import Any

from miles_bundled_language.dialects import dialects_of
from miles_bundled_language.images import ImageFormat
from miles_bundled_language.replies import parse_as_declared, parse_in_dialects
from miles_core import InputError, ParsedReply, Renderer, RunContext, Tokenized

# How a template's own opening of a reply begins the thinking, or skips it.
_OWN_THINKING = re.compile(r"(<think>\s*|(<think>\s*)?</think>\s*)\Z")
_READING_THE_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"'\\]*)\1\s*\)""")


class ChatTemplate(Renderer):
    def __init__(self, settings: None, context: RunContext) -> None:
        self._model, self._images = context.model, ImageFormat(context)

    def text(self, messages: Sequence[dict[str, Any]], /, **template_arguments: Any) -> str:
        if not self._model.tokenizer.chat_template:
            raise InputError(f"The model {self._model.path} has no chat template, so it takes only plain text prompts.")
        begun = messages[-1].get("content") if len(messages) > 1 else None
        if template_arguments.get("continue_final_message") in (True, "content") and str(begun).startswith("<think>"):
            # Templates for reasoning would put an empty, closed block of thinking before it, or drop it.
            opening = {"continue_final_message": False, "add_generation_prompt": True}
            return _OWN_THINKING.sub("", self.text(messages[:-1], **template_arguments | opening)) + str(begun)
        # Written into the template, as transformers passes no function to it.
        template = _READING_THE_CLOCK.sub(
            lambda call: json.dumps(self._model.started.strftime(call["format"])),
            self._model.tokenizer.get_chat_template(tools=template_arguments.get("tools")),
        )
        arguments = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        return self._images.text(messages, arguments | template_arguments)

    def tokenize(self, text: str, /, *, is_start: bool) -> Tokenized:
        return self._images.tokenize(text, is_start)

    def parse(self, text: str, tools: Sequence[dict[str, Any]], context: str, /) -> ParsedReply:
        tokenizer = self._model.tokenizer
        if getattr(tokenizer, "response_template", None):
            declared = parse_as_declared(tokenizer, text, list(tools), context)
            # It cannot be told to leave calls in the content.
            if tools or not declared.tool_calls:
                return declared
        return parse_in_dialects(dialects_of(str(tokenizer.chat_template)), text, list(tools), context)
