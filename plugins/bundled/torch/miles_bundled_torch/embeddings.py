"""Attachments of the kind `embedding`: a safetensors blob whose tensor `embedding` is [positions, hidden size]."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from miles_core import Attachment, Blobs, InputError, Placeholder

EMBEDDING = "embedding"


def with_attached(embedded: Tensor, keys: Sequence[int], blobs: Blobs) -> Tensor:
    """Put the attachments' rows in place of the embeddings of their placeholders."""
    places: dict[Attachment, list[tuple[int, int]]] = defaultdict(list)
    for place, key in enumerate(keys):
        if isinstance(key, Placeholder) and key.attachment.kind == EMBEDDING:
            places[key.attachment].append((place, key.row))
    if not places:
        return embedded
    rows = [_read(own, embedded.shape[1], blobs)[[row for _, row in pairs]] for own, pairs in places.items()]
    targets = torch.tensor([place for pairs in places.values() for place, _ in pairs], device=embedded.device)
    return embedded.index_copy(0, targets, torch.cat([own.to(embedded) for own in rows]))


def _read(attachment: Attachment, width: int, blobs: Blobs) -> Tensor:
    try:
        rows = load(blobs.get(attachment.digest))["embedding"]
    except (SafetensorError, KeyError):
        raise InputError(f"The attachment {attachment.digest} is not safetensors with a tensor `embedding`.") from None
    if rows.shape != (expected := (attachment.stop - attachment.start, width)) or not rows.isfinite().all():
        raise InputError(
            f"The attachment {attachment.digest} has the shape {tuple(rows.shape)}. Its span and the model need "
            f"{expected}, of finite numbers."
        )
    return rows
