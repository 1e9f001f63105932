"""Stock SGLang servers as the engine, and the transports that carry weights to them."""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from miles_core import Config, Provider, RunContext, hookimpl
from miles_plugin_sglang.installation import lacks
from miles_plugin_sglang.settings import ROUTES, EvalServerSettings, ServerSettings, TransferSettings, check_settings

MILES_API_VERSION = 1
_TRANSPORTS = {
    "broadcast": ("broadcast.Broadcast", "To SGLang by a collective: NCCL between GPUs, or else gloo."),
    "tensor": ("tensors.SharedTensors", "To SGLang on the same host, through shared memory."),
    "disk": ("disk.Disk", "To SGLang through a folder that both sides see."),
    "disk-delta": ("delta.DiskDelta", "As disk, but only the values that changed leave the trainer."),
}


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
        records=(ROUTES,),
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
    if given.get("sglang.urls") and not given.get("routing_replay.required"):
        # Only a server that was started for it records routes.
        defaults["routing_replay.by_default"] = False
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
