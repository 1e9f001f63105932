"""Drawing a batch of images with a loaded pipeline, and recording the positions to train on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from miles_core import InputError, MilesError, Record
from miles_plugin_diffusion import positions
from miles_plugin_diffusion.fine_tuning import fitted
from miles_plugin_diffusion.kind import DiffusionModel
from miles_plugin_diffusion.messages import Drawn, Job
from miles_plugin_diffusion.pipeline_files import TRANSFORMER
from miles_plugin_diffusion.positions import NEGATIVE, PROMPT, Step
from miles_plugin_diffusion.prediction import predict

HOST = torch.device("cpu")
_CACHED_PROMPTS = 64


class Painter:
    """Its methods compute, and so belong on the compute thread."""

    def __init__(self, kind: DiffusionModel, device: torch.device, dtype: torch.dtype, offloads: bool) -> None:
        self._kind, self._device, self._dtype, self._offloads = kind, device, dtype, offloads
        self._pipeline = kind.pipeline.load(dtype)
        self.transformer, self._vae = self._pipeline.transformer, self._pipeline.vae
        parts = {name: own for name, own in self._pipeline.components.items() if isinstance(own, torch.nn.Module)}
        self._encoders = [own for name, own in parts.items() if name not in (TRANSFORMER, "vae")]
        self._encoded: dict[str, dict[str, Record]] = {}
        self._sigmas: dict[int, list[float]] = {}
        if device.type == "cuda":
            # A whole group's activations at the image's size would be the run's peak of memory.
            self._vae.enable_slicing()
        self.move(device)

    def move(self, device: torch.device) -> None:
        for model in (self.transformer, *(() if self._offloads else (self._vae, *self._encoders))):
            model.to(device)

    @contextmanager
    def _on_the_device(self, models: list[Any]) -> Iterator[None]:
        moving = models if self._offloads else []
        try:
            for model in moving:
                model.to(self._device)
            yield
        finally:
            for model in moving:
                model.to(HOST)

    def _conditioning(self, prompts: dict[str, str], upcoming: Iterable[str]) -> dict[str, Record]:
        """When a prompt is new, those that wait are encoded too, so that offloaded encoders move once for all."""
        if not self._encoded.keys() >= set(prompts.values()):
            wanted = list(dict.fromkeys([*prompts.values(), *upcoming]))[:_CACHED_PROMPTS]
            with self._on_the_device(self._encoders):
                fresh = {own: self._encoded.pop(own) if own in self._encoded else self._encode(own) for own in wanted}
            self._encoded = dict([*self._encoded.items(), *fresh.items()][-_CACHED_PROMPTS:])
        return {prefix + name: own for prefix, text in prompts.items() for name, own in self._encoded[text].items()}

    def _encode(self, text: str) -> dict[str, Record]:
        # Alone, so that no other prompt changes its rounding.
        found = self._kind.family.encode(self._pipeline, text, self._kind.prompt_tokens, self._device)
        return {name: Record(0, own.float().cpu().numpy()) for name, own in found.items()}

    @torch.no_grad()
    def draw(
        self, job: Job, seeds: list[int], version: int, records: Iterable[str], upcoming: Iterable[str] = ()
    ) -> list[Drawn]:
        """Return a reply for each seed, with those records. `upcoming` are the prompts of the next batches."""
        kind, prompts = self._kind, {PROMPT: job.prompt}
        if kind.is_guided and job.image is None:
            prompts[NEGATIVE] = kind.settings.negative_prompt
        conditioning = self._conditioning(prompts, upcoming)
        texts = {name: torch.from_numpy(own.values).to(self._device, self._dtype) for name, own in conditioning.items()}
        batch = Batch(
            lambda latents, step: predict(kind.family, self.transformer, self._dtype, latents, step, texts),
            seeds,
            kind.latent_shape,
            self._device,
        )
        images: list[Image | None] = [None] * len(seeds)
        if job.image is not None:
            batch.noise_again(self._latent_of(job), positions.regression_step(self._random_sigmas(batch), 1.0))
        else:
            if job.steps not in self._sigmas:
                self._sigmas[job.steps] = kind.sigmas(job.steps)
            latents = batch.denoise(job, sigmas := self._sigmas[job.steps], kind.guidance)
            for sigma in sigmas[: job.renoised]:
                batch.noise_again(latents, positions.regression_step(sigma, kind.guidance))
            images = images if job.is_probe else self._images_of(latents)
        results = batch.results(records)
        return [
            Drawn([], logprobs, "stop", [version] * len(logprobs), records=own, image=image, conditioning=conditioning)
            for (logprobs, own), image in zip(results, images, strict=True)
        ]

    def _random_sigmas(self, batch: "Batch") -> Tensor:
        """Draw them as SD3 was trained: logit-normal, with the shift of the pipeline's schedule."""
        if 1000 not in self._sigmas:
            self._sigmas[1000] = self._kind.sigmas(1000)
        places = (1000 * batch.noise(()).sigmoid()).long().clamp(max=999)
        return torch.tensor(self._sigmas[1000], device=self._device)[places]

    def _latent_of(self, job: Job) -> Tensor:
        settings = self._kind.settings
        try:
            image = fitted(job.image or b"", settings.width, settings.height)
        except (OSError, ValueError) as error:
            raise InputError(f"The image of the prompt {job.prompt!r:.80} is damaged: {error}") from None
        pixels = self._pipeline.image_processor.preprocess(image).to(self._device, self._dtype)
        with self._on_the_device([self._vae]):
            return self._kind.family.to_latents(self._vae, pixels).float()

    def _images_of(self, latents: Tensor) -> list[Image | None]:
        with self._on_the_device([self._vae]):
            pixels = self._kind.family.to_pixels(self._vae, latents.to(self._dtype)).float()
        if not pixels.isfinite().all():
            raise MilesError("an image is not finite. Have the weights diverged?")
        return list(self._pipeline.image_processor.postprocess(pixels))


