"""The models beside the actor: a reference, a teacher, a critic, and an EMA of the actor's weights."""

from miles_bundled_roles.critic import Critic
from miles_bundled_roles.ema import Ema
from miles_bundled_roles.frozen import Reference, Teacher
from miles_core import Config, InputError, Provider, hookimpl

__all__ = ["Reference"]


@hookimpl
def miles_model() -> list[Provider]:
    return [
        Provider("reference", Reference, slot="role", default=True, help="Gives ref_logprobs, if the loss reads them."),
        Provider("teacher", Teacher, slot="role", default=True, help="Gives teacher_logprobs, likewise."),
        Provider("critic", Critic, slot="role", default=True, help="Gives values, likewise, and learns them."),
        Provider("ema", Ema, slot="role", enabled_by="ema.enabled", help="A moving average of the trained weights."),
    ]


@hookimpl
def miles_check_config(config: Config) -> None:
    if "objective" not in config.providers:
        return
    mode, ema = config.ref.mode, config.ema
    if mode == "lora_base" and not config.lora.rank:
        raise InputError("--ref-mode lora_base needs --lora-rank.")
    if mode == "ema" and not ema.enabled:
        raise InputError("--ref-mode ema needs --use-ema.")
    if ema.enabled and mode != "ema" and not ema.is_published:
        raise InputError("--use-ema is set, but nothing reads the EMA. Add --rollout-weights ema or --ref-mode ema.")
