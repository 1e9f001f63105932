"""The roles whose models are never trained."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from miles_bundled_roles.ema import ema_swapped_in
from miles_core import InputError, ModelSource, Role, RolePlan, RunContext, Trainer, TrainingSequence

if TYPE_CHECKING:
    from torch import Tensor


def _features(prefix: str, settings: Any) -> dict[str, str]:
    adapter = {"role_adapters": f"{prefix}-lora-adapter-path"} if settings.lora_adapter_path else {}
    return adapter | ({"role_offload": f"{prefix}-cpu-offload"} if settings.cpu_offload else {})


class Reference(Role):
    """A subclass gives another of the reference's outputs, as an input whose name begins with `ref_` too."""

    provides = ("ref_logprobs",)
    of_the_actor = "old_logprobs"
    """The trainer gives the actor's like output under this name."""

    def __init__(self, settings: None, context: RunContext) -> None:
        self._config = context.config

    def plan(self, inputs: frozenset[str]) -> RolePlan | None:
        config, ref = self._config, self._config.ref
        if inputs.isdisjoint(self.provides):
            is_read = any(name.startswith("ref_") for name in inputs)
            if "objective" in config.providers and not is_read and (ref.load or ref.mode not in (None, "none")):
                raise InputError(
                    f"--ref-{'load' if ref.load else 'mode'} is set, but nothing in this run reads a reference. "
                    "Add --use-kl-loss, or leave it out."
                )
            return None
        if ref.mode == "none":
            raise InputError("The loss needs a reference model, but --ref-mode is none.")
        if ref.mode == "ema":
            # To a trainer, the EMA is the actor with other weights.
            return RolePlan()
        is_the_start = config.lora.adapter_is_model and ref.load is None and ref.mode is None
        adapter = config.lora.adapter_path if is_the_start else ref.lora_adapter_path
        model = ModelSource(path, "--ref-load", adapter) if (path := ref.load or config.model.path) else None
        return RolePlan(self.provides, _features("--ref", ref), model)

    def score(self, trainer: Trainer, sequences: list[TrainingSequence], name: str) -> list[Tensor]:
        if self._config.ref.mode != "ema":
            return trainer.score(sequences, name)
        with ema_swapped_in(trainer):
            return trainer.score(sequences, self.of_the_actor)


class Teacher(Role):
    provides = ("teacher_logprobs",)

    def __init__(self, settings: None, context: RunContext) -> None:
        self._teacher, self._trains = context.config.teacher, "objective" in context.config.providers

    def plan(self, inputs: frozenset[str]) -> RolePlan | None:
        teacher = self._teacher
        if "teacher_logprobs" not in inputs:
            if self._trains and teacher.load is not None:
                raise InputError("--teacher-load is set, but nothing in this run reads a teacher. Add --use-opd.")
            return None
        if teacher.load is None:
            raise InputError("The loss needs a teacher. Give --teacher-load.")
        model = ModelSource(teacher.load, "--teacher-load", teacher.lora_adapter_path, is_relative=False)
        return RolePlan(self.provides, {"teacher": "--teacher-load"} | _features("--teacher", teacher), model)
