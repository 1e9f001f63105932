"""Flow-GRPO, DiffusionNFT and fine-tuning for the transformer of a text-to-image pipeline."""

from collections.abc import Iterator, Mapping
from typing import Any

from miles_core import Config, Flags, Provider, Slot, hookimpl
from miles_plugin_diffusion import checks, defaults, families, providers, rewards, upstream_flags
from miles_plugin_diffusion.families.family import Family
from miles_plugin_diffusion.output import generated_image
from miles_plugin_diffusion.rewards import functions

__all__ = ["Family", "generated_image"]
MILES_API_VERSION = 1
MILES_SLOTS = {
    families.SLOT: Slot("miles_diffusion_family", "diffusion.family", ("encode", "velocity"), many=True, plain=True)
}


@hookimpl
def miles_diffusion_family() -> list[Provider]:
    return families.PROVIDERS


@hookimpl
def miles_model() -> list[Provider]:
    return providers.MODELS


@hookimpl
def miles_rollout() -> list[Provider]:
    return providers.ROLLOUTS


@hookimpl
def miles_loss() -> list[Provider]:
    return providers.LOSSES


@hookimpl
def miles_backend() -> list[Provider]:
    return providers.BACKENDS


@hookimpl
def miles_observer() -> Provider:
    return providers.GALLERY


@hookimpl
def miles_reward() -> list[Provider]:
    return rewards.PROVIDERS


@hookimpl
def miles_reward_function(path: str) -> Provider | None:
    return functions.provider_of(path)


@hookimpl
def miles_flags(flags: Flags) -> None:
    upstream_flags.translate(flags)


# Last, since other plugins choose theirs for tokens.
@hookimpl(trylast=True)
def miles_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    return defaults.for_run(given)


@hookimpl
def miles_check_config(config: Config) -> Iterator[str]:
    return checks.problems(config)
