"""Docker and Daytona, through OpenEnv's providers. Those block, and each holds one container."""

import asyncio
import importlib.metadata
import re
import shutil
import socket
import subprocess
from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from miles_core import Episode, InputError, RunContext
from miles_plugin_openenv.errors import ActionFailed, SandboxError, Throttled
from miles_plugin_openenv.sandboxes.protocol import Sandbox
from miles_plugin_openenv.sandboxes.redaction import secret_in, secrets_among
from miles_plugin_openenv.settings import ContainerSettings, DaytonaSettings, SandboxSettings

# OpenEnv names a container after the millisecond, and a free port can be taken before Docker binds it.
_DOCKER_ASKS_AGAIN = re.compile(r"toomanyrequests|already in use|already allocated", re.IGNORECASE)
_PATIENCE_SECONDS = 10


def docker_lacks() -> list[str]:
    return [] if shutil.which("docker") else ["It needs the command docker."]


def daytona_lacks() -> list[str]:
    with suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("daytona").startswith("0."):
            return []
    return ["It needs a release of the package daytona below 1, as OpenEnv's provider does."]


class _Containers(ABC):
    def __init__(self, context: RunContext, lacks: list[str]) -> None:
        if lacks:
            raise InputError(f"The sandbox {type(self).__name__.lower()} cannot be used. {lacks[0]}")
        self._settings, pool = context.config.section(ContainerSettings), context.config.section(SandboxSettings)
        secrets = {name: secret_in(name, "--container-secrets") for name in self._settings.secrets}
        self.secrets = (*secrets.values(), *secrets_among(self._settings.variables))
        self._variables, self._seconds = {**self._settings.variables, **secrets}, pool.timeout
        self._threads = ThreadPoolExecutor(pool.max_open + pool.max_starting)

    @abstractmethod
    def _provider(self) -> Any: ...

    @abstractmethod
    def _start(self, provider: Any, image: str) -> str: ...

    @abstractmethod
    def _is_throttling(self, error: Exception) -> bool: ...

    @abstractmethod
    def _has_lost_server(self, provider: Any, url: str) -> bool:
        """Say whether the server has ended or hangs. It raises if the service itself fails."""

    def _stop(self, provider: Any) -> None:
        try:
            provider.stop_container()
        finally:
            provider.close()

    def _start_or_stop(self, image: str) -> tuple[Any, str]:
        provider = self._provider()
        try:
            return provider, self._start(provider, image)
        except Exception as error:
            with suppress(Exception):
                self._stop(provider)
            if self._is_throttling(error):
                raise Throttled(str(error)) from None
            raise

    async def open(self, episode: Episode) -> Sandbox:
        image = episode.metadata.get("image") or self._settings.image
        if not isinstance(image, str) or not re.fullmatch(r"\w\S*", image):
            raise InputError(
                f"Row {episode.prompt.row} needs the name of an image, in its metadata or --container-image, "
                f"but has {image!r}."
            )
        starting = self._threads.submit(self._start_or_stop, image)
        try:
            provider, url = await asyncio.wrap_future(starting)
        except asyncio.CancelledError:
            # A thread cannot be interrupted, so it stops what it goes on to start.
            starting.add_done_callback(self._stop_unwanted)
            raise

        async def close() -> None:
            await asyncio.wrap_future(self._threads.submit(self._stop, provider))

        async def check() -> None:
            try:
                is_lost = await asyncio.wrap_future(self._threads.submit(self._has_lost_server, provider, url))
            except Exception as error:
                raise SandboxError(f"the container's service has failed: {type(error).__name__}: {error}") from None
            if is_lost:
                raise ActionFailed("the container's server has ended or hangs")

        return Sandbox(url, close, secrets=self.secrets + self._secrets_in(url), check=check)

    def _secrets_in(self, url: str) -> tuple[str, ...]:
        return ()

    def _stop_unwanted(self, starting: Future[tuple[Any, str]]) -> None:
        if not starting.cancelled() and starting.exception() is None:
            with suppress(Exception):
                self._stop(starting.result()[0])

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown)


class Docker(_Containers):
    def __init__(self, settings: ContainerSettings, context: RunContext) -> None:
        super().__init__(context, docker_lacks())

    def _provider(self) -> Any:
        from openenv.core.containers.runtime.providers import LocalDockerProvider

        return LocalDockerProvider()

    def _start(self, provider: Any, image: str) -> str:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        # OpenEnv writes this into `docker run -p`, where a bare port would be open on every interface.
        provider.start_container(image, port=address, env_vars=self._variables)
        provider.wait_for_ready(f"http://{address}", timeout_s=self._seconds)
        return f"http://{address}"

    def _has_lost_server(self, provider: Any, url: str) -> bool:
        with suppress(TimeoutError):
            provider.wait_for_ready(url, timeout_s=_PATIENCE_SECONDS)
            return False
        subprocess.run(["docker", "version"], capture_output=True, check=True, timeout=_PATIENCE_SECONDS)
        return True

    def _is_throttling(self, error: Exception) -> bool:
        return bool(_DOCKER_ASKS_AGAIN.search(str(error)))


class Daytona(_Containers):
    def __init__(self, settings: DaytonaSettings, context: RunContext) -> None:
        super().__init__(context, daytona_lacks())
        self._own, self._key = settings, secret_in("DAYTONA_API_KEY", "The sandbox daytona")
        self.secrets += (self._key,)

    def _provider(self) -> Any:
        from openenv.core.containers.runtime.daytona_provider import DaytonaProvider

        return DaytonaProvider(
            api_key=self._key,
            auto_stop_interval=self._own.idle_minutes,
            cmd=self._own.command,
            create_timeout=self._seconds,
        )

    def _start(self, provider: Any, image: str) -> str:
        url: str = provider.start_container(image, env_vars=self._variables)
        try:
            provider.wait_for_ready(url, timeout_s=self._seconds)
        except TimeoutError:
            # OpenEnv's message holds the signed URL.
            raise TimeoutError("its server did not become ready (--sandbox-timeout)") from None
        return url

    def _has_lost_server(self, provider: Any, url: str) -> bool:
        # It asks Daytona about the process, so these errors come only from a service that answers.
        with suppress(RuntimeError, TimeoutError):
            provider.wait_for_ready(url, timeout_s=_PATIENCE_SECONDS)
            return False
        return True

    def _secrets_in(self, url: str) -> tuple[str, ...]:
        """The signature is part of the host's name."""
        host = urlsplit(url).hostname or url
        return url, host

    def _is_throttling(self, error: Exception) -> bool:
        from daytona import DaytonaRateLimitError

        return isinstance(error, DaytonaRateLimitError) or getattr(error, "status_code", None) == 429
