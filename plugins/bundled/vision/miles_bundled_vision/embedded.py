"""Images that are held in a value itself: as bytes, as base64, in a data URL or as a Pillow image."""

import base64
import re
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from miles_bundled_vision.pictures import ImageError, as_png

_SIGNATURE = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a|BM....\0\0\0\0|II\*\0|MM\0\*|\0...ftypavi[fs]", re.DOTALL
)
_BASE64 = re.compile(r"(?:data:[^,]{0,200};base64,)?([A-Za-z0-9+/]{32})")
_DATA_URL = re.compile(r"\s*data:[^,]{0,200},", re.IGNORECASE)
# In order of preference, as `datasets` keeps the name of a file beside its bytes.
_HOLDING_BYTES = ("bytes", "base64", "data")
_HOLDING_ANY = ("image", "image_url", "source", "url", "path")


def is_picture(value: Any) -> bool:
    """Say whether it is a Pillow image, without importing Pillow."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_image_file(value: Any) -> bool:
    """Say whether it is bytes, base64 or a data URL that begins as an image file does."""
    if isinstance(value, str):
        start = _BASE64.match(value)
        return start is not None and is_image_file(base64.b64decode(start[1]))
    return isinstance(value, bytes) and bool(_SIGNATURE.match(value))


def image_source(value: Any) -> bytes | str | None:
    """Return the file's bytes, or else its path or URL, which is not read. None means that it names no image.

    It takes the image parts of transformers, OpenAI and Anthropic, the structs of `datasets`, and what those hold.
    """
    if isinstance(value, Mapping):
        key = next((key for key in (*_HOLDING_BYTES, *_HOLDING_ANY) if value.get(key)), None)
        if key in _HOLDING_BYTES and isinstance(value[key], str):
            return _decoded(value[key])
        return None if key is None else image_source(value[key])
    if isinstance(value, str):
        return _decoded(value) if _DATA_URL.match(value) or is_image_file(value) else value.strip() or None
    if is_picture(value):
        try:
            return as_png(value)
        except (OSError, ValueError, SystemError) as error:
            raise ImageError(f"is empty or damaged: {error}") from None
    if value is None or isinstance(value, bytes):
        return value
    raise ImageError(f"is {value!r:.80}, which is no path, URL or content of an image file")


def embedded_image(value: Any) -> bytes:
    """Return the bytes that it holds. This is for what agents and environments send, whose paths are never read."""
    if not isinstance(source := image_source(value), bytes):
        raise ImageError("must be given as base64 or a data URL. No path is read, and no URL is fetched")
    return source


def _decoded(text: str) -> bytes:
    if header := _DATA_URL.match(text):
        text = unquote(text[header.end() :])
    text = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ImageError("is not valid base64") from None
