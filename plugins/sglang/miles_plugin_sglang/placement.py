"""Which GPUs the launched servers get: the trainer's come first, then the training servers', then evaluation's."""

from dataclasses import dataclass

from miles_core import Config, InputError
from miles_plugin_sglang.settings import EvalServerSettings, ServerSettings, has_eval_fleet


@dataclass(frozen=True)
class Placement:
    training: list[range]
    """It holds the GPUs of each server."""
    evaluation: list[range]
    on_cpu: bool
    is_shared: bool
    """The training servers are on the trainer's GPUs."""


def place(config: Config, gpu_count: int | None) -> Placement:
    """Without a count, a cluster places them, and only their sizes and the ranks that they share GPUs with matter."""
    training, evaluation = config.section(ServerSettings), config.section(EvalServerSettings)
    device = config.model.device
    on_cpu = device == "cpu" or (device == "auto" and gpu_count == 0)
    evaluates = has_eval_fleet(config) and not evaluation.urls and "objective" in config.providers
    eval_count = evaluation.num_gpus or evaluation.gpus_per_server if evaluates else 0
    if on_cpu and max(training.gpus_per_server, evaluation.gpus_per_server) > 1:
        raise InputError("On a CPU a server cannot be split. Leave out the flag that ends in -num-gpus-per-engine.")

    index = device.partition(":")[2]
    trainer = int(index) if index.isdecimal() else 0
    trains = not config.debug.rollout_only if "objective" in config.providers else bool(config.run.load)
    ranks = config.train.rank_count
    first = trainer + ranks * (trains and not training.colocate)
    if gpu_count is None and (training.base_gpu_id, evaluation.base_gpu_id, training.host) != (None, None, "127.0.0.1"):
        raise InputError("The cluster places the SGLang servers. Leave out --sglang-base-gpu-id and --sglang-host.")
    first = first if training.base_gpu_id is None else training.base_gpu_id
    if training.urls:
        count = 0
    elif training.colocate and not on_cpu:
        count = training.num_gpus or max(1, ranks // training.gpus_per_server) * training.gpus_per_server
    elif on_cpu or gpu_count is None:
        count = training.num_gpus or training.gpus_per_server
    else:
        left = gpu_count - first - eval_count
        count = training.num_gpus or max(1, left // training.gpus_per_server) * training.gpus_per_server
    meets_the_sender = trains and not on_cpu and first <= trainer < first + count
    if meets_the_sender and config.weights.transport == "broadcast" and not config.offload.train:
        raise InputError(
            "NCCL cannot broadcast within one GPU. On the trainer's GPU, use the transport tensor or disk."
        )
    eval_first = first + count if evaluation.base_gpu_id is None else evaluation.base_gpu_id

    placement = Placement(
        _split(first, count, training.gpus_per_server),
        _split(eval_first, eval_count, evaluation.gpus_per_server),
        on_cpu,
        trains and training.colocate,
    )
    needed = max((gpus.stop for gpus in placement.training + placement.evaluation), default=0)
    if not on_cpu and gpu_count is not None and needed > gpu_count:
        sharing = "" if training.colocate else ", or share the trainer's with --colocate"
        raise InputError(
            f"The trainer and the SGLang servers need {needed} GPUs, but torch sees {gpu_count}. "
            f"Lower --rollout-num-gpus or --eval-num-gpus{sharing}."
        )
    return placement


def _split(first: int, count: int, each: int) -> list[range]:
    return [range(start, start + each) for start in range(first, first + count, each)]
