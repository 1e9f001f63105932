"""The episodes. Each draws one image, and they differ in the positions that they leave to train on."""

import dataclasses
import random
from typing import Any

from miles_core import Episode, Policy, RunContext
from miles_plugin_diffusion.messages import Drawn, ImageRequest, Job, segments_of
from miles_plugin_diffusion.output import OUTPUT, Output
from miles_plugin_diffusion.settings import DiffusionSettings, NftSettings, SdeSettings


class Drawing:
    """A temperature of 0, which evaluations have, asks for the pipeline's own image: no noise, and no position."""

    def __init__(self, settings: Any, context: RunContext) -> None:
        self._settings, self._diffusion = settings, context.config.section(DiffusionSettings)

    def _for_training(self, job: Job) -> Job:
        return job

    async def __call__(self, episode: Episode, policy: Policy) -> None:
        job = Job(episode.prompt.text, episode.group_seed, self._diffusion.num_steps)
        if episode.sampling.temperature:
            job = self._for_training(job)
        else:
            job = dataclasses.replace(job, steps=self._diffusion.eval_num_steps or job.steps)
        reply = await policy.sample(ImageRequest(job, episode.seed))
        assert isinstance(reply, Drawn)
        assert reply.image is not None
        episode.segments = segments_of(reply) or episode.segments
        episode.metadata[OUTPUT], episode.status = Output(reply.image), "completed"


class FlowGrpo(Drawing):
    _settings: SdeSettings

    def _for_training(self, job: Job) -> Job:
        sde, allowed = self._settings, self._settings.range_of(job.steps)
        count = sde.num_steps or len(allowed)
        # One window for the group, so that its advantages compare like with like.
        first = random.Random(job.group_seed).randint(allowed.start, allowed.stop - count)
        window = range(first, first + count)
        return dataclasses.replace(job, noisy_steps=window, sde_type=sde.type, noise_level=sde.noise_level)


class Nft(Drawing):
    _settings: NftSettings

    def _for_training(self, job: Job) -> Job:
        return dataclasses.replace(job, renoised=max(1, int(round(job.steps * self._settings.timestep_fraction, 6))))
