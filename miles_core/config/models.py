"""The settings of the models beside the actor, and of its adapter and its EMA. Trainers and roles share them."""

from dataclasses import dataclass

from miles_core.config.settings import Condition, setting
from miles_core.types.errors import InputError

_WITH_LORA: Condition = ("--lora-rank is above 0", lambda config: config.lora.rank > 0)
_WITH_EMA: Condition = ("--use-ema is set", lambda config: config.ema.enabled)
_ADAPTER = "A PEFT adapter to merge into it."
_OFFLOAD = "Keep it in host memory between its forward passes."


def _check_frozen(role: str, load: str | None, adapter: str | None, offload: bool) -> None:
    if load is None and (adapter or offload):
        raise InputError(f"--{role}-{'lora-adapter-path' if adapter else 'cpu-offload'} needs --{role}-load.")


@dataclass(frozen=True)
class ReferenceSettings:
    """The reference, for losses that ask for one."""

    mode: str | None = setting(
        None,
        "ref is --ref-load, lora_base the actor without its adapter, and ema its EMA. "
        "Unset: --ref-load, or else --hf-checkpoint.",
        choices=("none", "ref", "lora_base", "ema"),
    )
    load: str | None = setting(None, "A frozen model.", kind="input_path")
    lora_adapter_path: str | None = setting(None, _ADAPTER, kind="input_path")
    cpu_offload: bool = setting(False, _OFFLOAD)

    def __post_init__(self) -> None:
        _check_frozen("ref", self.load, self.lora_adapter_path, self.cpu_offload)
        if self.mode == "ref" and self.load is None:
            raise InputError("--ref-mode ref needs --ref-load. Without both, the reference is --hf-checkpoint.")
        if self.mode not in (None, "ref") and self.load is not None:
            raise InputError(f"--ref-load is set, but --ref-mode {self.mode} does not read it.")


@dataclass(frozen=True)
class TeacherSettings:
    """The teacher, for distillation."""

    load: str | None = setting(None, "A frozen model with the actor's tokenizer.", kind="input_path")
    lora_adapter_path: str | None = setting(None, _ADAPTER, kind="input_path")
    cpu_offload: bool = setting(False, _OFFLOAD)

    def __post_init__(self) -> None:
        _check_frozen("teacher", self.load, self.lora_adapter_path, self.cpu_offload)


@dataclass(frozen=True)
class CriticSettings:
    """The critic, for an advantage that reads values. It has the actor's optimizer settings."""

    load: str | None = setting(
        None, "The causal model that gets a value head. Unset: --hf-checkpoint.", kind="input_path"
    )
    lr: float | None = setting(None, "Its peak learning rate. Unset: --lr.", minimum=0)
    value_clip: float = setting(
        0.2, "How far a value may move in one step before its loss is clipped.", flag="--value-clip", above=0
    )
    only_steps: int = setting(0, "First steps in which only it is trained.", flag="--num-critic-only-steps", minimum=0)


@dataclass(frozen=True)
class LoraSettings:
    """Training a low-rank adapter in place of the weights."""

    rank: int = setting(0, "0 trains all weights.", minimum=0, fixed=True)
    alpha: float = setting(
        16.0, "The adapter is scaled by this over the rank.", above=0, only_if=_WITH_LORA, fixed=True
    )
    target_modules: tuple[str, ...] = setting(
        (),
        "The linear layers to adapt, such as q_proj. Unset: those of the starting adapter, or all but the head.",
        flag="--target-modules",
        only_if=_WITH_LORA,
        fixed=True,
    )
    adapter_path: str | None = setting(
        None, "A PEFT adapter of that rank and alpha, to start from.", kind="input_path", only_if=_WITH_LORA
    )
    adapter_is_model: bool = setting(
        False,
        "That adapter is part of the starting model: of its tokenizer, and of the default reference and critic. "
        "An adapter as --hf-checkpoint sets it.",
        only_if=("--lora-adapter-path is set", lambda config: bool(config.lora.rank and config.lora.adapter_path)),
    )


@dataclass(frozen=True)
class EmaSettings:
    """An exponential moving average of the trained weights: after each step, decay * EMA + (1 - decay) * actor."""

    enabled: bool = setting(False, "Keep an EMA of the weights.", flag="--use-ema")
    rollout_weights: str = setting(
        "actor",
        "The weights that engines get. ema is off-policy, so it turns on --use-tis.",
        flag="--rollout-weights",
        choices=("actor", "ema"),
    )
    decay_init: float = setting(0.001, "The decay in the flat steps.", minimum=0, maximum=1, only_if=_WITH_EMA)
    decay_flat_steps: int = setting(0, "Steps at --ema-decay-init before the decay ramps up.", minimum=0, only_if=_WITH_EMA)
    decay_ramp: float = setting(0.001, "Its rise per step after those, from 0.", minimum=0, only_if=_WITH_EMA)
    decay_max: float = setting(0.5, "Where the rise ends.", minimum=0, maximum=1, only_if=_WITH_EMA)

    def __post_init__(self) -> None:
        if self.is_published and not self.enabled:
            raise InputError("--rollout-weights ema needs --use-ema.")

    @property
    def is_published(self) -> bool:
        return self.rollout_weights == "ema"
