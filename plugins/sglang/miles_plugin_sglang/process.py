"""The processes of one launched server. They end when its standard input does, however the driver ends."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import weakref
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from miles_core import InputError, Rank
from miles_plugin_sglang.arguments import Launch

_SCRIPT = Path(__file__).with_name("inside") / "serve.py"
_END_SECONDS = 30
_inputs = weakref.WeakSet[Any]()


def _let_go_of_inputs() -> None:
    """A fork of the driver that held them would keep the servers alive after it."""
    with open(os.devnull, "wb") as nothing:
        for stream in (stream for stream in _inputs if not stream.closed):
            os.dup2(nothing.fileno(), stream.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_let_go_of_inputs)


class ServerProcess:
    def __init__(self, launch: Launch, log: Path | None) -> None:
        self.key = secrets.token_hex(24)
        self._secrets = [self.key, *launch.secrets]
        self._log, self._last_lines = log, deque[str](maxlen=12)
        port = _free_port(launch.host)
        self.url = f"http://[{launch.host}]:{port}" if ":" in launch.host else f"http://{launch.host}:{port}"
        self._scratch = tempfile.mkdtemp(prefix="miles-sglang-")
        # The store is a file, since SGLang's TCP rendezvous listens on every interface.
        files = {"TMPDIR": self._scratch, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._scratch}/store"}
        self._process = subprocess.Popen(
            [launch.python, str(_SCRIPT)],
            env={**os.environ, **launch.environment, **files},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self._process.pid
        _inputs.add(self._process.stdin)
        self._reader = threading.Thread(target=self._copy_output, daemon=True)
        self._reader.start()
        # Both keys, as /server_info shows the admin key to whoever may generate.
        own = [f"--host={launch.host}", f"--port={port}", f"--api-key={self.key}", f"--admin-api-key={self.key}"]
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            order = {"words": [*launch.words, *own], "scratch": self._scratch}
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
            self._process.stdin.flush()

    def _copy_output(self) -> None:
        """Copy on a thread, so that a busy event loop never blocks the server on a full pipe."""
        assert self._process.stdout is not None
        with ExitStack() as files, self._process.stdout as output:
            log = None
            for raw in output:
                line = raw.decode(errors="replace")
                for secret in self._secrets:
                    line = line.replace(secret, "<key>")
                self._last_lines.append(line.rstrip()[:300])
                with suppress(OSError):
                    if log is None and self._log is not None:
                        self._log.parent.mkdir(exist_ok=True)
                        log = files.enter_context(self._log.open("ab", buffering=0))
                    if log is not None:
                        log.write(line.encode())

    @property
    def status(self) -> int | None:
        return self._process.poll()

    @property
    def last_lines(self) -> list[str]:
        return list(self._last_lines)

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        # The output ends when the last of its processes has, and has let go of its GPU.
        self._reader.join(_END_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_END_SECONDS)
        shutil.rmtree(self._scratch, ignore_errors=True)


class ServerHost:
    """This is the worker that owns a server's processes, in the driver or wherever a cluster puts it."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.process: ServerProcess | None = None

    def where(self) -> Rank:
        return self._rank

    def start(self, launch: Launch, log: Path | None) -> tuple[str, str, int]:
        self.process = process = ServerProcess(launch, log)
        return process.url, process.key, process.pid

    def status(self) -> int | None:
        return self.process.status if self.process else None

    def end(self) -> list[str]:
        """End the server, and return its last lines."""
        process, self.process = self.process, None
        if process is None:
            return []
        process.end()
        return process.last_lines


def _free_port(host: str) -> int:
    try:
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        raise InputError(f"--sglang-host {host} is not an address of this machine: {error}") from None
