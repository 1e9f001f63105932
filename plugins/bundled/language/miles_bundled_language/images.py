"""Images in the model's chat format: from parts of messages to marks in the text, and from those to tokens."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from miles_bundled_vision import IMAGE, MARK, Images, Processor, digests_in, image_mark, processor_of

from miles_core import Attachment, InputError, RunContext, Tokenized

Messages = Sequence[dict[str, Any]]
# A noncharacter, which keeps text that spells a mark or a placeholder from being one. It never becomes a token.
_BREAK = "\ufdd1"
_PROBE = "text-of-a-probe"


def _broken(match: re.Match[str]) -> str:
    return match[0][0] + _BREAK + match[0][1:]


def _with_text_broken(value: Any, token: str) -> Any:
    if isinstance(value, str):
        return value.replace(token, token[0] + _BREAK + token[1:])
    if isinstance(value, Mapping):
        return {key: _with_text_broken(own, token) for key, own in value.items()}
    return [_with_text_broken(own, token) for own in value] if isinstance(value, list | tuple) else value


def _with_marks(text: str, token: str, digests: Sequence[str]) -> str:
    """Put the images' marks in the places of the token, in order."""
    first, *pieces = text.split(token)
    return first + "".join(image_mark(digest) + piece for digest, piece in zip(digests, pieces, strict=True))


class ImageFormat:
    def __init__(self, context: RunContext) -> None:
        self._context, self._model = context, context.model
        self._size = lru_cache(4096)(Images(context).size)
        spelt = self._model.tokenizer.convert_ids_to_tokens(list(self._model.placeholder_ids))
        self._placeholders = re.compile("|".join(re.escape(own) for own in spelt if own) or "(?!)")

    @cached_property
    def _processor(self) -> Processor:
        processor = processor_of(self._model.path, self._context.config)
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

    def text(self, messages: Messages, arguments: Mapping[str, Any]) -> str:
        """Have the template write the conversation, and put each image's mark where it has put its token."""
        digests = digests_in(messages)
        token = self._processor.template_token if digests else None
        if token is not None:
            messages = _with_text_broken(messages, token)
            arguments = {**_with_text_broken(arguments, token), "chat_template": arguments["chat_template"]}
        written = self._model.tokenizer.apply_chat_template(list(map(self._for_the_template, messages)), **arguments)
        text = MARK.sub(_broken, str(written))
        if token is None:
            return text
        if (count := text.count(token)) != len(digests):
            raise InputError(
                f"The chat template writes {token} {count} times for {len(digests)} images. "
                "It may take no images in messages of some roles."
            )
        return _with_marks(text, token, digests)

    def _for_the_template(self, message: dict[str, Any]) -> dict[str, Any]:
        if isinstance(content := message.get("content"), str) and not self._takes_strings:
            return message | {"content": [{"type": "text", "text": content}]}
        if not isinstance(content, list):
            return message
        return message | {"content": [{"type": IMAGE} if part.get("type") == IMAGE else part for part in content]}

    @cached_property
    def _delimiters(self) -> tuple[str, str]:
        """They are the special tokens that the template writes around an image, as Qwen's does."""
        tokenizer, around = self._model.tokenizer, {"type": "text", "text": _PROBE}
        if not tokenizer.chat_template:
            return "", ""
        probe = [{"role": "user", "content": [around, {"type": IMAGE}, around]}]
        before, _, after = tokenizer.apply_chat_template(probe, tokenize=False).partition(
            self._processor.template_token
        )
        added = list(tokenizer.get_added_vocab())
        return next(filter(before.endswith, added), ""), next(filter(after.startswith, added), "")

    def _as_the_template_writes(self, text: str) -> str:
        """A text prompt has bare marks. One that was templated beforehand also has the token where each belongs."""
        token, (before, after) = self._processor.template_token, self._delimiters
        if token in text:
            digests, text = MARK.findall(text), MARK.sub("", text)
            if (count := text.count(token)) != len(digests):
                raise InputError(f"The prompt has {token} {count} times, for {len(digests)} images.")
            text = _with_marks(text, token, digests)
        delimited = f"(?:{re.escape(before)})?{MARK.pattern}(?:{re.escape(after)})?"
        return re.sub(delimited, lambda found: before + image_mark(found[1]) + after, text)

    def tokenize(self, text: str, is_start: bool) -> Tokenized:
        """The text is encoded with each image written out, as the processor does, since its ends can join a token."""
        pieces = MARK.split(self._as_the_template_writes(text) if MARK.search(text) else text)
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
