"""The driver's connection to a cluster. Ray is imported only once its environment is set."""

import asyncio
import logging
import os
import secrets
import socket
import sys
from typing import Any

from loguru import logger

from miles_core import InputError, MilesError
from miles_plugin_ray.own_cluster import ON_LOOPBACK, OwnCluster
from miles_plugin_ray.settings import RaySettings

_POLL_SECONDS = 0.1
_KNOCK_SECONDS = 10


class Connection:
    ray: Any

    def __init__(self, settings: RaySettings) -> None:
        self._settings, self._is_ours = settings, False
        self._own: OwnCluster | None = None
        self.environment = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
        """The workers get these variables, so that a model's name means to them what it does to the driver."""

    async def open(self, cpus: int) -> None:
        address = self._settings.address
        if address is None or address.startswith(("127.", "localhost:")):
            if "ray" in sys.modules and not ON_LOOPBACK.items() <= os.environ.items():
                raise InputError(
                    "Ray was imported before the run, and would listen on the network. "
                    "Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 first, or import it later."
                )
            os.environ.update(ON_LOOPBACK)
        if address is None:
            address = await self._start_own(cpus)
        elif address != "auto":
            await asyncio.to_thread(_knock, address)
        import ray

        self.ray = ray
        if ray.is_initialized():
            if address != "auto":
                raise InputError(
                    "This process is connected to Ray already. To use that cluster, give --ray-address auto."
                )
            return
        try:
            self._is_ours = True
            # Off the main thread, where it would take SIGTERM for itself.
            await asyncio.to_thread(ray.init, address, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise InputError(f"Cannot connect to --ray-address {address}: {error}") from None

    async def _start_own(self, cpus: int) -> str:
        # Ray reads its token once in a process.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        self._own, self.environment["HOME"] = OwnCluster(cpus), os.path.expanduser("~")
        try:
            async with asyncio.timeout(self._settings.timeout):
                while (address := self._own.address()) is None:
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise MilesError(f"Ray did not start in {self._settings.timeout:g} s (--ray-timeout).") from None
        logger.info("Started Ray at {}.", address)
        return address

    async def close(self) -> None:
        try:
            if self._is_ours:
                await asyncio.to_thread(self.ray.shutdown)
        finally:
            if self._own is not None:
                await asyncio.to_thread(self._own.end)


def _knock(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise InputError(f"--ray-address takes HOST:PORT or auto, not {address!r}. Run on a machine of the cluster.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Nothing answers at --ray-address {address}: {error}") from None
