"""The store of attachments' bytes: a folder with one file for each content, named by its SHA-256."""

import hashlib
import re
import shutil
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Self

from miles_core.specs.context import Blobs
from miles_core.storage import atomic
from miles_core.storage.write_errors import writing
from miles_core.types.errors import InputError

BLOBS = "blobs"


class BlobStore(Blobs):
    def __init__(self, folder: Path, mode: int = 0o777) -> None:
        self._folder, self._mode = folder, mode

    @classmethod
    def temporary(cls) -> Self:
        """Make a private store that lasts as long as this object. Its copies in other processes only use it."""
        store = cls(folder := Path(tempfile.gettempdir(), f"miles-blobs-{uuid.uuid4().hex}"), mode=0o700)
        weakref.finalize(store, shutil.rmtree, folder, ignore_errors=True)
        return store

    def put(self, content: bytes) -> str:
        path = self._folder / hashlib.sha256(content).hexdigest()
        if not path.exists():
            with writing(path):
                self._folder.mkdir(self._mode, exist_ok=True)
                atomic.write_bytes(path, content)
                # The next checkpoint's ledger may refer to it.
                atomic.sync(self._folder)
        return path.name

    def get(self, digest: str) -> bytes:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise InputError(f"An attachment has the digest {digest!r:.80}, which context.blobs.put did not give.")
        try:
            content = (self._folder / digest).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the attachment {self._folder / digest}: {error.strerror}.") from None
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError(f"The attachment {self._folder / digest} is damaged: it is not as it was written.")
        return content
