"""The training side of a tracker: it starts a follower of metrics.jsonl, and waits for it only at the end."""

import asyncio
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core import Event, RunContext, RunStarted

FINISH_SECONDS = 45
# They mark the lines of the follower's log that are meant for the user.
NOTE, FAULT = "miles note: ", "miles fault: "


class Tracker:
    """A process keeps a library's hangs, crashes, prompts and exit handlers away from training; a thread would not."""

    def __init__(self, name: str, settings: Any, context: RunContext) -> None:
        self._name, self._settings = name, settings
        self._process: subprocess.Popen[bytes] | None = None
        self._log, self._read, self._fault = Path(), 0, ""

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._start(event)
        else:
            self._look_in()

    def _start(self, event: RunStarted) -> None:
        self._log = event.folder / "logs" / f"{self._name}.log"
        self._log.parent.mkdir(exist_ok=True)
        arguments = [self._name, str(event.folder), str(event.step), json.dumps(dataclasses.asdict(self._settings))]
        with self._log.open("ab") as log:
            self._read = log.tell()
            # In a session of its own, as Ctrl-C is the driver's to handle.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.follower", *arguments, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )

    def _look_in(self) -> None:
        if self._process is None:
            return
        status = self._process.poll()
        for line in self._new_lines():
            if line.startswith(NOTE):
                logger.info("{}", line.removeprefix(NOTE))
            elif line.startswith(FAULT):
                self._fault = line.removeprefix(FAULT).rstrip(".")
        if status == 0:
            self._end()
        elif status is not None:
            self._give_up(f"failed: {self._fault or f'its process ended with status {status}'}")

    def _new_lines(self) -> list[str]:
        try:
            with self._log.open("rb") as log:
                log.seek(self._read)
                whole_lines, line_end, _ = log.read().rpartition(b"\n")
        except OSError:
            return []
        self._read += len(whole_lines + line_end)
        return whole_lines.decode(errors="replace").splitlines()

    def _give_up(self, cause: str) -> None:
        logger.warning(
            "The tracker {} {}. Training does not depend on it, and a resume sends all metrics again. See {}.",
            self._name,
            cause,
            self._log,
        )
        self._end()

    def _end(self) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        assert process.stdin is not None
        process.stdin.close()

    async def close(self) -> None:
        try:
            if self._process is not None and self._process.stdin is not None:
                with suppress(BrokenPipeError):
                    self._process.stdin.write(b"\n")
            deadline = time.monotonic() + FINISH_SECONDS
            while self._process is not None and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
                self._look_in()
            if self._process is not None:
                self._give_up(f"did not finish within {FINISH_SECONDS} s of the run's end")
        finally:
            self._end()
