"""The default sandbox, for a server of the user's or for terminal tasks."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp

from miles_core import Config, Episode, InputError, RunContext
from miles_plugin_openenv.enclosure import (
    INSIDE,
    WORK_DISK,
    Enclosure,
    Limits,
    View,
    is_visible_inside,
    lacks,
    python_folders,
)
from miles_plugin_openenv.errors import ActionFailed, CapHit, SandboxError
from miles_plugin_openenv.sandboxes.listener import PrivateListener
from miles_plugin_openenv.sandboxes.protocol import Sandbox, SandboxProvider
from miles_plugin_openenv.sandboxes.redaction import secrets_among
from miles_plugin_openenv.settings import BubblewrapSettings, SandboxSettings, action_seconds
from miles_plugin_openenv.terminal import OPTIONS_VARIABLE
from miles_plugin_openenv.terminal.tasks import Task, load_tasks

_URL = "http://sandbox"
_A_YEAR = 365 * 86400
_SCRATCH = {place: f"{WORK_DISK}/{Path(place).name}" for place in ("/app", "/tmp", "/root", "/dev/shm")}


def build(settings: BubblewrapSettings, context: RunContext) -> SandboxProvider:
    limits = Limits(settings.memory_mb << 20, settings.processes, settings.disk_mb << 20, settings.output_kb << 10)
    provider: SandboxProvider
    if settings.tasks is not None:
        for task in load_tasks(Path(settings.tasks)).values():
            _check_hidden(task)
            _check_time(task, context.config)
        provider = TerminalServer(settings, limits, context.config.section(SandboxSettings).max_open)
    else:
        provider = EnclosedServers(settings, limits)
    # Last, so that tasks and settings can be checked on any machine.
    if missing := lacks():
        raise InputError(_refusal(missing[0]))
    return provider


def _check_hidden(task: Task) -> None:
    for path in (task.folder / "tests", task.folder / "solution"):
        if is_visible_inside(path):
            raise InputError(f"{path.resolve()} is in a system folder, which every sandbox can read. Move the tasks.")


def _check_time(task: Task, config: Config) -> None:
    seconds = min(task.agent_seconds, action_seconds(config)) + task.test_seconds
    if seconds >= config.rollout.episode_timeout:
        raise InputError(
            f"The commands and tests of {task.folder.name} may take {seconds:g} s, so work that hangs its tests would "
            "get no verdict instead of a bad one. Raise --rollout-episode-timeout, "
            "or lower timeout_sec in its task.toml."
        )


def _refusal(cause: str) -> str:
    return f"The sandbox bubblewrap does not work on this machine, and nothing is run without a sandbox. {cause}"


class _Trial:
    """It runs one command before the first episode, so that a machine that forbids namespaces says so at once."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._passed = limits, False

    async def require(self) -> None:
        if self._passed:
            return
        enclosure = await Enclosure.open(self._limits)
        try:
            outcome = await enclosure.run(["true"], View({}), 60)
            if outcome.status != 0:
                raise SandboxError(outcome.output or f"it reached the cap on {outcome.cap}")
        except SandboxError as error:
            raise InputError(_refusal(f"It needs release 0.8 or later, and nested user namespaces: {error}")) from None
        finally:
            await enclosure.close()
        self._passed = True


async def _wait_for_server(listener: PrivateListener) -> bool:
    """The request waits in the socket's backlog until the server has started, or has died."""
    try:
        connector, unhurried = aiohttp.UnixConnector(listener.path), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=unhurried) as http, http.get(f"{_URL}/health"):
            return True
    except (aiohttp.ClientError, OSError):
        return False


