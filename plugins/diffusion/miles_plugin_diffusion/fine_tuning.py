"""Fine-tuning on images: each row's own image takes the place of a drawn one."""

from __future__ import annotations

import asyncio
from itertools import islice
from typing import TYPE_CHECKING

from miles_bundled_data.columns import Example
from miles_bundled_data.mix import source_of
from miles_bundled_data.settings import DataSettings
from miles_bundled_vision.pictures import as_seen, opened

from miles_core import Group, InputError, Prompt, Rollouts, RunContext, Source
from miles_plugin_diffusion.messages import ImageRequest, Job, segments_of

if TYPE_CHECKING:
    from PIL.Image import Image


def source(settings: DataSettings, context: RunContext) -> Source:
    return source_of(settings, context, _to_prompt)


def _to_prompt(row: int, example: Example, settings: DataSettings, context: RunContext) -> tuple[Prompt, int]:
    """The data plugin attaches the row's image."""
    if (count := len(example.files or ())) != 1:
        raise InputError(
            f"{example.origin} has {count} images, and fine-tuning needs one. "
            "For a column with an unusual name, see --multimodal-keys."
        )
    return Prompt(row, str(example.content), [], example.label), 0


def fitted(content: bytes, width: int, height: int) -> Image:
    """Return the image as it is seen, scaled and cropped about its centre to that size."""
    from PIL import ImageOps

    with opened(content) as picture:
        return ImageOps.fit(as_seen(picture), (width, height))


class ImageSchedule:
    """It leaves the episode and the rewards to evaluations."""

    def __init__(self, settings: None, context: RunContext) -> None:
        self._batch_size, self._blobs = context.config.rollout.batch_size, context.blobs

    async def collect(self, rollouts: Rollouts, step: int) -> list[Group]:
        groups = list(islice(iter(rollouts.draw, None), self._batch_size))
        requests = [request for group in groups for request in self._requests_of(group)]
        replies = await asyncio.gather(*map(rollouts.policy.sample, requests))
        for episode, reply in zip((own for group in groups for own in group.episodes), replies, strict=True):
            episode.segments, episode.status, episode.reward = segments_of(reply), "completed", 0.0
        return [group for group in groups if await rollouts.accept(group)]

    def _requests_of(self, group: Group) -> list[ImageRequest]:
        image = self._blobs.get(group.prompt.attachments[0].digest)
        job = Job(group.prompt.text, group.episodes[0].group_seed, 0, image=image)
        return [ImageRequest(job, episode.seed) for episode in group.episodes]
