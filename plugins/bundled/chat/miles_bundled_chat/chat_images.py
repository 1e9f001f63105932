"""Taking images into a conversation, which then holds only their digests."""

import hashlib
from typing import Any

from miles_bundled_vision import IMAGE, Images, embedded_image, image_mark, image_part

from miles_bundled_chat.content import Content, Part
from miles_core import InputError, RunContext


class TakesNoImages(InputError):
    """The run's model, renderer, engine or trainer takes no images."""


class ChatImages:
    """It serves one episode, whose agent may send the same images with every turn."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._images, self._stored = context, Images(context), set[str]()

    def stored(self, content: Content) -> Content:
        """Store the images that its parts hold, and put their digests in their places.

        It raises `ImageError` for one that is broken, past a limit, or only named by a path or a URL.
        """
        if isinstance(content, str):
            return content
        return [part if part.get("type") == "text" or _is_stored(part) else self._part(part) for part in content]

    def _part(self, given: Part) -> Part:
        if given.get("type") not in (IMAGE, "image_url", "input_image"):
            raise ValueError(f"a message may hold only text and images, not {given.get('type')!r:.80}")
        if (digest := hashlib.sha256(file := embedded_image(given)).hexdigest()) not in self._stored:
            self._images.note(file)
            try:
                # The processor may refuse its size, which must not come out only in the next turn.
                attachments = self._context.renderer.tokenize(image_mark(digest), is_start=False).attachments
            except InputError as error:
                raise TakesNoImages(f"A message has an image. {error}") from None
            if not attachments:
                raise TakesNoImages("A message has an image, but the run's renderer takes none.")
            self._stored.add(self._context.blobs.put(file))
        return image_part(digest)


def _is_stored(part: dict[str, Any]) -> bool:
    return part.get("type") == IMAGE and "digest" in part
