"""The plugin's settings, and the rules between them."""

import ipaddress
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import ClassVar
from urllib.parse import urlsplit

from miles_core import Config, InputError, setting

KEY_VARIABLE, PYTHON_VARIABLE = "MILES_SGLANG_KEY", "MILES_SGLANG_PYTHON"
ROUTES = "routes"
_Condition = tuple[str, Callable[[Config], bool]]


def has_eval_fleet(config: Config) -> bool:
    return config.eval.mode == "snapshot" and bool(config.providers.get("evaluator"))


def _launches_for_training(config: Config) -> bool:
    return not config.section(ServerSettings).urls


def _launches_for_evaluation(config: Config) -> bool:
    return has_eval_fleet(config) and not config.section(EvalServerSettings).urls


def _transport_is(*names: str) -> _Condition:
    return f"the transport is {' or '.join(names)}", lambda config: config.weights.transport in names


_LAUNCHING: _Condition = ("--sglang-urls is not set", _launches_for_training)
_LAUNCHING_FOR_EVAL: _Condition = ("snapshots are evaluated, without --eval-sglang-urls", _launches_for_evaluation)
_LAUNCHING_ANY: _Condition = (
    "the run launches a server",
    lambda config: _launches_for_training(config) or _launches_for_evaluation(config),
)


@dataclass(frozen=True)
class ServerSettings:
    """The engine `sglang`. On a CPU, each "GPU" is one server."""

    section: ClassVar[str] = "sglang"
    urls: tuple[str, ...] = setting((), "Running servers to use.")
    key_env: str | None = setting(
        None,
        f"The environment variable that holds their key. Unset: {KEY_VARIABLE}, if they have one.",
        only_if=("--sglang-urls is set", lambda config: not _launches_for_training(config)),
    )
    python: str | None = setting(
        None,
        f"The Python that has SGLang. Unset: ${PYTHON_VARIABLE}, or else this one.",
        kind="input_path",
        only_if=_LAUNCHING_ANY,
    )
    num_gpus: int | None = setting(
        None,
        "GPUs for all servers. Unset: the rest, or the trainer's under --colocate. One server on a CPU or cluster.",
        flag="--rollout-num-gpus",
        minimum=1,
        only_if=_LAUNCHING,
    )
    gpus_per_server: int = setting(
        1,
        "GPUs of one server, in tensor parallel.",
        flag="--rollout-num-gpus-per-engine",
        minimum=1,
        only_if=_LAUNCHING,
    )
    base_gpu_id: int | None = setting(
        None, "The first server's GPU. Unset: the one after the trainer's.", minimum=0, only_if=_LAUNCHING
    )
    colocate: bool = setting(
        False,
        "Put the servers on the trainer's GPUs. Turns on offloading, and on one machine the transport tensor.",
        flag="--colocate",
        only_if=_LAUNCHING,
    )
    options: Mapping[str, object] = setting(
        {}, "Any other option of SGLang's: --sglang-NAME becomes its --NAME.", flag="--sglang-*", only_if=_LAUNCHING_ANY
    )
    host: str = setting(
        "127.0.0.1", "The address to listen on. Change it only for a trainer on another host.", only_if=_LAUNCHING_ANY
    )
    cpu_threads: int | None = setting(
        None, "Threads of each server on a CPU. Unset: they share half the cores.", minimum=1, only_if=_LAUNCHING_ANY
    )
    merge_adapter: bool = setting(
        False,
        "Send weights with the LoRA adapter merged in. Below float32, rounding then loses small updates.",
        only_if=("--lora-rank is set", lambda config: config.lora.rank > 0),
    )
    server_concurrency: int = setting(512, "Most requests open at one server.", minimum=1)
    start_timeout: float = setting(600.0, "Seconds that a server may take to start, or to come back.", above=0)
    max_restarts: int = setting(3, "How often in a row a dead server is replaced, or a request repeated.", minimum=0)
    health_interval: float = setting(
        5.0, "Seconds between health checks.", flag="--rollout-health-check-interval", above=0
    )
    health_timeout: float = setting(
        300.0,
        "Seconds that a server may take over a health check or one transfer of weights. Two missed checks end it.",
        flag="--rollout-health-check-timeout",
        above=0,
    )


@dataclass(frozen=True)
class EvalServerSettings:
    """The SGLang servers that evaluate snapshots. Setting any turns on `--eval-mode snapshot`."""

    section: ClassVar[str] = "eval_sglang"
    urls: tuple[str, ...] = setting(
        (), "Running servers, which must see the run folder.", only_if=("snapshots are evaluated", has_eval_fleet)
    )
    key_env: str | None = setting(
        None,
        f"The environment variable that holds their key. Unset: {KEY_VARIABLE}, if they have one.",
        only_if=("--eval-sglang-urls is set", lambda config: bool(config.section(EvalServerSettings).urls)),
    )
    num_gpus: int | None = setting(
        None,
        "GPUs for them, after the training servers'. Unset: one server's.",
        flag="--eval-num-gpus",
        minimum=1,
        only_if=_LAUNCHING_FOR_EVAL,
    )
    gpus_per_server: int = setting(
        1, "GPUs of one server.", flag="--eval-num-gpus-per-engine", minimum=1, only_if=_LAUNCHING_FOR_EVAL
    )
    base_gpu_id: int | None = setting(
        None, "The first one's GPU. Unset: the next that is free.", minimum=0, only_if=_LAUNCHING_FOR_EVAL
    )
    options: Mapping[str, object] = setting(
        {}, "Options of SGLang's, on top of --sglang-*.", flag="--eval-sglang-*", only_if=_LAUNCHING_FOR_EVAL
    )


