"""A message's content: a text, or a list of parts if there is an image in it."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

Part = dict[str, Any]
Content = str | list[Part]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def joined(contents: Iterable[Content], separator: str = "") -> Content:
    """Put contents one after another. The separator goes only between two texts."""
    parts = [part for own in contents for part in ([text_part(own)] if isinstance(own, str) else own)]
    if all(map(_is_text, parts)):
        return separator.join(part["text"] for part in parts)
    merged: list[Part] = []
    for is_text, run in groupby(parts, _is_text):
        if not is_text:
            merged += run
        elif text := separator.join(part["text"] for part in run):
            merged.append(text_part(text))
    return merged


def with_text(content: Content, change: Callable[[str], str]) -> Content:
    """Apply `change` to each text in it."""
    if isinstance(content, str):
        return change(content)
    return [text_part(change(part["text"])) if _is_text(part) else part for part in content]


def text_of(content: Content, image: str = "") -> str:
    """Return its text, with `image` for each image."""
    return content if isinstance(content, str) else "".join(own["text"] if _is_text(own) else image for own in content)


def images_in(content: Content) -> list[Part]:
    return [] if isinstance(content, str) else [part for part in content if not _is_text(part)]


def shortened(content: Content, limit: int) -> Content:
    """Each text that is longer than the limit loses its middle."""
    half = limit // 2
    return with_text(content, lambda text: text if len(text) <= limit else f"{text[:half]}\n[...]\n{text[-half:]}")


def _is_text(part: Part) -> bool:
    return part.get("type") == "text"
