"""Digests of whole files, at the speed of all cores."""

import hashlib
import os
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

_BLOCK_BYTES = 1 << 24
_PLAIN = "sha256:"


def digests_of(files: Collection[Path]) -> dict[Path, str]:
    """Each is the SHA-256 of the SHA-256s of the file's blocks, so that one large file also keeps every core busy."""
    pool = ThreadPoolExecutor()
    try:
        blocks = {
            file: pool.map(partial(_block_digest, file), range(0, file.stat().st_size, _BLOCK_BYTES)) for file in files
        }
        return {file: hashlib.sha256(b"".join(own)).hexdigest() for file, own in blocks.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _block_digest(file: Path, offset: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(offset)
        return hashlib.sha256(stream.read(_BLOCK_BYTES)).digest()


def hub_digest(file: Path) -> str | None:
    """The hub's cache links a large file to a blob that is named by its SHA-256, so that need not be read."""
    blob = Path(os.readlink(file)) if file.is_symlink() else file
    return _PLAIN + blob.name if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name) else None


def has_digest(file: Path, known: str, wanted: str) -> bool:
    """Say whether a file whose digest is `known` has the one `wanted`.

    Either may be the hub's, if a model has moved.
    """
    if known.startswith(_PLAIN) == wanted.startswith(_PLAIN):
        return known == wanted
    if known.startswith(_PLAIN):
        return digests_of([file])[file] == wanted
    with file.open("rb") as stream:
        return _PLAIN + hashlib.file_digest(stream, "sha256").hexdigest() == wanted
