"""From an image file's bytes to the picture that a person sees in it."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, and starts Ghostscript for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


class ImageError(ValueError):
    """Its message says what is wrong with an image, and goes on from words that name it, as in "is not a file"."""


@contextmanager
def opened(content: bytes | BinaryIO, max_pixels: int | None = None) -> Iterator[Image]:
    """Read only the header. What Pillow raises inside becomes an `ImageError`."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=_FORMATS)
        if max_pixels is not None and picture.width * picture.height > max_pixels:
            raise ImageError(f"has {picture.width} x {picture.height} pixels, above --image-pixel-limit {max_pixels}")
        if picture.mode in ("I", "F"):
            raise ImageError("has 32-bit values, whose range is unknown. Save it with 8 or 16 bits")
        yield picture
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"has more than the {2 * (Image.MAX_IMAGE_PIXELS or 0)} pixels that Pillow opens") from None
    except UnidentifiedImageError:
        raise ImageError(f"is not an image in any of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:
        raise ImageError(f"is damaged: {error}") from None


def as_seen(picture: Image) -> Image:
    """Return it in RGB, upright, and on white. transformers' `load_image` would show what transparency hides."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        # Pillow would clip every value above 255.
        picture = picture.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def upright_size(picture: Image) -> tuple[int, int]:
    from PIL import ExifTags

    # Pillow gives a TIFF's size as turned already.
    is_turned = picture.format != "TIFF" and picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return picture.size[::-1] if is_turned else picture.size


def as_png(picture: Image) -> bytes:
    as_seen(picture).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
