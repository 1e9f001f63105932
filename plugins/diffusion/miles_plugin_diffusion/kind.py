"""The kind of model `diffusion`: a pipeline, its family, and the sizes that follow from both."""

import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

from miles_core import InputError, ModelKind, ModelSource, Policy, RunContext, Sampling, Segment
from miles_plugin_diffusion import families
from miles_plugin_diffusion.families.family import Family
from miles_plugin_diffusion.messages import ImageRequest, Job, segments_of
from miles_plugin_diffusion.pipeline_files import INDEX, TRANSFORMER, PipelineFiles
from miles_plugin_diffusion.settings import DiffusionSettings

_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
_PROBE = Job("a probe", 0, steps=2, renoised=1, is_probe=True)


class DiffusionModel(ModelKind):
    def __init__(self, settings: DiffusionSettings, context: RunContext) -> None:
        super().__init__(settings, context)
        self.settings, self._context = settings, context

    @cached_property
    def pipeline(self) -> PipelineFiles:
        if self.config.model.path is None:
            raise InputError("No model is chosen. Give a diffusers pipeline as --hf-checkpoint.")
        return PipelineFiles(self.config.model.path)

    @cached_property
    def family(self) -> Family:
        """The named family comes first in the slot. Otherwise a later plugin's wins."""
        offered: list[Family] = self._context.built(families.SLOT)
        name = self.pipeline.index.get("_class_name")
        serving = [own for own in offered if name in own.pipelines]
        if self.settings.family and (offered[0] in serving or not serving):
            return offered[0]
        if self.settings.family:
            raise InputError(
                f"{self.pipeline.path} is a {name}, not of --diffusion-model-family {self.settings.family}."
            )
        if not serving:
            known = ", ".join(pipeline for own in offered for pipeline in own.pipelines)
            raise InputError(f"{self.pipeline.path} is a {name}, which no family serves. They serve {known}.")
        return serving[-1]

    @cached_property
    def latent_shape(self) -> tuple[int, int, int]:
        family, vae = self.family, self.pipeline.config_of("vae")
        downscale = family.downscale(vae)
        most = self.pipeline.config_of(TRANSFORMER).get("pos_embed_max_size")
        for name, pixels in {"height": self.settings.height, "width": self.settings.width}.items():
            if pixels % (unit := downscale * family.patch):
                raise InputError(f"--diffusion-{name} {pixels} must be a multiple of {unit} for this pipeline.")
            if most and pixels > most * unit:
                raise InputError(f"--diffusion-{name} {pixels} is above this transformer's limit of {most * unit}.")
        return family.channels(vae), self.settings.height // downscale, self.settings.width // downscale

    @property
    def image_tokens(self) -> int:
        return self.latent_shape[1] * self.latent_shape[2] // self.family.patch**2

    @property
    def prompt_tokens(self) -> int:
        return self.settings.max_sequence_length or self.family.max_sequence_length

    @cached_property
    def guidance(self) -> float:
        given, family = self.settings.guidance_scale, self.family
        if embedded := family.embedded_guidance(self.pipeline.config_of(TRANSFORMER)):
            return given or embedded
        if not family.uses_negative_prompt and given not in (None, 1):
            raise InputError(f"{self.pipeline.path} takes no guidance. Leave out --diffusion-guidance-scale.")
        # By the setting, which `miles eval` has too.
        return given or (4.0 if family.uses_negative_prompt and self.config.rollout.episode != "nft" else 1.0)

    @property
    def is_guided(self) -> bool:
        """It is true if each velocity of a drawing takes a second pass."""
        return self.family.uses_negative_prompt and self.guidance > 1

    def sigmas(self, steps: int) -> list[float]:
        """Return the level of noise before each step, and the 0 after the last."""
        from diffusers import FlowMatchEulerDiscreteScheduler
        from diffusers.pipelines.flux.pipeline_flux import calculate_shift

        shift = self.settings.flow_shift
        changes = {"shift": shift, "use_dynamic_shifting": False} if shift else {}
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self._scheduler | changes)
        bounds = (
            scheduler.config[key] for key in ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
        )
        self.family.set_timesteps(scheduler, steps, calculate_shift(self.image_tokens, *bounds))
        return list(scheduler.sigmas.tolist())

    @cached_property
    def _scheduler(self) -> dict[str, Any]:
        config, name = self.pipeline.config_of("scheduler"), self.pipeline.parts["scheduler"][1]
        if name != _SCHEDULER or config.get("invert_sigmas") or config.get("stochastic_sampling"):
            raise InputError(f"The scheduler of {self.pipeline.path}, a {name}, is not a plain {_SCHEDULER}.")
        return config

    def sampling(self) -> Sampling:
        """The core asks before any weights load, so this also checks the settings against the pipeline."""
        _ = self.latent_shape
        if self._scheduler.get("shift_terminal") and self.settings.eval_num_steps == 1:
            raise InputError("--diffusion-eval-num-steps must be 2 or more, as this scheduler has a shift_terminal.")
        if not self.is_guided and self.settings.negative_prompt:
            raise InputError("--diffusion-negative-prompt would have no effect, as this run has no pass that reads it.")
        return Sampling(self.settings.num_steps)

    def admit(self, source: ModelSource) -> None:
        """The other transformer is given the actor's latents and prompt embeddings."""

        def shape_of(files: PipelineFiles) -> list[Any]:
            config = files.config_of(TRANSFORMER) if TRANSFORMER in files.parts else {}
            keys = ("_class_name", "in_channels", "joint_attention_dim", "pooled_projection_dim")
            return [config.get(key) for key in keys]

        if shape_of(PipelineFiles(source.path, source.flag)) != shape_of(self.pipeline):
            raise InputError(f"The transformer of {source.flag} {source.path} takes other inputs than the actor's.")

    def files(self, source: ModelSource, is_actor: bool) -> dict[str, Path]:
        own = PipelineFiles(source.path, source.flag)
        parts = own.parts if is_actor else [TRANSFORMER]
        return {f"{part}/{file.name}": file for part in parts for file in own.files_of(part)}

    def finish_export(self, folder: Path) -> None:
        if not (folder / TRANSFORMER).is_dir():
            return
        shutil.copyfile(self.pipeline.folder / INDEX, folder / INDEX)
        for part in self.pipeline.parts.keys() - {TRANSFORMER}:
            (folder / part).mkdir(exist_ok=True)
            for file in self.pipeline.files_of(part):
                shutil.copyfile(file, folder / part / file.name)

    def export_fault(self, folder: Path) -> str | None:
        for pattern in (INDEX, *(f"{part}/*" for part in self.pipeline.parts), f"{TRANSFORMER}/*.safetensors"):
            if not any(folder.glob(pattern)):
                return f"it has no {pattern}"
        return None

    async def sample_probe(self, policy: Policy) -> Segment:
        return segments_of(await policy.sample(ImageRequest(_PROBE, seed=0)))[0]
