"""A run's images, which are kept once each among its blobs."""

from __future__ import annotations

import base64
import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from miles_bundled_vision.locations import check_file_size
from miles_bundled_vision.parts import IMAGE, digests_in, opening_with_images
from miles_bundled_vision.pictures import as_png, as_seen, opened, upright_size
from miles_bundled_vision.settings import vision_settings
from miles_core import Episode, RunContext

if TYPE_CHECKING:
    from PIL.Image import Image

# By digest, so they hold for every run in the process.
_NOTED_SIZES = OrderedDict[str, tuple[int, int]]()
_MOST_NOTED = 1 << 14


class Images:
    """It stores images and opens them again. A message refers to one with `image_part(digest)`."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._settings = context, vision_settings(context.config)

    def checked(self, image: bytes | Image) -> bytes:
        """Return the file's bytes, or raise `ImageError` if it is broken or past a limit."""
        content = image if isinstance(image, bytes) else as_png(image)
        check_file_size(len(content), self._settings)
        with opened(content, self._settings.pixel_limit) as picture:
            picture.load()
        return content

    def store(self, image: bytes | Image) -> str:
        """Check a file's bytes or a Pillow image, keep it, and return its digest."""
        return self._context.blobs.put(self.checked(image))

    def note(self, content: bytes) -> str:
        """Check a file and return its digest, without storing it. A prompt with it can be tokenised right after."""
        digest = hashlib.sha256(content).hexdigest()
        with opened(self.checked(content)) as picture:
            _NOTED_SIZES[digest] = upright_size(picture)
        _NOTED_SIZES.move_to_end(digest)
        if len(_NOTED_SIZES) > _MOST_NOTED:
            _NOTED_SIZES.popitem(last=False)
        return digest

    def open(self, digest: str) -> Image:
        """Return the image as the model is shown it: in RGB, upright, and on white where it is transparent."""
        with opened(self._context.blobs.get(digest)) as picture:
            return as_seen(picture)

    def size(self, digest: str) -> tuple[int, int]:
        """Return the width and height of what `open` gives."""
        if (noted := _NOTED_SIZES.get(digest)) is not None:
            return noted
        with opened(self._context.blobs.get(digest)) as picture:
            return upright_size(picture)

    def data_url(self, digest: str) -> str:
        """Return a data URL for a server, which shows what `open` gives. A plain PNG or JPEG file stays as it is."""
        with opened(content := self._context.blobs.get(digest)) as picture:
            kind = str(picture.format).lower()
            if (
                kind not in ("png", "jpeg")
                or picture.mode != "RGB"
                or picture.has_transparency_data
                or picture.getexif()
            ):
                kind, content = "png", as_png(picture)
        return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"

    def for_a_server(self, messages: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the messages with each image as OpenAI's `image_url` part."""

        def sent(part: dict[str, Any]) -> dict[str, Any]:
            is_image = part.get("type") == IMAGE
            return {"type": "image_url", "image_url": {"url": self.data_url(part["digest"])}} if is_image else part

        return [
            own | {"content": list(map(sent, own["content"]))} if isinstance(own.get("content"), list) else own
            for own in messages
        ]

    def of(self, episode: Episode) -> list[Image]:
        """Return the images that the model saw in the episode's last segment, in order."""
        return list(map(self.open, digests_of(episode)))


def digests_of(episode: Episode) -> list[str]:
    """List the images of the episode's last segment. A prompt that `miles score` has not tokenised gives its own."""
    if (segment := episode.segments[-1]).prompt_ids or segment.attachments:
        return [own.digest for own in segment.attachments if own.kind == IMAGE]
    return digests_in(opening_with_images(episode.prompt))
