"""What the plugin offers for the core's slots. Only the factories import torch."""

from collections.abc import Iterator

from miles_bundled_data.settings import DataSettings
from miles_bundled_torch.settings import TorchSettings

from miles_core import Engine, Provider, RunContext, Trainer
from miles_plugin_diffusion import episodes, fine_tuning, gallery, losses, positions
from miles_plugin_diffusion.defaults import SHARDED
from miles_plugin_diffusion.kind import DiffusionModel
from miles_plugin_diffusion.settings import (
    AdvantageSettings,
    DiffusionSettings,
    EngineSettings,
    KlSettings,
    NftSettings,
    SdeSettings,
)


class _EstimatedModel(DiffusionModel):
    def estimate(self) -> Iterator[str]:
        from miles_plugin_diffusion.memory import Estimate

        self.sampling()
        return Estimate.of(self, self._context, may_be_elsewhere=True).lines()


def _engine(settings: EngineSettings, context: RunContext) -> Engine:
    from miles_plugin_diffusion.engine import DiffusionEngine

    return DiffusionEngine(settings, context)


def _trainer(settings: TorchSettings, context: RunContext) -> Trainer:
    from miles_plugin_diffusion.trainer import DiffusionTrainer

    return DiffusionTrainer(context)


def _sharded_trainer(settings: TorchSettings, context: RunContext) -> Trainer:
    from miles_plugin_diffusion.sharded_trainer import ShardedTrainer

    return ShardedTrainer(context)


MODELS = [
    Provider(
        "diffusion",
        _EstimatedModel,
        slot="model",
        settings=DiffusionSettings,
        default=True,
        help="The transformer of a diffusers pipeline.",
    ),
    Provider(
        "reference_velocity",
        losses.ReferenceVelocity,
        slot="role",
        default=True,
        help="Gives ref_velocity, if the loss reads it.",
    ),
]
ROLLOUTS = [
    Provider("flow_grpo", episodes.FlowGrpo, slot="episode", settings=SdeSettings, help="An image, with noisy steps."),
    Provider("nft", episodes.Nft, slot="episode", settings=NftSettings, help="An image, which is noised again."),
    Provider("ode", episodes.Drawing, slot="episode", help="An image, with nothing to train on."),
    Provider("images", fine_tuning.source, slot="source", settings=DataSettings, help="Prompts with their images."),
    Provider("images", fine_tuning.ImageSchedule, slot="schedule", help="The images of the source images."),
]
LOSSES = [
    Provider(
        "flow_grpo",
        losses.ClampedAdvantage,
        slot="advantage",
        settings=AdvantageSettings,
        help="The reward relative to its group, clamped.",
    ),
    Provider(
        "nft",
        losses.NftLoss,
        slot="objective",
        settings=NftSettings,
        reads=(AdvantageSettings,),
        records=(positions.SAMPLED_VELOCITY,),
        help="DiffusionNFT's loss.",
    ),
    Provider(
        "diffusion_kl",
        losses.KlTerm,
        slot="loss_term",
        settings=KlSettings,
        enabled_by="diffusion_kl.beta",
        help="The divergence of a denoising step from the reference's.",
    ),
]
_FEATURES = ("lora", "ema", "role_offload", "optimizer_offload", "optimizers")
BACKENDS = [
    Provider(
        "diffusion",
        _engine,
        slot="engine",
        settings=EngineSettings,
        reads=(TorchSettings,),
        default=True,
        records=(*positions.RECORDS, positions.SAMPLED_VELOCITY),
        help="Draws each group as one batch, with diffusers' models.",
    ),
    Provider(
        "diffusion",
        _trainer,
        slot="trainer",
        settings=TorchSettings,
        default=True,
        features=_FEATURES,
        records=positions.RECORDS,
        help="The pipeline's transformer, on one device.",
    ),
    Provider(
        SHARDED,
        _sharded_trainer,
        slot="trainer",
        settings=TorchSettings,
        features=_FEATURES,
        records=positions.RECORDS,
        help="The same, sharded over the ranks by FSDP2.",
    ),
]
GALLERY = Provider(
    "gallery", gallery.Gallery, settings=gallery.GallerySettings, default=True, help="Keeps sample images in images/."
)
