"""Data that stands at a span of tokens, such as an image or an embedding."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from miles_core.types.errors import InputError


@dataclass(frozen=True)
class Attachment:
    """An attachment refers to a blob that the model reads in place of the tokens from `start` up to `stop`."""

    kind: str
    """It says how to read the blob. Engines and trainers list the kinds that they take in `Provider.attachments`."""
    digest: str
    """This is what `context.blobs.put` returned for its bytes."""
    start: int
    stop: int

    def __post_init__(self) -> None:
        if not 0 <= self.start <= self.stop:
            raise ValueError(f"an attachment cannot span the positions from {self.start} up to {self.stop}")

    def shifted(self, offset: int) -> Attachment:
        """Return the same attachment, that many positions later."""
        return dataclasses.replace(self, start=self.start + offset, stop=self.stop + offset)


def check_kind(kind: str, known: Sequence[str], reader: str) -> None:
    if kind not in known:
        raise InputError(
            f"{reader} cannot read attachments of the kind {kind!r}. It reads: {', '.join(known) or 'none'}."
        )


class Placeholder(int):
    """In a prefix key, this negative number stands for one row of an attachment."""

    attachment: Attachment
    row: int
    token_id: int

    @classmethod
    def of(cls, attachment: Attachment, row: int, token_id: int) -> Self:
        """For the core: make the number from all that decides what the model reads there."""
        content = f"{attachment.kind}/{attachment.digest}/{row}/{token_id}".encode()
        key = cls(-1 - int.from_bytes(hashlib.blake2b(content, digest_size=16).digest()))
        key.attachment, key.row, key.token_id = attachment, row, token_id
        return key


def prefix_key(token_ids: Sequence[int], attachments: Iterable[Attachment]) -> list[int]:
    """Return the ids with a `Placeholder` at each attached position.

    Two sequences may share a computed prefix only as far as their keys are equal, so caches must use these, not ids.
    """
    keys = list(token_ids)
    for attachment in attachments:
        span = range(attachment.start, attachment.stop)
        if not span or span.stop > len(keys) or min(keys[span.start : span.stop]) < 0:
            raise ValueError(f"{attachment} is empty, overlaps another, or ends after the {len(keys)} tokens")
        keys[span.start : span.stop] = [Placeholder.of(attachment, row, keys[at]) for row, at in enumerate(span)]
    return keys