class EnclosedServers:
    """Each episode gets a whole server, since that may run the model's code in its own process."""

    def __init__(self, settings: BubblewrapSettings, limits: Limits) -> None:
        assert settings.app is not None
        self._limits, self._trial, self.secrets = limits, _Trial(limits), secrets_among(settings.variables)
        self._app = settings.app if ":" in settings.app else ":".join(settings.app.rsplit(".", 1))
        places = {path: path for path in python_folders(sys.base_prefix, sys.prefix)}
        places |= {"/server/serve.py": str(INSIDE / "serve.py"), **_source_of(self._app)}
        for path in settings.mounts:
            if not os.path.exists(path):
                raise InputError(f"--bubblewrap-mounts {path} does not exist.")
            places[path] = path
        self._shared = {f"/shared/{number}": path for number, path in enumerate(places.values())}
        self._view = View(_SCRATCH, dict(zip(places, self._shared, strict=True)), settings.variables, "/app")

    async def open(self, episode: Episode) -> Sandbox:
        await self._trial.require()
        listener = PrivateListener()
        descriptors = [listener.socket.fileno()]
        try:
            enclosure = await Enclosure.open(self._limits, self._shared, descriptors)
        except BaseException:
            listener.close()
            raise
        listener.socket.close()
        command = [sys.executable, "/server/serve.py", self._app, str(descriptors[0])]
        serving = asyncio.create_task(enclosure.run(command, self._view, _A_YEAR, descriptors=descriptors))

        async def check() -> None:
            if (await asyncio.wait([serving], timeout=2))[0]:
                outcome = serving.result()
                if outcome.cap:
                    raise CapHit(outcome.cap)
                raise ActionFailed(f"the server ended with status {outcome.status}. {outcome.output.strip()[-2000:]}")
            # No network lies in between.
            raise ActionFailed("the server does not answer")

        async def close() -> None:
            serving.cancel()
            listener.close()
            await enclosure.close()
            await asyncio.gather(serving, return_exceptions=True)

        try:
            if not await _wait_for_server(listener):
                await check()
        except BaseException as error:
            await close()
            if isinstance(error, CapHit):
                raise SandboxError(f"the server alone reaches the cap on {error.cap}. Raise that.") from None
            if isinstance(error, ActionFailed):
                raise SandboxError(str(error)) from None
            raise
        return Sandbox(_URL, close, unix_socket=listener.path, secrets=self.secrets, check=check)


def _source_of(app: str) -> dict[str, str]:
    """Find the app's own module or package, without what lies beside it. It is never imported outside a sandbox."""
    module, _, attribute = app.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), attribute]) or attribute == "py":
        raise InputError(f"--openenv-app {app} is not a dotted path. For `app` in my_env.py, write my_env.app.")
    top = module.partition(".")[0]
    if (spec := importlib.util.find_spec(top)) is None:
        raise InputError(f"--openenv-app: there is no module {top} in the working or config folder, or installed.")
    path = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    return {f"/server/{Path(path).name}": path}


class TerminalServer:
    """This one trusted server holds the tests, and gives each session an enclosure for the agent's commands."""

    def __init__(self, settings: BubblewrapSettings, limits: Limits, capacity: int) -> None:
        assert settings.tasks is not None
        self._trial, self.secrets = _Trial(limits), secrets_among(settings.variables)
        self._options = {
            "folder": settings.tasks,
            "limits": vars(limits),
            "variables": settings.variables,
            "command_seconds": settings.command_timeout,
            "run_solutions": settings.run_solutions,
            "capacity": capacity,
        }
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> None:
        self.close()
        self._listener, self._log = PrivateListener(), tempfile.TemporaryFile()  # noqa: SIM115
        descriptor = self._listener.socket.fileno()
        # It ends with its input, however this process ends.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "miles_plugin_openenv.terminal", str(descriptor)],
            # Not as an argument, which every user of the machine can read.
            env=os.environ | {OPTIONS_VARIABLE: json.dumps(self._options)},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[descriptor],
            start_new_session=True,
        )
        self._listener.socket.close()

    async def open(self, episode: Episode) -> Sandbox:
        await self._trial.require()
        if self._process is None or self._process.poll() is not None:
            self._start()
        if not await _wait_for_server(self._listener):
            said = os.pread(self._log.fileno(), 2000, max(0, self._log.seek(0, os.SEEK_END) - 2000))
            raise SandboxError(f"the terminal server ended. {said.decode(errors='replace').strip()}")
        return Sandbox(_URL, unix_socket=self._listener.path, secrets=self.secrets)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()
            self._listener.close()
            self._log.close()
