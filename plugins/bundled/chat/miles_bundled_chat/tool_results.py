"""From what a tool returns to the content that the model reads."""

import json
from contextlib import suppress
from typing import Any

from miles_bundled_vision import IMAGE, ImageError, embedded_image, is_image_file, is_picture

from miles_bundled_chat.content import Content, Part, joined


def content_of(result: Any) -> Content:
    """A text stays a text, whatever it spells. An image deep in other values follows their JSON."""
    if isinstance(result, str):
        return result
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(_image_in, items)):
        return joined(([part] if (part := _image_in(own)) else content_of(_text_in(own)) for own in items), "\n")
    images: list[Part] = []

    def spelt(value: Any) -> str:
        if (part := _image_in(value)) is None:
            return str(value)
        images.append(part)
        return f"[image {len(images)}]"

    return joined([json.dumps(result, ensure_ascii=False, default=spelt), images])


def _image_in(item: Any) -> Part | None:
    """TRL's tools return the parts of a message, and MCP's have base64. A part with a path or a URL stays text."""
    if isinstance(item, dict) and item.get("type") in (IMAGE, "image_url", "input_image"):
        with suppress(ImageError):
            item = item[IMAGE] if is_picture(item.get(IMAGE)) else embedded_image(item)
    is_image = is_picture(item) or (isinstance(item, bytes) and is_image_file(item))
    return {"type": IMAGE, IMAGE: item} if is_image else None


def _text_in(item: Any) -> Any:
    return item["text"] if isinstance(item, dict) and item.get("type") == "text" and "text" in item else item
