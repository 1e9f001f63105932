"""One attempt at a task: its setup, the agent's commands, and then the tests."""

import asyncio
import dataclasses
import io
import json
import math
import tarfile
import time
from collections.abc import Mapping
from pathlib import Path

from miles_plugin_openenv.enclosure import JUDGE_DISK, WORK_DISK, Enclosure, Outcome, View
from miles_plugin_openenv.errors import CapHit, SandboxError
from miles_plugin_openenv.terminal.dockerfile import Copy
from miles_plugin_openenv.terminal.tasks import Task

_UNPACK = "tar --extract --preserve-permissions --no-same-owner --directory /"
# A link such as answer -> /tests/expected would pass any comparison.
_REMOVE_LINKS_TO_THE_TESTS = r"""
tests=$(stat --format %d /tests)
find "$@" -type l -print0 | while IFS= read -rd '' link; do
    case $(stat --dereference --format %d "$link" 2>/dev/null):$(realpath --canonicalize-missing "$link") in
        "$tests":* | *: | *:/) rm "$link" ;;
        *:/dev/null) ;;
        *:/tests/* | *:/logs | *:/logs/* | *:/proc | *:/proc/* | *:/dev | *:/dev/*) rm "$link" ;;
    esac
done
"""
# The status of env, when it cannot enter the working folder.
_NOT_STARTED = 125
_READ_REWARD = "cd /logs/verifier; for file in reward.txt reward.json; do [ -f $file ] && exec head -c 9999 $file; done"


class NoReward(Exception):
    """The tests wrote no number."""


class FolderGone(NoReward):
    """The tests could not start, as the agent has removed or locked the working folder."""


class Attempt:
    def __init__(self, task: Task, enclosure: Enclosure, variables: Mapping[str, str], seed: int) -> None:
        self._task, self._enclosure = task, enclosure
        self._variables, self._seed = variables, {"TASK_SEED": str(seed)}
        self._seconds_left = task.agent_seconds
        self._files = {place: f"{WORK_DISK}/files{place}" for place in sorted(task.setup.writable)}
        # The agent's /logs is not the one that the tests write to.
        scratch = {"/dev/shm": f"{WORK_DISK}/shm", "/logs/verifier": f"{WORK_DISK}/logs"}
        self._view = View(self._files | scratch, {}, {**task.setup.variables, **variables}, task.setup.folder)

    async def set_up(self) -> None:
        seconds = self._task.setup_seconds
        for step in self._task.setup.steps:
            if isinstance(step, Copy):
                outcome = await self._unpack(step, View(self._files))
            else:
                variables = {**step.variables, **self._variables, **self._seed}
                view = dataclasses.replace(self._view, variables=variables, folder=step.folder)
                outcome = await self._enclosure.run(step.command, view, seconds)
            self._require(outcome, "its Dockerfile")

    async def execute(self, command: str, seconds: float) -> Outcome:
        started = time.monotonic()
        # As input, which unlike an argument may have any length and any byte.
        words, data = ["bash", "-c", 'eval "$(cat)"'], command.encode(errors="replace")
        outcome = await self._enclosure.run(words, self._view, min(seconds, self._seconds_left), data)
        self._seconds_left -= time.monotonic() - started
        if outcome.cap:
            raise CapHit(outcome.cap)
        return outcome

    async def run_solution(self) -> Outcome:
        folder = {"/solution": f"{JUDGE_DISK}/solution"}
        self._require(await self._unpack(self._own("solution"), View(folder)), "copying its solution")
        view = dataclasses.replace(self._view, read_only=folder)
        return await self._enclosure.run(["bash", "/solution/solve.sh"], view, self._task.agent_seconds)

    async def judge(self) -> tuple[float, str]:
        """Return the reward, and what the tests printed.

        No process of the agent's is left, and only now do they get in.
        """
        task, tests = self._task, {"/tests": f"{JUDGE_DISK}/tests"}
        self._require(await self._unpack(self._own("tests"), View(tests)), "copying its tests")
        tidying = View(self._files, tests, folder="/tests", overrides_permissions=True)
        words = ["bash", "-eo", "pipefail", "-c", _REMOVE_LINKS_TO_THE_TESTS, "tidy", *self._files]
        if (outcome := await self._enclosure.run(words, tidying, task.test_seconds)).status != 0:
            raise CapHit(outcome.cap) if outcome.cap else NoReward(f"its files cannot be read. {outcome.output[-500:]}")
        # A new home, as programs run what they find in the agent's.
        logs = {"/logs/verifier": f"{JUDGE_DISK}/logs"}
        own = logs | {"/logs/home": f"{JUDGE_DISK}/home", "/dev/shm": f"{JUDGE_DISK}/shm"}
        variables = {**self._view.variables, **self._seed, "HOME": "/logs/home"}
        view = View(self._files | own, tests, variables, task.setup.folder)
        outcome = await self._enclosure.run(["/bin/bash", "/tests/test.sh"], view, task.test_seconds)
        if outcome.status is None:
            raise CapHit(outcome.cap or "time")
        if outcome.status == _NOT_STARTED and not await self._can_enter(view):
            raise FolderGone(f"the working folder is gone or closed. {outcome.output}")
        written = await self._enclosure.run(["sh", "-c", _READ_REWARD], View({}, logs), task.test_seconds)
        if outcome.status > 128 or (reward := _number_in(written.output)) is None:
            raise NoReward(
                f"the tests of {task.folder.name} ended with status {outcome.status}, and left no number in "
                f"/logs/verifier/reward.txt. {outcome.output.strip()[-1000:]}"
            )
        return reward, outcome.output

    async def _can_enter(self, view: View) -> bool:
        return (await self._enclosure.run(["/bin/true"], view, self._task.test_seconds)).status != _NOT_STARTED

    def _own(self, part: str) -> Copy:
        return Copy((((self._task.folder / part).resolve(), f"/{part}"),))

    async def _unpack(self, copy: Copy, view: View) -> Outcome:
        archive = await asyncio.to_thread(_archive, copy.files)
        return await self._enclosure.run(_UNPACK.split(), view, self._task.setup_seconds, archive)

    def _require(self, outcome: Outcome, what: str) -> None:
        if outcome.status != 0:
            how = f"reached the cap on {outcome.cap}" if outcome.cap else f"ended with status {outcome.status}"
            raise SandboxError(f"the task {self._task.folder.name}: {what} {how}. {outcome.output.strip()[-1000:]}")


def _archive(files: tuple[tuple[Path, str], ...]) -> bytes:
    def writable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        # In a container the agent is root, whom a read-only checkout would not hinder.
        entry.mode |= 0o600
        return entry

    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for path, place in files:
            archive.add(path.resolve(), place, filter=writable)
    return buffer.getvalue()


def _number_in(text: str) -> float | None:
    try:
        value = json.loads(text)["reward"] if text.lstrip().startswith("{") else text
        return number if math.isfinite(number := float(value)) else None
    except (ValueError, KeyError, TypeError):
        return None
