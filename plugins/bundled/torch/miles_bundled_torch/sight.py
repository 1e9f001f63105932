"""What the images in a prefix key change: the embeddings, the rotary positions, and what attends to what."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from miles_bundled_vision import IMAGE, Images
from torch import Tensor

from miles_bundled_torch.family import Family
from miles_bundled_torch.tower import Tower
from miles_core import Attachment, InputError, Placeholder, RunContext


@dataclass(frozen=True)
class _Layout:
    """It describes the span of an image."""

    feature_rows: list[int | None]
    """Each position reads this row of the tower's features, or is text between tiles."""
    positions: Tensor | None
    """They are [axes, span] and count from its start, unless they are those of text."""

    @property
    def shift(self) -> int:
        return 0 if self.positions is None else int(self.positions.max()) + 1 - len(self.feature_rows)


def is_image(key: int) -> bool:
    return isinstance(key, Placeholder) and key.attachment.kind == IMAGE


def _images_in(keys: Sequence[int]) -> Iterator[tuple[int, Attachment]]:
    """Yield each with its place."""
    if keys and min(keys) < 0:
        firsts = ((place, key) for place, key in enumerate(keys) if isinstance(key, Placeholder) and not key.row)
        yield from ((place, key.attachment) for place, key in firsts if is_image(key))


class Sight:
    """Its methods take a sequence's keys from the start, and any model may be asked about keys without images."""

    def __init__(self, module: Any, family: Family, tower: Tower, path: str, context: RunContext) -> None:
        self._module, self._family, self._tower, self._path = module, family, tower, path
        self._size, self._layout = lru_cache(4096)(Images(context).size), lru_cache(256)(self._layout_of_size)

    def _layout_of(self, image: Attachment) -> _Layout:
        if not self._family.sees_images:
            raise InputError(f"The model {self._path} is of no family that sees images.")
        layout = self._layout(self._size(image.digest))
        if (count := len(layout.feature_rows)) != image.stop - image.start:
            raise InputError(
                f"The processor of {self._path} gives the image {image.digest} {count} tokens, "
                f"but its attachment spans {image.stop - image.start}."
            )
        return layout

    def _layout_of_size(self, size: tuple[int, int]) -> _Layout:
        processor = self._tower.processor
        expansion, rows = processor.expansion(size), itertools.count()
        grid = None if expansion.grid is None else torch.tensor([expansion.grid])
        positions = self._family.image_positions(self._module, torch.tensor(expansion.span_ids), grid)
        return _Layout(
            [next(rows) if own == processor.placeholder_id else None for own in expansion.span_ids], positions
        )

    def with_features(self, embedded: Tensor, keys: Sequence[int]) -> Tensor:
        """Put the tower's features in place of the placeholders' embeddings. These keys may be any pieces."""
        places: dict[str, list[tuple[int, int]]] = {}
        image, rows = None, list[int | None]()
        for place, key in enumerate(keys):
            if isinstance(key, Placeholder) and is_image(key):
                if key.attachment is not image:
                    image, rows = key.attachment, self._layout_of(key.attachment).feature_rows
                if (row := rows[key.row]) is not None:
                    places.setdefault(key.attachment.digest, []).append((place, row))
        if not places:
            return embedded
        indices = {digest: torch.tensor(pairs, device=embedded.device).T for digest, pairs in places.items()}
        features = torch.cat([self._features(digest).index_select(0, own[1]) for digest, own in indices.items()])
        widened = torch.nn.functional.pad(embedded, (0, features.shape[1] - embedded.shape[1]))
        return widened.index_copy(0, torch.cat([own[0] for own in indices.values()]), features.to(embedded.dtype))

    def _features(self, digest: str) -> Tensor:
        features, rows = self._tower.features(digest), self._layout(self._size(digest)).feature_rows
        if len(features) != (count := len(rows) - rows.count(None)):
            raise InputError(
                f"The vision tower of {self._path} gives {len(features)} embeddings for an image, but its processor "
                f"writes {count} placeholders. Check the processor's files and --processor-kwargs."
            )
        return features

    def positions(self, spans: Sequence[tuple[Sequence[int], int, int]]) -> Tensor | None:
        """Return [axes, tokens] of the spans (keys, start, stop), or None if each token's position is its index."""
        found = [self._positions(keys[:stop])[:, start:] for keys, start, stop in spans]
        if (axes := max(map(len, found))) == 1:
            return None
        return torch.cat([own.expand(axes, -1) for own in found], 1)

    def _positions(self, keys: Sequence[int]) -> Tensor:
        positions = torch.arange(len(keys))[None]
        for place, image in _images_in(keys):
            if (own := (layout := self._layout_of(image)).positions) is not None:
                positions, stop = positions.expand(len(own), -1).clone(), place + own.shape[1]
                positions[:, place:stop] = positions[0, place].item() + own[:, : len(keys) - place]
                positions[:, stop:] += layout.shift
        return positions

    def shift(self, keys: Sequence[int]) -> int:
        """Return by how much the position of a token after these exceeds its index."""
        return sum(self._layout_of(image).shift for _, image in _images_in(keys))

    def blocks(self, keys: Sequence[int]) -> list[range]:
        """Return the runs of tokens that see each other in both directions."""
        blocks: list[range] = []
        for place, image in _images_in(keys) if self._family.bidirectional_images else ():
            rows = self._layout_of(image).feature_rows[: len(keys) - place]
            for at in (place + at for at, row in enumerate(rows) if row is not None):
                blocks.append(range(blocks.pop().start if blocks and blocks[-1].stop == at else at, at + 1))
        return blocks
