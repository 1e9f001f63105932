"""Token ids as text, cut where the mask or the weight version changes, and around attachments."""

import os
from contextlib import suppress
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from miles_bundled_monitoring.report.content import PROMPT_CHARACTERS, Content, Part, shortened_parts
from miles_core import Attachment

# A token's text depends on those before it: on a leading space, or on a character's first bytes.
_CONTEXT_TOKENS = 8
_HALF_A_CHARACTER = "\ufffd"
# Templates put a few tokens between the tiles of one image, such as a line break and the tile's place.
_TOKENS_BETWEEN_TILES = 4


def find_tokenizer(models: list[str]) -> Any:
    """Load that of the first folder or hub name that is on this machine, if any. No code of the model's is run."""
    from huggingface_hub import try_to_load_from_cache
    from tokenizers import Tokenizer

    for model in filter(None, models):
        # tokenizers raises plain Exceptions.
        with suppress(Exception):
            name = "tokenizer.json"
            file = Path(model, name) if os.path.isdir(model) else try_to_load_from_cache(model, name)
            if isinstance(file, str | Path):
                return Tokenizer.from_file(str(file))
    return None


class Tokens:
    """These are the tokens of one line of `samples/`. Without a tokenizer they have no text."""

    def __init__(self, sample: dict[str, Any], tokenizer: Any, content: Content) -> None:
        self._ids, self._start = sample["prompt_ids"] + sample["response_ids"], len(sample["prompt_ids"])
        self._mask, self._versions = sample["loss_mask"], sample["versions"]
        if len(self._mask) != len(self._versions) or (self._ids and len(self._mask) != len(sample["response_ids"])):
            raise ValueError("its response_ids, loss_mask and versions differ in length")
        self.are_tokens = bool(self._ids)
        """The positions of another kind of model have no ids."""
        self._tokenizer: Any = tokenizer if self.are_tokens else None
        self._content = content
        self.attachments = sorted((Attachment(**own) for own in sample.get("attachments", ())), key=lambda a: a.start)
        self._attached: list[Attachment | None] = [None] * (self._start + len(self._mask))
        self._later_tiles = set()
        for before, own in zip([None, *self.attachments], self.attachments if self.are_tokens else (), strict=False):
            if own.stop > len(self._ids):
                raise ValueError("an attachment ends after its tokens")
            self._attached[own.start : own.stop] = [own] * (own.stop - own.start)
            if before and self._are_tiles(before, own):
                self._later_tiles.add(own)

    def _are_tiles(self, one: Attachment, other: Attachment) -> bool:
        between = self._mask[max(0, one.stop - self._start) : max(0, other.start - self._start)]
        return one.digest == other.digest and other.start - one.stop <= _TOKENS_BETWEEN_TILES and not any(between)

    def prompt(self) -> list[Part]:
        parts: list[Part] = []
        end = 0
        for attachment, positions in groupby(self._attached[: self._start]):
            start, end = end, end + len(list(positions))
            parts += self._parts(start, end, attachment)
        return shortened_parts(parts, PROMPT_CHARACTERS)

    def response(self, most_tokens: int) -> list[dict[str, Any]]:
        """Return its spans. The middle of a long one is a span that is marked `leftOut`."""
        attached, kept = self._attached[self._start :], most_tokens // 2
        # Placeholders take no room on the page.
        counts = list(accumulate((own is None for own in attached), initial=0))
        cut = range(kept, counts[-1] - kept) if counts[-1] > most_tokens else range(0)
        marks = (
            None if count in cut else (bool(trained), int(version), own)
            for count, trained, version, own in zip(counts[:-1], self._mask, self._versions, attached, strict=True)
        )
        spans: list[dict[str, Any]] = []
        end = self._start
        for mark, positions in groupby(marks):
            start, end = end, end + len(list(positions))
            if mark is None:
                spans.append({"tokens": end - start, "leftOut": True})
            else:
                parts = self._parts(start, end, mark[2])
                spans.append({"tokens": end - start, "trained": mark[0], "version": mark[1], "parts": parts})
        return spans

    def _parts(self, start: int, end: int, attachment: Attachment | None) -> list[Part]:
        if attachment is not None:
            is_shown = attachment.start == start and attachment not in self._later_tiles
            return [self._content.attachment(attachment)] * is_shown
        return [] if self._tokenizer is None else [self._text_between(start, end)]

    def _text_between(self, start: int, end: int) -> str:
        """A character whose bytes lie in two spans goes to the second."""
        context = max(0, start - _CONTEXT_TOKENS)
        before, after = self._decode(context, start).rstrip(_HALF_A_CHARACTER), self._decode(context, end)
        text = after[len(os.path.commonprefix([before, after])) :]
        return text if end == len(self._ids) else text.rstrip(_HALF_A_CHARACTER)

    def _decode(self, start: int, end: int) -> str:
        token_ids = [self._ids[at] for at in range(start, end) if self._attached[at] is None]
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))
