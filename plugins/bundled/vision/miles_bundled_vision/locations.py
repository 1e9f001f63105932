"""Reading the images that the user's data names by a path or a URL."""

import re
import string
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote

from miles_bundled_vision.pictures import ImageError, opened
from miles_bundled_vision.settings import VisionSettings

FETCH_SECONDS = 30.0
_URL = re.compile(r"https?://", re.IGNORECASE)


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def check_file_size(size: int, settings: VisionSettings) -> None:
    if size > settings.file_limit_mib * 2**20:
        raise ImageError(f"is a file above --image-file-limit-mib {settings.file_limit_mib:g}")


def read_image(location: str, folder: Path, settings: VisionSettings) -> bytes:
    """A relative path counts from `folder`, or else from the working directory."""
    if not is_url(location):
        with _file(location, folder, settings) as file:
            return file.read()
    _check_urls(settings)
    return _fetch(location, settings)


def check_header(source: bytes | str, folder: Path, settings: VisionSettings) -> None:
    """Find what is wrong with an image without decoding or fetching it."""
    if isinstance(source, bytes):
        check_file_size(len(source), settings)
        with opened(source, settings.pixel_limit):
            return
    if is_url(source):
        _check_urls(settings)
        return
    with _file(source, folder, settings) as file, opened(file, settings.pixel_limit):
        return


def _check_urls(settings: VisionSettings) -> None:
    if not settings.allow_urls:
        raise ImageError("is a URL, which is fetched only with --image-allow-urls")


@contextmanager
def _file(location: str, folder: Path, settings: VisionSettings) -> Iterator[BinaryIO]:
    name = unquote(location.removeprefix("file://")) if location.startswith("file://") else location
    try:
        # The second spelling is for data that was written on Windows.
        paths = [
            start / Path(own).expanduser() for start in (folder, Path()) for own in (name, name.replace("\\", "/"))
        ]
        if (path := next((own for own in paths if own.is_file()), None)) is None:
            raise ImageError("is not a file" + ("" if Path(name).is_absolute() else f" in {folder.absolute()}"))
        check_file_size(path.stat().st_size, settings)
        with path.open("rb") as file:
            yield file
    except (OSError, RuntimeError) as error:
        raise ImageError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _fetch(url: str, settings: VisionSettings) -> bytes:
    """A socket's time limit is for each read, so the deadline is kept by waiting for a thread."""
    from http.client import HTTPException
    from urllib.request import urlopen

    outcome = Future[bytes]()

    def download() -> None:
        try:
            with urlopen(quote(url, safe=string.punctuation), timeout=FETCH_SECONDS) as response:
                outcome.set_result(response.read(int(settings.file_limit_mib * 2**20) + 1))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=download, name="image-download", daemon=True).start()
    try:
        content = outcome.result(FETCH_SECONDS)
    except TimeoutError:
        raise ImageError(f"was not fetched within {FETCH_SECONDS:g} s") from None
    except (OSError, HTTPException, ValueError) as error:
        raise ImageError(f"cannot be fetched: {error}") from None
    check_file_size(len(content), settings)
    return content
