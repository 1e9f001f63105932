"""The files in which a server gets images: the trainer's pixels, marked with the weights that are to encode them."""

import asyncio
import base64
import io
import secrets
from collections import OrderedDict
from collections.abc import Iterable
from functools import cached_property

import torch
from miles_bundled_vision import Images, Processor, processor_of
from PIL import Image, PngImagePlugin

from miles_core import Attachment, RunContext
from miles_plugin_sglang.starting_model import architecture_of

_KEPT_BYTES = 512 * 2**20


class ImageFiles:
    """SGLang knows an image by its file, and keeps its embeddings across updates. So new weights need new files."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._images = context, Images(context)
        self.renew()

    def renew(self) -> None:
        """Make sure that no server has seen the files that follow."""
        self.mark, self._size = secrets.token_hex(8), 0
        self._urls, self._making = OrderedDict[str, str](), dict[str, asyncio.Task[str]]()

    @cached_property
    def _processor(self) -> Processor:
        return processor_of(self._context.model.path, self._context.config)

    @cached_property
    def _patching(self) -> tuple[int, int]:
        tower = architecture_of(self._context).vision_config
        return tower.patch_size, tower.spatial_merge_size

    async def urls(self, attachments: Iterable[Attachment]) -> list[str]:
        """Return a data URL for each."""
        return await asyncio.gather(*(self._url(own.digest) for own in attachments))

    async def _url(self, digest: str) -> str:
        if digest in self._urls:
            self._urls.move_to_end(digest)
            return self._urls[digest]
        if digest not in self._making:
            self._making[digest] = asyncio.create_task(self._make(digest, self.mark))
        # A group's episodes wait for one task, which none of them may cancel.
        return await asyncio.shield(self._making[digest])

    async def _make(self, digest: str, mark: str) -> str:
        # Loaded here, since transformers' lazy imports are not safe on threads.
        url = await asyncio.to_thread(self._encode, self._processor, self._patching, digest, mark)
        if mark == self.mark:
            del self._making[digest]
            self._urls[digest], self._size = url, self._size + len(url)
            while self._size > _KEPT_BYTES:
                self._size -= len(self._urls.popitem(last=False)[1])
        return url

    def _encode(self, processor: Processor, patching: tuple[int, int], digest: str, mark: str) -> str:
        """Put the processor's patches together again, since a server's own resizing would round differently."""
        (patch, merge), inputs = patching, processor.unscaled_pixels(self._images.open(digest))
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        patches = inputs["pixel_values"].reshape(rows // merge, columns // merge, merge, merge, 3, -1, patch, patch)
        pixels = patches[..., 0, :, :].permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)
        (notes := PngImagePlugin.PngInfo()).add_text("weights", mark)
        picture = Image.fromarray(pixels.to(torch.uint8).numpy())
        picture.save(file := io.BytesIO(), "PNG", compress_level=1, pnginfo=notes)
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
