"""Which columns hold a row's images, and where in its prompt each one stands."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from miles_bundled_vision import IMAGE

from miles_bundled_data.formats.row import folded
from miles_bundled_data.nested import Chat, Message, from_text, holds_something

PLACEHOLDER = "<image>"
_NUMBER = re.compile(r"[0-9]+$")
_AS_TEXT = re.compile(r"""\s*(\[\s*["'{]|\{\s*["'])""")


def in_order(columns: list[str]) -> list[str]:
    """Order image columns that all have a value. Unless they are numbered, they may be one image in two forms."""
    if len(columns) < 2:
        return columns
    numbers = {column: int(number[0]) for column in columns if (number := _NUMBER.search(folded(column)))}
    if len(numbers) < len(columns):
        raise ValueError(
            f"has images in both {columns[0]!r} and {columns[1]!r}. Name what the model is shown, as in "
            f"""--multimodal-keys '{{"image": "{columns[0]}"}}'"""
        )
    return sorted(columns, key=numbers.__getitem__)


def decoded_cell(cell: Any) -> Any:
    """A table holds a list or a struct as text. It may raise ValueError."""
    return from_text(cell) if isinstance(cell, str) and _AS_TEXT.match(cell) else cell


def images_in_cell(cell: Any) -> list[Any]:
    cell = decoded_cell(cell)
    return list(filter(holds_something, cell if isinstance(cell, list) else [cell]))


def has_parts(content: str | Chat) -> bool:
    """A checked message keeps a list as its content only if an image is in it."""
    return type(content) is not str and any(type(own.get("content")) is list for own in content)  # type: ignore[union-attr]


def placed(
    content: str | Chat, images: Sequence[Any], has_column: bool, keep: Callable[[Any], dict[str, str]]
) -> str | Chat:
    """Return the chat with what `keep` makes of each image in its place. `images` are those of the row's columns.

    `<image>` is a placeholder only in data with an image column, and in a chat without image parts.
    """
    chat = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if has_column and not has_parts(chat):
        chat = list(map(_with_placeholders, chat))
    if images and not has_parts(chat):
        chat = _with_leading_places(chat, len(images))
    places = sum(part == {"type": IMAGE} for own in chat if type(own["content"]) is list for part in own["content"])
    if places != len(images):
        raise ValueError(
            f"has places for {places} images in its prompt, but {len(images)} in its columns. "
            "For a column with an unusual name, see --multimodal-keys"
        )
    if not has_parts(chat):
        return content
    remaining = iter(images)

    def filled(part: dict[str, Any]) -> dict[str, Any]:
        return part if part["type"] != IMAGE else keep(part["source"] if "source" in part else next(remaining))

    return [own | {"content": list(map(filled, own["content"]))} if has_parts([own]) else own for own in chat]


def _with_placeholders(message: Message) -> Message:
    if message["role"] == "assistant" or PLACEHOLDER not in message["content"]:
        return message
    pieces = filter(None, re.split(f"({PLACEHOLDER})", message["content"]))
    return message | {
        "content": [{"type": IMAGE} if own == PLACEHOLDER else {"type": "text", "text": own} for own in pieces]
    }


def _with_leading_places(chat: Chat, count: int) -> Chat:
    """As in TRL, they go before the text of the user's first turn."""
    if (first := next((own for own in chat if own["role"] == "user"), None)) is None:
        raise ValueError(f"has images, but neither {PLACEHOLDER} nor a turn of the user to put them in")
    parts = [{"type": IMAGE}] * count + [{"type": "text", "text": first["content"]}]
    return [own | {"content": parts} if own is first else own for own in chat]
