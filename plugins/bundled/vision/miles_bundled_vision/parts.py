"""How messages and texts refer to a stored image."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

IMAGE = "image"
"""This is the kind of attachment whose blob is an image file."""
MARK = re.compile(r"<\|image:([0-9a-f]{64})\|>")


def image_part(digest: str) -> dict[str, str]:
    """Return the part that stands for the image in a message whose content is a list."""
    return {"type": IMAGE, "digest": digest}


def image_mark(digest: str) -> str:
    """Return what stands for the image in a text that is ready for the renderer's `tokenize`."""
    return f"<|image:{digest}|>"


def digests_in(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    """List a conversation's images in order."""
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part["digest"] for parts in contents for part in parts if part.get("type") == IMAGE]
