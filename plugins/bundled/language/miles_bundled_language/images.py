"""Images in the model's chat format: from parts of messages to marks in the text, and from those to tokens."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from miles_bundled_vision import IMAGE, Images, Processor, digests_in, image_mark
from miles_bundled_vision.parts import MARK

from miles_core import Attachment, InputError, RunContext, Tokenized

Messages = Sequence[dict[str, Any]]
# A noncharacter, which keeps text that spells a mark or a placeholder from being one. It never becomes a token.
_BREAK = "\ufdd1"
_PROBE = "text-of-a-probe"


def _broken(match: re.Match[str]) -> str:
    return match[0][0] + _BREAK + match[0][1:]


class ImageFormat:
    def __init__(self, context: RunContext) -> None:
        self._context, self._model = context, context.model
        self._size = lru_cache(4096)(Images(context).size)
        spelt = self._model.tokenizer.convert_ids_to_tokens(list(self._model.placeholder_ids))
        self._placeholders = re.compile("|".join(re.escape(own) for own in spelt if own) or "(?!)")

    @cached_property
    def _processor(self) -> Processor:
        processor = Processor(self._model.path, self._context.config)
        self._context.check_attachments(IMAGE)
        return processor

    @cached_property
    def _takes_strings(self) -> bool:
        """Some vision models' templates read only lists of parts, and would leave a text out in silence."""
        if not self._model.placeholder_ids:
            return True
        with suppress(Exception):
            probe = [{"role": "user", "content": _PROBE}]
            return _PROBE in self._model.tokenizer.apply_chat_template(probe, tokenize=False)
        return True

    def text(self, messages: Messages, render: Callable[[Messages], str]) -> str:
        """Have the template write the conversation, and put each image's mark where it has put its token."""
        digests = digests_in(messages)
        token = self._processor.template_token if digests else None
        reserved = re.compile(f"{MARK.pattern}|{re.escape(token)}") if token else MARK
        text = MARK.sub(_broken, render([self._for_the_template(message, reserved) for message in messages]))
        if token is None:
            return text
        first, *pieces = text.split(token)
        if len(pieces) != len(digests):
            raise InputError(
                f"The chat template writes {token} {len(pieces)} times for {len(digests)} images. "
                "It may take no images in messages of some roles."
            )
        return first + "".join(image_mark(digest) + piece for digest, piece in zip(digests, pieces, strict=True))

    def _for_the_template(self, message: dict[str, Any], reserved: re.Pattern[str]) -> dict[str, Any]:
        def as_text(text: str) -> dict[str, str]:
            return {"type": "text", "text": reserved.sub(_broken, text)}

        if message.get("tool_calls") and reserved is not MARK:
            calls = json.dumps(message["tool_calls"], ensure_ascii=False)
            message = message | {"tool_calls": json.loads(reserved.sub(_broken, calls))}
        if isinstance(content := message.get("content"), str):
            return message | {"content": reserved.sub(_broken, content) if self._takes_strings else [as_text(content)]}
        if not isinstance(content, list):
            return message
        changes = {IMAGE: lambda _: {"type": IMAGE}, "text": lambda part: part | as_text(part["text"])}
        return message | {"content": [changes.get(part.get("type"), dict)(part) for part in content]}

    def tokenize(self, text: str, is_start: bool) -> Tokenized:
        """The text is encoded with each image written out, as the processor does, since its ends can join a token."""
        pieces = MARK.split(text)
        digests, pieces[::2] = pieces[1::2], [self._placeholders.sub(_broken, own) for own in pieces[::2]]
        expansions = [self._processor.expansion(self._size(digest)) for digest in digests]
        pieces[1::2] = [own.text for own in expansions]
        first, *others = "".join(pieces).split(_BREAK)
        token_ids = self._model.encode_prompt(first) if is_start else self._model.encode(first)
        token_ids += [token for piece in others for token in self._model.encode(piece)]
        attachments, stop = [], 0
        for digest, expansion in zip(digests, expansions, strict=True):
            start = token_ids.index(self._processor.placeholder_id, stop)
            stop = start + len(expansion.span_ids)
            if tuple(token_ids[start:stop]) != expansion.span_ids:
                raise InputError(f"The tokenizer of {self._model.path} encodes an image otherwise than its processor.")
            attachments.append(Attachment(IMAGE, digest, start, stop))
        return Tokenized(token_ids, tuple(attachments))
