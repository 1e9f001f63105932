"""From the images that a row names or holds to their digests, which are all that a prompt keeps of them."""

import dataclasses
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from miles_bundled_vision import (
    IMAGE,
    ImageError,
    Images,
    check_header,
    embedded_image,
    image_mark,
    image_part,
    image_source,
    is_image_file,
    is_url,
    read_image,
    vision_settings,
)

from miles_bundled_data.columns import Example
from miles_bundled_data.image_places import decoded_cell, images_in_cell, placed
from miles_bundled_data.nested import Chat
from miles_core import InputError, RunContext, redact

DECODED_BYTES = 50_000_000
"""A quick check decodes image files until they add up to this, and reads only the headers of the others."""


class ImageLoader:
    def __init__(self, context: RunContext) -> None:
        self._images, self._settings, self._blobs = Images(context), vision_settings(context.config), context.blobs
        self._decoded = 0

    def load(self, example: Example) -> Example:
        """Return the example with a digest for each image. They can then be rendered, but are not stored yet."""
        if example.image_cells is None:
            return example
        files: dict[str, bytes] = {}

        def digest_of(source: bytes | str) -> str:
            content = self._content(source, example)
            files[digest := self._images.note(content)] = content
            return digest

        def unchecked(content: bytes) -> str:
            files[digest := hashlib.sha256(content).hexdigest()] = content
            return digest

        return dataclasses.replace(_with_digests(example, digest_of, unchecked), files=files)

    def store(self, example: Example) -> None:
        for content in example.files.values() if example.files else ():
            self._blobs.put(content)

    def check_quickly(self, example: Example) -> Example:
        """Return it as `load` does, but with digests that stand for nothing."""

        def check(source: bytes | str) -> str:
            if self._decoded < DECODED_BYTES and (isinstance(source, bytes) or not is_url(source)):
                self._decoded += len(self._images.checked(self._content(source, example)))
            else:
                check_header(source, example.row.folder, self._settings)
            return "0" * 64

        return example if example.image_cells is None else _with_digests(example, check, lambda _: "0" * 64)

    def identified(self, example: Example) -> Example:
        """Return it as `load` does, without decoding. A URL stands for its image, or a resume would fetch them all."""

        def digest_of(source: bytes | str) -> str:
            is_remote = isinstance(source, str) and is_url(source)
            return hashlib.sha256(str(source).encode() if is_remote else self._content(source, example)).hexdigest()

        return _with_digests(example, digest_of, digest_of)

    def _content(self, source: bytes | str, example: Example) -> bytes:
        return source if isinstance(source, bytes) else read_image(source, example.row.folder, self._settings)


def _with_digests(example: Example, shown: Callable[[bytes | str], str], other: Callable[[bytes], str]) -> Example:
    """`shown` gives the digest of an image in the prompt, and `other` of one that any column holds."""
    digests: dict[bytes | str, str] = {}

    def part_of(value: Any) -> dict[str, str]:
        source = None
        try:
            if (source := image_source(value)) is None:
                raise ImageError("has no path, URL or bytes")
            if source not in digests:
                digests[source] = shown(source)
        except ImageError as error:
            name = f"the image {redact(source)!r:.200}" if isinstance(source, str) else f"image {len(digests) + 1}"
            raise InputError(f"{example.origin}: {name} {error}.") from None
        return image_part(digests[source])

    def without_files(value: Any) -> Any:
        if isinstance(value, dict) and not is_image_file(value.get("bytes")):
            return {key: without_files(own) for key, own in value.items()}
        if isinstance(value, list):
            return list(map(without_files, value))
        if isinstance(value, str) and "base64" in value:
            # A table holds a chat or a list of images as text.
            with suppress(ValueError):
                if (nested := decoded_cell(value)) is not value:
                    return without_files(nested)
        if not isinstance(value, dict) and not is_image_file(value):
            return value
        content = embedded_image(value)
        return image_part(digests.get(content) or other(content))

    try:
        cells = {column: images_in_cell(cell) for column, cell in (example.image_cells or {}).items()}
        given = [image for images in cells.values() for image in images]
        content = placed(example.content, given, example.has_image_column, part_of) if example.content else ""
        columns = without_files(example.columns)
        for column in cells.keys() & columns.keys():
            parts = list(map(part_of, cells[column]))
            columns[column] = parts if isinstance(decoded_cell(example.columns[column]), list) else parts[0]
        label, metadata, variables = without_files([example.label, example.metadata, example.template_variables])
    except ImageError as error:
        raise InputError(f"{example.origin} holds an image that {error}.") from None
    except ValueError as error:
        raise InputError(f"{example.origin} {error}.") from None
    if isinstance(example.content, str) and not isinstance(content, str):
        content = _with_marks(content)
    return Example(example.row, content, label, metadata, example.tools, variables, columns)


def _with_marks(chat: Chat) -> str:
    return "".join(image_mark(own["digest"]) if own["type"] == IMAGE else own["text"] for own in chat[0]["content"])
