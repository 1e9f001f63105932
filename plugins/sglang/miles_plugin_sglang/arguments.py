"""The options and the environment of a server that the run launches."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from miles_core import Rank, RunContext
from miles_plugin_sglang.adapters import server_options
from miles_plugin_sglang.layout import Layout
from miles_plugin_sglang.settings import ROUTES, EvalServerSettings, ServerSettings, is_loopback
from miles_plugin_sglang.starting_model import config_overrides
from miles_plugin_sglang.vision import image_options

# SGLang refuses prompts that reach into the last few positions of its context, so it is told of a longer one.
_CONTEXT_MARGIN = 8
_NO_CONTEXT_LIMIT = 1 << 30
_OVERRIDES = "json-model-override-args"
_SHORTEST_SECRET = 8
_URL_SECRETS = re.compile(r"""://(?:([^\s/"']+)@)?[^\s?"']*(?:\?([^\s"']+))?""")
_CPU_OPTIONS = {
    "device": "cpu",
    "attention-backend": "torch_native",
    "sampling-backend": "pytorch",
    "disable-overlap-schedule": True,
    "sleep-on-idle": True,
    # Or each server would take most of the machine's memory.
    "max-total-tokens": 16384,
}
_CPU_ENVIRONMENT = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1", "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"}


@dataclass(frozen=True)
class Launch:
    python: str
    host: str
    words: list[str] = field(repr=False)
    environment: dict[str, str]
    secrets: list[str] = field(default_factory=list, repr=False)
    """These are cut from the server's output, which shows its options."""


def launch_on(servers: int, python: str, model: str, context: RunContext, rank: Rank) -> Launch:
    config, settings = context.config, context.config.section(ServerSettings)
    dtype = config.model.dtype
    options: dict[str, object] = {
        "model-path": model,
        "dtype": ("bfloat16" if rank.gpus else "float32") if dtype == "auto" else dtype,
        "trust-remote-code": config.model.trust_remote_code,
        "grammar-backend": "none",
        "log-level-http": "warning",
        **image_options(context),
    }
    if context.model.context_length < _NO_CONTEXT_LIMIT:
        options["context-length"] = context.model.context_length + _CONTEXT_MARGIN
    if not context.for_evaluation:
        options["enable-return-routed-experts"] = ROUTES in context.records
        if config.lora.rank and not config.debug.rollout_only and not settings.merge_adapter:
            options |= server_options(config, Layout.of(Path(model)))
    if not rank.gpus:
        options |= _CPU_OPTIONS | ({"lora-backend": "torch_native"} if "enable-lora" in options else {})
    else:
        options |= {"tp-size": len(rank.gpus), "base-gpu-id": rank.gpus[0]}
        options["enable-deterministic-inference"] = bool(config.providers.get("numerics"))
        # Or a token that was under way at an in_place pause would be stamped with the next version.
        options["disable-overlap-schedule"] = config.weights.pause_mode == "in_place"
        options["enable-memory-saver"] = config.offload.rollout and not context.for_evaluation
    given = {**settings.options, **(config.section(EvalServerSettings).options if context.for_evaluation else {})}
    options |= given
    if overrides := config_overrides(context):
        own: Any = given.get(_OVERRIDES, {})
        # SGLang says what is wrong with a value that is no JSON object.
        with suppress(ValueError, TypeError):
            options[_OVERRIDES] = overrides | (json.loads(own) if isinstance(own, str) else own)
    return Launch(python, rank.host, as_words(options), _environment(settings, rank, servers), _secrets_in(given))


def _secrets_in(options: Mapping[str, object]) -> list[str]:
    """Return what came from the environment, unless it is a path, and the passwords and queries of URLs."""
    text = " ".join(as_words(options))
    found = {value for value in os.environ.values() if len(value) >= _SHORTEST_SECRET and value in text}
    found = {value for value in found if not os.path.exists(value)}
    found.update(filter(None, chain(*_URL_SECRETS.findall(text))))
    return sorted(found, key=len, reverse=True)


def as_words(options: Mapping[str, object]) -> list[str]:
    words: list[str] = []
    for name, value in options.items():
        if isinstance(value, list | tuple):
            words += [f"--{name}", *map(str, value)]
        elif str(value).lower() in ("true", "false"):
            words += [f"--{name}"] * (str(value).lower() == "true")
        else:
            words.append(f"--{name}={json.dumps(value) if isinstance(value, Mapping) else value}")
    return words


def _environment(settings: ServerSettings, rank: Rank, servers: int) -> dict[str, str]:
    environment = {
        # SGLang takes a folder that it cannot find for a name on the hub.
        "HF_HUB_OFFLINE": "1",
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
        "SGLANG_HOST_IP": rank.host,
    }
    if is_loopback(rank.host):
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if not rank.gpus:
        share = max(1, (os.cpu_count() or 1) // (2 * servers))
        environment |= _CPU_ENVIRONMENT | {"OMP_NUM_THREADS": str(settings.cpu_threads or share)}
    return environment
