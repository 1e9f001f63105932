"""The providers of the engine and the trainers. Only their factories import torch."""

from miles_bundled_vision import IMAGE

from miles_bundled_torch.family_choice import check_attachments
from miles_bundled_torch.settings import ROUTES, EngineSettings, TorchSettings
from miles_core import Command, Engine, KeptSets, Provider, RunContext, Trainer, capabilities


def _engine(settings: EngineSettings, context: RunContext) -> Engine:
    from miles_bundled_torch.engine import TorchEngine
    from miles_bundled_torch.engine_client import SeparateEngine

    return SeparateEngine(settings, context) if settings.own_process else TorchEngine(settings, context)


def _trainer(settings: TorchSettings, context: RunContext) -> Trainer:
    from miles_bundled_torch.trainer import TorchTrainer

    return TorchTrainer(settings, context)


def _sharded_trainer(settings: TorchSettings, context: RunContext) -> Trainer:
    from miles_bundled_torch.sharded_trainer import ShardedTrainer

    return ShardedTrainer(settings, context)


def _lacks() -> list[str]:
    import torch

    if not torch.backends.cuda.is_built():
        return ["This torch is built without CUDA, so runs use the CPU."]
    if not torch.cuda.is_available():
        return ["torch sees no CUDA device, so runs use the CPU. If there is one, check its driver."]
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        return ["This GPU has no bfloat16. Use --dtype float32."]
    return []


async def _estimate(arguments: list[str], context: RunContext) -> None:
    if capabilities.implements(kind := context.built("model")[0], capabilities.EstimatingModel):
        for line in kind.estimate():
            print(line)
        return
    from miles_bundled_torch.memory.command import show

    show(context)


ESTIMATE = Command(
    "estimate",
    _estimate,
    plans=True,
    main_flags=(
        "--hf-checkpoint",
        "--device-memory-gib",
        "--rollout-max-response-len",
        "--lora-rank",
        "--train-backend",
    ),
    help="Calculate the memory of a run, and say whether it fits.",
)
_FEATURES = (
    "teacher",
    "role_adapters",
    "role_offload",
    "lora",
    "critic",
    "ema",
    "frozen_models",
    "routing_replay",
    "optimizer_offload",
    "optimizers",
    "kept_sets",
)
_ATTACHMENTS = ("embedding", IMAGE)
ENGINE = Provider(
    "torch",
    _engine,
    slot="engine",
    settings=EngineSettings,
    reads=(TorchSettings,),
    default=True,
    lacks=_lacks,
    attachments=_ATTACHMENTS,
    check_attachments=check_attachments,
    records=(ROUTES, KeptSets.RECORD),
    help="Continuous batching on transformers' model code.",
)
TRAINER = Provider(
    "torch",
    _trainer,
    slot="trainer",
    settings=TorchSettings,
    default=True,
    lacks=_lacks,
    features=_FEATURES,
    attachments=_ATTACHMENTS,
    check_attachments=check_attachments,
    help="One device, with shared prefixes computed once.",
)
SHARDED_TRAINER = Provider(
    "fsdp",
    _sharded_trainer,
    slot="trainer",
    settings=TorchSettings,
    lacks=_lacks,
    features=_FEATURES,
    attachments=_ATTACHMENTS,
    check_attachments=check_attachments,
    help="The trainer torch, with weights, gradients and optimizer state sharded over the ranks by FSDP2.",
)
