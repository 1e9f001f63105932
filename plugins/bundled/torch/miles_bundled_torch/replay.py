"""The role `routing`: whether the trainer uses the experts that the engine chose."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from loguru import logger

from miles_bundled_torch.family_choice import family_of
from miles_bundled_torch.settings import ROUTES
from miles_core import (
    InputError,
    Provider,
    Role,
    RolePlan,
    RunContext,
    capabilities,
    loading_model,
    setting,
)

_FLAG, _FEATURE = "--use-rollout-routing-replay", "routing_replay"


@dataclass(frozen=True)
class RoutingSettings:
    """The role `routing`: routing replay for a mixture of experts."""

    section: ClassVar[str] = "routing_replay"
    required: bool = setting(False, "Train with the experts that the engine chose.", flag=_FLAG)
    by_default: bool = setting(
        True,
        "Replay unasked below float32, where engine, trainer and model can.",
        flag="--disable-rollout-routing-replay",
    )


class Routing(Role, capabilities.RecordingRole):
    def __init__(self, settings: RoutingSettings, context: RunContext) -> None:
        self._settings, self._context, self._config = settings, context, context.config
        if settings.required and not settings.by_default:
            raise InputError(f"{_FLAG} and --disable-rollout-routing-replay are both set. Keep one.")
        if settings.required and self._config.providers.get("numerics"):
            raise InputError(f"{_FLAG} has no use under exact numerics, which give both sides the same routes.")

    def plan(self, inputs: frozenset[str]) -> RolePlan | None:
        return RolePlan(features={_FEATURE: _FLAG}) if self._settings.required else None

    def records(self, engine: Provider, trainer: Provider) -> Collection[str]:
        if self._settings.required:
            if ROUTES not in engine.records:
                raise InputError(f"{_FLAG} needs an engine that records routes, and {engine.name} does not.")
            if not self._has_routers():
                raise InputError(f"{_FLAG} finds no router that it can replay in the model {self._config.model.path}.")
            return [ROUTES]
        offered = engine.records_unasked(self._context) if engine.records_unasked else engine.records
        can = ROUTES in offered and _FEATURE in trainer.features and not self._config.providers["numerics"]
        if not (self._settings.by_default and can and self._rounds() and self._has_routers()):
            return []
        logger.info("The trainer replays the engine's choice of experts. --disable-rollout-routing-replay stops that.")
        return [ROUTES]

    def _rounds(self) -> bool:
        import torch

        if (model := self._config.model).dtype != "auto":
            return model.dtype != "float32"
        if model.device != "auto":
            return model.device != "cpu"
        # A cluster's driver may have no GPU of its own.
        return self._config.providers["launcher"] != ("local",) or torch.cuda.is_available()

    def _has_routers(self) -> bool:
        import transformers

        from miles_bundled_torch.loading import without_weights
        from miles_bundled_torch.routers import widths_of

        path, trust = self._context.model.path, self._config.model.trust_remote_code
        with loading_model(path):
            architecture = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
        if not any("expert" in name for name in architecture.get_text_config().to_dict()):
            return False
        model, family = without_weights(path, trust), family_of(path, self._context)
        return bool(widths_of(family.routers(family.backbone(model)), model.config.get_text_config()))
