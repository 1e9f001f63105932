"""Chats, and the other nested values that a table can only hold as text."""

import ast
import json
import math
import re
import sys
import unicodedata
from contextlib import suppress
from typing import Any, cast

from miles_bundled_vision import IMAGE

from miles_bundled_data.formats.json_rows import DECODER
from miles_bundled_data.formats.row import MAX_DEPTH, folded, is_too_deep

Message = dict[str, Any]
Chat = list[Message]
OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
_SPEAKERS = _ROLES | {*OTHER_ROLES, "function_call"}
_MEDIA = re.compile(
    r"((decoded|input|question|problem|prompt)_)?(image|img|picture|photo|audio|video)s?"
    r"(_?(url|path|file|filename|bytes|base64|[0-9]+)s?)?|multi_?modal_(inputs|data)"
)
_NO_IMAGE = re.compile("audio|video|modal")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_IMAGE_PARTS = (IMAGE, "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64", "bytes", "data", "source", "file_id")
_CHAT_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](?:(?:role|content)["']\s*:|from["']\s*:\s*["']\w+["']\s*,\s*["']value["'])"""
)
_OBJECTS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["']""")
# Python takes `['a' 'b']`, as numpy prints it, for one text.
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_TEXTS = re.compile(rf"""{_QUOTED}(?P<runs_on>\s*["'])?""")


def from_text(text: str) -> Any:
    """Read JSON, or a Python literal as pandas writes one to CSV. Anything else raises ValueError."""
    try:
        try:
            value = DECODER.decode(text)
        except ValueError:
            if any(match["runs_on"] for match in _TEXTS.finditer(text)):
                raise
            value = json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if (most := sys.get_int_max_str_digits()) and re.search(f"(?<![0-9])[0-9]{{{most + 1}}}", text):
            raise ValueError(f"holds a number with more than the limit of {most} digits") from None
        raise ValueError(f"holds {text!r:.80}, which should be a JSON object or list") from None
    if len(text) > 2 * MAX_DEPTH and is_too_deep(value):
        raise ValueError(f"is nested deeper than the limit of {MAX_DEPTH} levels")
    return value


def chat_or_same(value: Any) -> Any:
    if type(value) is not str or not _OBJECTS_AS_TEXT.match(value):
        return value
    if _CHAT_AS_TEXT.match(value):
        return from_text(value)
    # A message's keys may come in any order, but other lists of objects are text.
    with suppress(ValueError):
        first = (chat := from_text(value))[0]
        if isinstance(first, dict) and ({"role", "content"} <= first.keys() or _is_from_a_speaker(first)):
            return chat
    return value


def _is_from_a_speaker(turn: dict[str, Any]) -> bool:
    return "value" in turn and _tidied(str(turn.get("from"))) in _SPEAKERS


def is_missing(value: Any) -> bool:
    """A missing value that has passed through pandas is NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def checked_prompt(value: Any) -> str | Chat:
    """Return the prompt, or raise ValueError with the rest of a sentence."""
    value = chat_or_same(value)
    if isinstance(value, str) and value.strip():
        return _encodable(value)
    if not isinstance(value, list) or not value:
        raise ValueError(f"must be a text or a list of messages, and not empty, but is {value!r:.80}")
    return [checked_message(message) for message in value]


def _encodable(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"holds {text[error.start]!a}, which is half of a character") from None
    return text


def names_media(name: str) -> bool:
    return bool(_MEDIA.fullmatch(folded(name)))


def names_images(name: str) -> bool:
    return names_media(name) and not _NO_IMAGE.search(folded(name))


def holds_something(value: Any) -> bool:
    """A table spells an empty value in several ways."""
    if isinstance(value, list):
        return any(map(holds_something, value))
    if isinstance(value, dict):
        return any(map(holds_something, value.values()))
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}", "null", "None")
    return not is_missing(value)


def _tidied(role: str) -> str:
    return unicodedata.normalize("NFKC", role).strip(" .:").lower()


def _from_sharegpt(turn: dict[str, Any]) -> Message:
    if (speaker := _tidied(str(turn["from"]))) not in _SPEAKERS:
        raise ValueError(f"holds a turn from {turn['from']!r:.80}, which is none of {', '.join(sorted(_SPEAKERS))}")
    return {"role": speaker, "content": turn.get("value")} | {
        k: v for k, v in turn.items() if k not in ("from", "value")
    }


def checked_message(message: Any) -> Message:
    if type(message) is dict and "from" in message and "role" not in message:
        message = _from_sharegpt(message)
    role, content = (message.get("role"), message.get("content")) if type(message) is dict else (None, None)
    if (
        type(role) is not str
        or not role
        or (content is None and not (message.get("tool_calls") or message.get("function_call")))
    ):
        raise ValueError(f"holds {message!r:.80}, which is not a message with a role and content")
    for key in message if len(message) > 2 else ():
        if names_media(key) and holds_something(message[key]):
            if key != "images" or not isinstance(message[key], list) or not isinstance(content, str):
                raise ValueError(f"holds a message with {key!r}, but the model is shown only its content")
            # Ollama's form.
            content = [*({"type": IMAGE, IMAGE: own} for own in message[key]), {"type": "text", "text": content}]
            message = {name: own for name, own in message.items() if name != key}
    # A template would print `User` as it stands, or pass the message over.
    if role not in _ROLES and (usual := _tidied(role)) in _ROLES:
        message = message | {"role": usual}
    if type(content) is str:
        _encodable(content)
    elif content is not None:
        if not isinstance(content, list):
            raise ValueError(f"holds the content {content!r:.80}, which is not text or a list of parts")
        parts = list(map(_checked_part, content))
        # The template of a text model would print a list of parts as Python does.
        is_text = all(part["type"] == "text" for part in parts)
        message = message | {"content": "".join(part["text"] for part in parts) if is_text else parts}
    return cast("Message", message)


def _checked_part(part: Any) -> dict[str, Any]:
    """An image's part gets a `source`, unless it is a place for one of the row's images."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "input_text") and isinstance(part.get("text"), str):
        return {"type": "text", "text": _encodable(part["text"])}
    if kind not in _IMAGE_PARTS:
        raise ValueError(f"holds the part {part!r:.80}, which is not text or an image. The model is shown only those")
    return {"type": IMAGE} | ({"source": part} if any(part.get(key) for key in _SOURCE_KEYS) else {})


def plain_text(prompt: str | Chat) -> str:
    """Return what stands for a prompt where no chat template is at hand."""
    return prompt if isinstance(prompt, str) else "\n".join([_text_of(message.get("content")) for message in prompt])


def _text_of(content: str | list[dict[str, Any]] | None) -> str:
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""
