"""How messages and texts refer to a stored image."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from miles_core import Prompt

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


def opening_with_images(prompt: Prompt) -> list[dict[str, Any]]:
    """Return the prompt's messages, or its text as the user's turn, with a part for each image's mark."""
    if prompt.messages or len(pieces := MARK.split(prompt.text)) == 1:
        return prompt.messages or [{"role": "user", "content": prompt.text}]
    parts = [image_part(own) if odd % 2 else {"type": "text", "text": own} for odd, own in enumerate(pieces) if own]
    return [{"role": "user", "content": parts}]
