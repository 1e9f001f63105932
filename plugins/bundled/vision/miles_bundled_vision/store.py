"""A run's images, which are kept once each among its blobs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from miles_bundled_vision.parts import IMAGE
from miles_bundled_vision.pictures import ImageError, as_png, as_seen, opened, upright_size
from miles_bundled_vision.settings import vision_settings
from miles_core import Episode, RunContext

if TYPE_CHECKING:
    from PIL.Image import Image


class Images:
    """It stores images and opens them again. A message refers to one with `image_part(digest)`."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._settings = context, vision_settings(context.config)

    def checked(self, image: bytes | Image) -> bytes:
        """Return the file's bytes, or raise `ImageError` if it is broken or past a limit."""
        content = image if isinstance(image, bytes) else as_png(image)
        if len(content) > self._settings.max_mib * 2**20:
            raise ImageError(f"has {len(content) / 2**20:.3g} MiB, above --image-file-limit-mib")
        with opened(content, self._settings.max_pixels) as picture:
            picture.load()
        return content

    def store(self, image: bytes | Image) -> str:
        """Check a file's bytes or a Pillow image, keep it, and return its digest."""
        return self._context.blobs.put(self.checked(image))

    def open(self, digest: str) -> Image:
        """Return the image as the model is shown it: in RGB, upright, and on white where it is transparent."""
        with opened(self._context.blobs.get(digest)) as picture:
            return as_seen(picture)

    def size(self, digest: str) -> tuple[int, int]:
        """Return the width and height of what `open` gives."""
        with opened(self._context.blobs.get(digest)) as picture:
            return upright_size(picture)

    def of(self, episode: Episode) -> list[Image]:
        """Return the images that the model saw in the episode's last segment, in order."""
        return [self.open(own.digest) for own in episode.segments[-1].attachments if own.kind == IMAGE]
