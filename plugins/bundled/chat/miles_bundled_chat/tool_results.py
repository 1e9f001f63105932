"""From what a tool returns to the content that the model reads."""

import json
from typing import Any

from miles_bundled_vision import IMAGE, is_image_file, is_picture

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
    """TRL's tools return the parts of a message."""
    image = item.get(IMAGE) if isinstance(item, dict) and item.get("type") == IMAGE else item
    is_image = is_picture(image) or (isinstance(image, bytes) and is_image_file(image))
    return {"type": IMAGE, IMAGE: image} if is_image else None


def _text_in(item: Any) -> Any:
    return item["text"] if isinstance(item, dict) and item.get("type") == "text" and "text" in item else item
