"""The flags of Miles-diffusion that have another name or form here."""

from collections.abc import Iterator

from miles_core import Config, Flags
from miles_plugin_diffusion.defaults import SHARDED

_RENAMED = {"--diffusion-clip-range": "--eps-clip", "--ema-rollout-policy": "--rollout-weights"}
_RENAMED_VALUES = {
    "--train-backend": {"fsdp": SHARDED},
    "--advantage-estimator": {"grpo": "flow_grpo"},
    "--rollout-weights": {"live": "actor"},
}
_RECOMPUTE, _STRATEGY, _RANGE = (
    "--diffusion-recompute-old-log-prob",
    "--diffusion-step-strategy-path",
    "--diffusion-sde-window-range",
)


def translate(flags: Flags) -> None:
    for theirs, ours in _RENAMED.items():
        if theirs in flags.given:
            flags.replace(theirs, ours, *flags.words(theirs) or ())
    for flag, values in _RENAMED_VALUES.items():
        if flag in flags.given and (words := flags.words(flag)):
            flags.replace(flag, flag, *(values.get(word, word) for word in words))
    if _RANGE in flags.given:
        flags.replace(_RANGE, _RANGE, *" ".join(flags.words(_RANGE) or ()).replace(",", " ").split())
    if flags.words("--use-lora") == []:
        flags.replace("--use-lora")
        flags.add("--lora-rank", "64")
    if flags.words(_RECOMPUTE) == []:
        flags.replace(_RECOMPUTE)
        flags.check_later(_recomputes)
    if words := flags.words(_STRATEGY):
        if len(words) == 1 and words[0].endswith(".sde_window"):
            flags.replace(_STRATEGY)
        else:
            flags.refuse(_STRATEGY, f"{_STRATEGY} knows only sde_window. See --diffusion-num-sde-steps and {_RANGE}.")


def _recomputes(config: Config) -> Iterator[str]:
    if getattr(config.sections.get("policy_loss"), "use_rollout_logprobs", False):
        yield f"{_RECOMPUTE}, which is the default, is the opposite of --use-rollout-logprobs. Keep one."
