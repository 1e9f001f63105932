"""Texts with images among them, and conversations as turns, cut to a bounded length."""

import json
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from miles_bundled_monitoring.report.thumbnails import Thumbnails
from miles_core import Attachment

Part = str | dict[str, str]
"""It is a text, `{"image": digest}`, or `{"note": text}` for what cannot be shown."""

PROMPT_CHARACTERS, REPLY_CHARACTERS = 4000, 12000
_MOST_TURNS = 40
_IMAGE_MARK = re.compile(r"<\|image:([0-9a-f]{64})\|>")


def shortened(text: str, most: int) -> str:
    return "".join(map(str, shortened_parts([text], most)))


def shortened_parts(parts: list[Part], most: int) -> list[Part]:
    """Leave out the middle of the text, but no image."""
    total = sum(len(part) for part in parts if isinstance(part, str))
    if total <= most:
        return parts
    head, tail, start = most // 2, total - most // 2, 0
    kept: list[Part] = []
    for part in parts:
        if isinstance(part, str):
            gap = f"\n[… {tail - head:,} characters left out …]\n" * (start <= head < start + len(part))
            kept.append(part[: max(0, head - start)] + gap + part[max(0, tail - start) :])
            start += len(part)
        else:
            kept.append(part)
    return kept


class Content:
    """This turns what a run logged into parts, and asks for a thumbnail of each image among them."""

    def __init__(self, blobs: Path, thumbnails: Thumbnails) -> None:
        self._blobs, self._thumbnails = blobs, thumbnails

    def image(self, digest: str) -> Part:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise ValueError(f"the digest {digest!r:.80} is no SHA-256")
        self._thumbnails.add_blob(self._blobs, digest)
        return {"image": digest}

    def attachment(self, attachment: Attachment) -> Part:
        is_image = attachment.kind == "image"
        return self.image(attachment.digest) if is_image else {"note": f"An attachment of the kind {attachment.kind}"}

    def marked(self, text: str, only: Container[str] | None = None) -> list[Part]:
        """Put images in place of their marks. Where the model wrote, `only` lists those that it was really given."""
        parts: list[Part] = []
        end = 0
        for mark in _IMAGE_MARK.finditer(text):
            if only is None or mark[1] in only:
                parts += [text[end : mark.start()], self.image(mark[1])]
                end = mark.end()
        return [part for part in [*parts, text[end:]] if part]

    def turns(self, messages: list[dict[str, Any]], most: int) -> list[dict[str, Any]]:
        """Return a turn for each message. They share `most` characters, and a long conversation loses its middle."""
        left_out = max(0, len(messages) - _MOST_TURNS)
        half = _MOST_TURNS // 2
        kept = messages[:half] + messages[half + left_out :]
        turns = [self._turn(message, most // len(kept)) for message in kept]
        return [*turns[:half], {"leftOut": left_out}, *turns[half:]] if left_out else turns

    def _turn(self, message: dict[str, Any], most: int) -> dict[str, Any]:
        content, role = message.get("content") or "", str(message["role"])
        given = content if isinstance(content, list) else [content]
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        return {
            "role": role,
            "name": str(message.get("name") or ""),
            "failed": bool(message.get("is_error")),
            "thinking": shortened(str(message.get("reasoning_content") or ""), most),
            "parts": shortened_parts([part for own in given for part in self._parts(own, role)], most),
            "calls": [
                shortened(f"{call['name']}({_text(call.get('arguments', ''))})", max(80, most // len(calls)))
                for call in calls
            ],
        }

    def _parts(self, given: Any, role: str) -> list[Part]:
        kind = given.get("type") if isinstance(given, dict) else None
        if kind == "image" and "digest" in given:
            return [self.image(given["digest"])]
        if kind not in (None, "text"):
            return [{"note": f"A part of the type {kind}"}]
        return self.marked(_text(given["text"] if kind else given), () if role == "assistant" else None)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
