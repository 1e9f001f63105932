"""Stock SGLang servers as the engine, and the transports that carry weights to them."""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from miles_bundled_vision import IMAGE

from miles_core import Config, KeptSets, Provider, RunContext, hookimpl
from miles_plugin_sglang.installation import lacks
from miles_plugin_sglang.settings import ROUTES, EvalServerSettings, ServerSettings, TransferSettings, check_settings
from miles_plugin_sglang.vision import check_attachments

MILES_API_VERSION = 1
_TRANSPORTS = {
    "broadcast": ("broadcast.Broadcast", "To SGLang by a collective: NCCL between GPUs, or else gloo."),
    "tensor": ("tensors.SharedTensors", "To SGLang on the same host, through shared memory."),
    "disk": ("disk.Disk", "To SGLang through a folder that both sides see."),
    "disk-delta": ("delta.DiskDelta", "As disk, but only the values that changed leave the trainer."),
}
# Some of SGLang's other models, such as Mixtral and OLMoE, crash when they are asked for their routes.
_REPORTING_ROUTES = ("deepseek_v2", "deepseek_v3", "glm4_moe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe")


def _records_unasked(context: RunContext) -> list[str]:
    """A server records routes only if it was started for that."""
    is_launched = not context.config.section(ServerSettings).urls
    return [KeptSets.RECORD] + [ROUTES] * (is_launched and context.model.model_type in _REPORTING_ROUTES)


def _factory(path: str) -> Callable[[Any, RunContext], Any]:
    """Make a factory that imports late, so that `--help` does without torch."""
    module, _, name = f"{__name__}.{path}".rpartition(".")
    return lambda settings, context: getattr(import_module(module), name)(settings, context)


@hookimpl
def miles_backend() -> Provider:
    return Provider(
        "sglang",
        _factory("engine.SGLangEngine"),
        slot="engine",
        settings=ServerSettings,
        reads=(EvalServerSettings,),
        default=True,
        lacks=lacks,
        attachments=(IMAGE,),
        check_attachments=check_attachments,
        records=(ROUTES, KeptSets.RECORD),
        records_unasked=_records_unasked,
        help="Launches SGLang servers, or attaches to running ones.",
    )


@hookimpl
def miles_weight_sync() -> list[Provider]:
    return [
        Provider(name, _factory(f"transports.{path}"), settings=TransferSettings, help=summary)
        for name, (path, summary) in _TRANSPORTS.items()
    ]


@hookimpl
def miles_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    if given.get("rollout.engine", "sglang") != "sglang":
        return {}
    defaults: dict[str, Any] = {"weights.transport": "broadcast"}
    if given.get("sglang.colocate"):
        defaults |= {"offload.train": True, "offload.rollout": True}
        defaults |= {"weights.transport": "tensor"} if given.get("train.nodes", 1) == 1 else {}
    if any(given.get(f"eval_sglang.{name}") for name in ("num_gpus", "urls", "options")):
        defaults["eval.mode"] = "snapshot"
    return defaults


@hookimpl
def miles_check_config(config: Config) -> None:
    check_settings(config, _TRANSPORTS)


@hookimpl
def miles_worker_setup(config: Config) -> None:
    if config.providers.get("transport") == ("broadcast",):
        # SGLang's default. The two ends of an NCCL group must agree on it.
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
