"""The images of a page, each embedded once, within a bound on their size."""

import base64
import hashlib
import io
import os
from pathlib import Path
from typing import Any

from miles_bundled_monitoring.report.choice import spread

MOST_IMAGES, MOST_BYTES = 1000, 8_000_000
_LONGEST_SIDE = 384
# Lossy compression smears an image that is this small.
_LOSSLESS_SIDE = 48


class Thumbnails:
    def __init__(self) -> None:
        self._files: dict[str, Path] = {}
        self._absent: dict[str, str] = {}

    def add_blob(self, folder: Path, digest: str) -> None:
        if fault := _fault(folder, digest):
            self._absent[digest] = f"The image blobs/{digest[:12]}… {fault}."
        else:
            self._files.setdefault(digest, folder / digest)

    def add_file(self, folder: Path, name: str) -> dict[str, str]:
        """Return the part that stands for the file on the page."""
        if fault := _fault(folder, name):
            return {"note": f"The image {name} {fault}."}
        with (folder / name).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        self._files.setdefault(digest, folder / name)
        return {"image": digest}

    def for_the_page(self) -> dict[str, dict[str, Any]]:
        """Return each image by digest, or a note on why it is not there. All get the same share of the bytes."""
        notes = self._absent | dict.fromkeys(self._files, f"An image is left out, as a page holds {MOST_IMAGES:,}.")
        chosen = spread(list(self._files), MOST_IMAGES)
        made = {digest: _thumbnail(self._files[digest], MOST_BYTES // len(chosen)) for digest in chosen}
        return {digest: {"note": note} for digest, note in notes.items()} | made


def _fault(folder: Path, name: str) -> str | None:
    """A page is passed on, so a link must not bring other files of the machine into it."""
    if os.path.dirname(os.path.realpath(folder / name)) != os.path.realpath(folder):
        return "is a link out of its folder, and was not read"
    return None if os.path.isfile(folder / name) else "is missing from the run folder"


def _thumbnail(file: Path, most_bytes: int) -> dict[str, Any]:
    from PIL import Image, ImageOps

    Image.init()
    try:
        # To read EPS, Pillow would run it in Ghostscript.
        with Image.open(file, formats=[name for name in Image.ID if name != "EPS"]) as stored:
            image = ImageOps.exif_transpose(stored).convert("RGBA")
    # Pillow's decoders raise errors of many kinds on a damaged file.
    except Exception:
        return {"note": f"The file {file.parent.name}/{file.name} cannot be read as an image."}
    width, height = image.size
    side = min(_LONGEST_SIDE, max(width, height))
    while True:
        image.thumbnail((side, side))
        image.save(encoded := io.BytesIO(), "WEBP", quality=75, lossless=max(width, height) <= _LOSSLESS_SIDE)
        source = f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        if len(source) <= most_bytes:
            return {"source": source, "width": width, "height": height}
        side = int(side * min(0.9, (most_bytes / len(source)) ** 0.5))
