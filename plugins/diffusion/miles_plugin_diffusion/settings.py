"""The settings of sampling and of the losses."""

from dataclasses import dataclass
from typing import ClassVar

from miles_core import setting


@dataclass(frozen=True)
class DiffusionSettings:
    """The model `diffusion`: how a pipeline draws an image."""

    section: ClassVar[str] = "diffusion"
    family: str | None = setting(
        None, "The pipeline's family. Unset: the one that names its class.", flag="--diffusion-model-family"
    )
    height: int = setting(512, "Height of an image, in pixels.", minimum=1)
    width: int = setting(512, "Its width.", minimum=1)
    num_steps: int = setting(10, "Denoising steps.", minimum=2)
    eval_num_steps: int | None = setting(None, "Those of an evaluation. Unset: --diffusion-num-steps.", minimum=1)
    guidance_scale: float | None = setting(
        None,
        "Strength of guidance, in training too. 1 is none. Unset: 4, but 1 for DiffusionNFT, and 3.5 for FLUX.",
        minimum=1,
    )
    negative_prompt: str = setting("", "What guidance steers away from.")
    flow_shift: float | None = setting(None, "Shift of the noise levels. Unset: the scheduler's own.", above=0)
    max_sequence_length: int | None = setting(
        None, "Tokens of a prompt that the largest text encoder reads. Unset: as in the pipeline.", minimum=1
    )


@dataclass(frozen=True)
class EngineSettings:
    """The engine `diffusion`."""

    section: ClassVar[str] = "diffusion_engine"
    device: str | None = setting(None, "cpu, cuda or cuda:N. Unset: --device.")
    offload_encoders: bool = setting(
        False, "Keep the text encoders and the VAE in host memory between uses.", flag="--diffusion-offload-encoders"
    )


@dataclass(frozen=True)
class SdeSettings:
    """The episode `flow_grpo`: which denoising steps get noise, and so are trained. Steps count from 0."""

    section: ClassVar[str] = "sde"
    type: str = setting(
        "cps",
        "The noisy step: Flow-GRPO's sde, or cps, which keeps the schedule's level of noise.",
        flag="--diffusion-sde-type",
        choices=("sde", "cps"),
    )
    noise_level: float = setting(0.7, "How much noise a step gets.", flag="--diffusion-noise-level", above=0)
    num_steps: int = setting(
        0,
        "How many consecutive steps of the range get noise. Each group draws their place. 0 is all.",
        flag="--diffusion-num-sde-steps",
        minimum=0,
    )
    window_range: tuple[int, ...] = setting(
        (),
        "The first step of the range, and the one after its last. Unset: the first half of the steps.",
        flag="--diffusion-sde-window-range",
        minimum=0,
    )

    def range_of(self, steps: int) -> range:
        # Late steps have so little noise that their log-probs, and any rounding in them, would outweigh the rest.
        return range(*self.window_range) if self.window_range else range(steps // 2)


@dataclass(frozen=True)
class NftSettings:
    """DiffusionNFT: the episode and the objective `nft`."""

    section: ClassVar[str] = "nft"
    beta: float = setting(
        1.0,
        "How far the implicit positive and negative policies lie from the one that sampled.",
        flag="--diffusion-nft-beta",
        above=0,
    )
    timestep_fraction: float = setting(
        0.99,
        "Each image is trained at this share of the noise levels, from the noisiest on.",
        flag="--diffusion-nft-timestep-fraction",
        above=0,
        maximum=1,
    )


@dataclass(frozen=True)
class AdvantageSettings:
    """The advantage `flow_grpo`: (reward - mean) / (standard deviation + 1e-4), clamped."""

    section: ClassVar[str] = "flow_grpo"
    clip: float = setting(5.0, "The clamp.", flag="--diffusion-adv-clip-max", above=0)
    global_mean: bool = setting(False, "Take the step's mean, not the group's.", flag="--globalize-reward-mean")
    global_std: bool = setting(False, "Take the step's deviation, not the group's.", flag="--globalize-reward-std")


@dataclass(frozen=True)
class KlSettings:
    """The loss term `diffusion_kl`."""

    section: ClassVar[str] = "diffusion_kl"
    beta: float = setting(0.0, "Weight of the divergence from the reference.", minimum=0)