@dataclass(frozen=True)
class TransferSettings:
    """The transports to SGLang."""

    section: ClassVar[str] = "transfer"
    buffer_size: int = setting(
        512 * 2**20, "Bytes of weights in one bucket or file.", flag="--update-weight-buffer-size", minimum=1
    )
    disk_dir: str | None = setting(
        None,
        "A folder that the trainer writes and the servers' host reads. Unset: the run folder.",
        flag="--update-weight-disk-dir",
        kind="output_path",
        only_if=_transport_is("disk", "disk-delta"),
    )
    local_dir: str | None = setting(
        None,
        "A folder near the servers, for the copy that deltas are applied to. Unset: the run folder.",
        flag="--update-weight-local-checkpoint-dir",
        kind="output_path",
        only_if=_transport_is("disk-delta"),
    )


_NOT_PASSED_ON = {
    "model model-path tokenizer-path": "The model is --hf-checkpoint.",
    "api-key admin-api-key": f"A launched server gets a secret key, and ${KEY_VARIABLE} holds that of a running one.",
    "ssl-*": "The run speaks plain HTTP to the servers that it launches.",
    "port nccl-port": "Each server takes a free port.",
    "tp tp-size tensor-parallel-size": "Use --rollout-num-gpus-per-engine.",
    "pp-size pipeline-parallel-size nnodes node-rank dist-init-addr": "A server is one pipeline stage on one host.",
    "context-length allow-auto-truncate": "Use --rollout-max-context-len.",
    "device gpu-id-step": "Use --device and --sglang-base-gpu-id.",
    "weight-version": "The run numbers its weights.",
    "config": "Put the options under sglang.options in the run's config.",
    "router-*": "There is no router: give the servers themselves to --sglang-urls.",
    "host": "Use --sglang-host, which holds for all servers.",
    "base-gpu-id": "Set base_gpu_id beside `options`.",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def key_of(fleet: ServerSettings | EvalServerSettings) -> str | None:
    return os.environ.get(fleet.key_env or KEY_VARIABLE, "").strip() or None


def check_settings(config: Config, transports: Collection[str]) -> None:
    transport = next(iter(config.providers.get("transport", ())), None)
    if config.providers.get("engine") != ("sglang",):
        if transport in transports:
            raise InputError(f"The transport {transport} carries weights to SGLang, but rollout.engine names another.")
        return
    training, evaluation = config.section(ServerSettings), config.section(EvalServerSettings)
    _check_fleet(training, "--sglang", "--rollout")
    _check_fleet(evaluation, "--eval-sglang", "--eval")
    urls = [url.rstrip("/") for url in (*training.urls, *evaluation.urls)]
    if repeated := [url for url in urls if urls.count(url) > 1]:
        raise InputError(f"The SGLang server {repeated[0]} is named twice.")
    if transport == "tensor" and not all(is_loopback(urlsplit(url).hostname or "") for url in training.urls):
        raise InputError("The transport tensor shares memory, so --sglang-urls must all be on this host's loopback.")
    if config.rollout.top_k == 1 and config.rollout.temperature not in (0, 1):
        raise InputError("With --rollout-top-k 1, SGLang's log-probs ignore the temperature. Use a temperature of 1.")


def _check_fleet(fleet: ServerSettings | EvalServerSettings, prefix: str, role: str) -> None:
    for url in fleet.urls:
        _check_url(url, f"{prefix}-urls")
    if fleet.num_gpus is not None and fleet.num_gpus % fleet.gpus_per_server:
        raise InputError(
            f"{role}-num-gpus-per-engine {fleet.gpus_per_server} does not divide {role}-num-gpus {fleet.num_gpus}."
        )
    if fleet.key_env and not key_of(fleet):
        # Without its value, which may be the key itself.
        raise InputError(f"{prefix}-key-env takes the name of an environment variable, and that one is not set.")
    for name in (name.partition("=")[0].lstrip("-") for name in fleet.options):
        for patterns, advice in _NOT_PASSED_ON.items():
            # SGLang takes the beginning of an option's name for the whole.
            if any(fnmatch(name, pattern) or (name[1:] and pattern.startswith(name)) for pattern in patterns.split()):
                raise InputError(f"{prefix}-{name} is not passed on to SGLang. {advice}")


def _check_url(url: str, flag: str) -> None:
    if set(url) & set("@?#"):
        raise InputError(
            f"{flag} takes no user or query, which would save a password in the config. Put the key in ${KEY_VARIABLE}."
        )
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    except ValueError:
        pass
    raise InputError(f"{flag} takes addresses such as http://127.0.0.1:30000, not {url!r}.")
