"""A worker in a Ray actor. Calls are pickled by hand, so that nothing is imported before its path is set."""

import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
from loguru import logger

from miles_core import MilesError, WorkerLost, capabilities


@dataclass(frozen=True)
class Whereabouts:
    node: str
    host: str
    gpus: tuple[str, ...]


class Actor:
    def where(self) -> Whereabouts:
        import ray

        node = ray.get_runtime_context().get_node_id()
        return Whereabouts(node, ray.util.get_node_ip_address(), tuple(map(str, ray.get_gpu_ids())))

    def prepare(self, import_paths: list[str], environment: dict[str, str], speaks: bool) -> None:
        sys.path += [path for path in import_paths if path not in sys.path]
        os.environ.update(environment)
        for name, addresses in psutil.net_if_addrs().items():
            # gloo would go by the host's name, which on Debian stands for a loopback address.
            if self.where().host in (address.address for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        logger.remove()
        if speaks:
            logger.add(sys.stderr, level="INFO", format="{message}")
        self.worker = None

    def run(self, pickled: bytes) -> bytes:
        try:
            function, arguments = pickle.loads(pickled)
            return pickle.dumps((function(self, *arguments), None))
        except MilesError as error:
            return pickle.dumps((None, error))
        except BaseException as error:
            # As one of our own errors, which are sure to unpickle.
            wrapped = MilesError(f"{type(error).__name__}: {error}")
            wrapped.__cause__ = error
            return pickle.dumps((None, wrapped))


def _build(actor: Actor, build: Callable[[Any], Any], rank: Any) -> None:
    actor.worker = build(rank)


def _call(actor: Actor, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(actor.worker, *arguments)


class RayWorker(capabilities.RestartableWorker):
    def __init__(self, ray: Any, name: str, **options: Any) -> None:
        self._ray, self._name = ray, name
        self._actor = ray.remote(Actor).options(**options).remote()

    async def ask(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._actor, method).remote(*arguments)
        except self._ray.exceptions.RayError as error:
            # The rest is ids, and guesses at the cause.
            *_, reason = (line for line in f"Ray gives no reason\n{error}".splitlines() if line[:1].strip())
            raise WorkerLost(f"{self._name} is gone. {reason.partition('. ')[0].rstrip('.')}.") from None

    async def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result, error = pickle.loads(await self.ask("run", pickle.dumps((function, arguments))))
        if error is not None:
            raise error
        return result

    async def build(self, build: Callable[[Any], Any], rank: Any) -> None:
        await self._run(_build, build, rank)

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await self._run(_call, function, *arguments)

    async def end(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._actor)
