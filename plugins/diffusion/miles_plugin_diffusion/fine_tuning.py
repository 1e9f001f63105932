"""Fine-tuning on images: each row's own image takes the place of a drawn one."""

from __future__ import annotations

import asyncio
import base64
import io
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miles_bundled_data.columns import Example
from miles_bundled_data.mix import source_of
from miles_bundled_data.settings import DataSettings

from miles_core import Group, InputError, Prompt, Rollouts, RunContext, Source
from miles_plugin_diffusion.messages import ImageRequest, Job, segments_of

if TYPE_CHECKING:
    from PIL.Image import Image


def source(settings: DataSettings, context: RunContext) -> Source:
    # Not a default of the setting, which evaluation sets would take over.
    return source_of(replace(settings, label_key=settings.label_key or "image"), context, _to_prompt)


def _to_prompt(row: int, example: Example, settings: DataSettings, context: RunContext) -> tuple[Prompt, int]:
    """Its label says where the image is: in a `path`, or in `bytes` as Base64, which is how Parquet's are read."""
    import PIL.Image

    given = example.label if isinstance(example.label, dict) else {"path": example.label}
    if isinstance(given.get("bytes"), str):
        label = {"bytes": given["bytes"]}
    elif isinstance(given.get("path"), str) and given["path"].strip():
        # A row's place is its file's name, and then what is counted in that.
        folder = Path(example.row.place.rpartition(", ")[0]).parent
        label = {"path": str((folder / Path(given["path"].strip()).expanduser()).absolute())}
    else:
        raise InputError(f"{example.origin}: the image (--label-key) must be a path, but is {example.label!r:.80}.")
    try:
        PIL.Image.open(label.get("path") or io.BytesIO(_content(label))).close()
    except (OSError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"{example.origin}: cannot read its image: {error}") from None
    return Prompt(row, str(example.content), [], label), 0


def _content(label: Any) -> bytes:
    return Path(label["path"]).read_bytes() if "path" in label else base64.b64decode(label["bytes"])


def fitted(content: bytes, width: int, height: int) -> Image:
    """Return the image upright, on white, and scaled and cropped about its centre to that size."""
    import PIL.Image
    from PIL import ImageOps

    image = ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content)))
    if image.mode.startswith("I;16"):
        # Pillow would clip these at 255.
        image = image.point(lambda value: value / 257).convert("L")
    opaque = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return ImageOps.fit(opaque.convert("RGB"), (width, height))


class ImageSchedule:
    """It leaves the episode and the rewards to evaluations."""

    def __init__(self, settings: None, context: RunContext) -> None:
        self._batch_size = context.config.rollout.batch_size

    async def collect(self, rollouts: Rollouts, step: int) -> list[Group]:
        groups = list(islice(iter(rollouts.draw, None), self._batch_size))
        requests = [request for group in groups for request in _requests_of(group)]
        replies = await asyncio.gather(*map(rollouts.policy.sample, requests))
        for episode, reply in zip((own for group in groups for own in group.episodes), replies, strict=True):
            episode.segments, episode.status, episode.reward = segments_of(reply), "completed", 0.0
            # It may be a whole image, which the samples' log is not for.
            episode.prompt = replace(episode.prompt, label=episode.label.get("path"))
        return [group for group in groups if await rollouts.accept(group)]


def _requests_of(group: Group) -> list[ImageRequest]:
    try:
        job = Job(group.prompt.text, group.episodes[0].group_seed, 0, image=_content(group.prompt.label))
    except OSError as error:
        raise InputError(f"Cannot read the image of {group.prompt.place}: {error}") from None
    return [ImageRequest(job, episode.seed) for episode in group.episodes]