class Batch:
    """Each image has a generator of its own, on the host, so that its noise depends on nothing but its seed."""

    def __init__(
        self, velocity: Callable[[Tensor, Step], Tensor], seeds: list[int], shape: tuple[int, ...], device: torch.device
    ) -> None:
        self._velocity, self._shape, self._device = velocity, shape, device
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._logprobs: list[Tensor] = []
        self._positions: list[dict[str, Tensor]] = []

    def noise(self, shape: tuple[int, ...]) -> Tensor:
        return torch.stack([torch.randn(shape, generator=own) for own in self._generators]).to(self._device)

    def denoise(self, job: Job, sigmas: list[float], guidance: float) -> Tensor:
        latents = self.noise(self._shape)
        for index, sigma in enumerate(sigmas[:-1]):
            velocity = self._velocity(latents, positions.regression_step(sigma, guidance))
            if index in job.noisy_steps and job.noise_level:
                step = positions.NOISY_STEPS[job.sde_type](sigmas, index, job.noise_level, guidance)
                after = step.mean(latents, velocity) + step.deviation * self.noise(self._shape)
                self._record(step, latents, velocity, after)
            else:
                after = latents + (sigmas[index + 1] - sigma) * velocity
            latents = after
        return latents

    def noise_again(self, clean: Tensor, step: Step) -> None:
        noise = self.noise(self._shape)
        latents = clean + positions.by_row(step.sigma, noise) * (noise - clean)
        self._record(step, latents, self._velocity(latents, step), noise - clean)

    def _record(self, step: Step, latents: Tensor, velocity: Tensor, target: Tensor) -> None:
        self._logprobs.append(step.logprob(latents, velocity, target))
        rows = torch.stack([positions.by_row(own, latents).flatten().expand(len(latents)) for own in step], 1)
        values = {positions.LATENT: latents, positions.TARGET: target, positions.SAMPLED_VELOCITY: velocity}
        self._positions.append(values | {positions.STEP: rows})

    def results(self, records: Iterable[str]) -> list[tuple[list[float], dict[str, Record]]]:
        """Return each image's log-probs and records."""
        if not self._positions:
            return [([], {}) for _ in self._generators]
        stacked = {name: torch.stack([own[name] for own in self._positions], 1).cpu().numpy() for name in records}
        return [
            (logprobs, {name: Record(0, values[row]) for name, values in stacked.items()})
            for row, logprobs in enumerate(torch.stack(self._logprobs, 1).tolist())
        ]
