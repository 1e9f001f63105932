"""The OpenEnv environment. Its actions and observations have the fields of OpenEnv's own tbench2_env."""

import asyncio
import difflib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeVar

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import Field

from miles_plugin_openenv.enclosure import Enclosure, Limits
from miles_plugin_openenv.errors import OUTAGE_MARK, CapHit, SandboxError
from miles_plugin_openenv.terminal.attempt import Attempt, FolderGone, NoReward
from miles_plugin_openenv.terminal.tasks import Task

T = TypeVar("T")


class TerminalAction(Action):
    action_type: Literal["exec", "evaluate"] = "exec"
    command: str = ""


class TerminalObservation(Observation):
    instruction: str = ""
    output: str = ""
    info: dict[str, Any] = Field(default_factory=dict)


class Suite:
    """This is what the sessions share."""

    def __init__(
        self,
        tasks: Mapping[str, Task],
        limits: Limits,
        variables: Mapping[str, str],
        command_seconds: float,
        run_solutions: bool,
    ) -> None:
        self.command_seconds = command_seconds
        self._tasks, self._limits, self._variables, self._run_solutions = tasks, limits, variables, run_solutions
        self._faults: dict[Task, str | None] = {}
        self._trying = {task: asyncio.Lock() for task in tasks.values()}

    def task(self, name: str) -> Task:
        if name not in self._tasks:
            hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, self._tasks, 1))
            raise SandboxError(f"--openenv-tasks has no task {name!r}.{hint}")
        return self._tasks[name]

    @asynccontextmanager
    async def attempt(self, task: Task, seed: int) -> AsyncIterator[Attempt]:
        enclosure = await Enclosure.open(self._limits)
        try:
            await (attempt := Attempt(task, enclosure, self._variables, seed)).set_up()
            yield attempt
        finally:
            await enclosure.close()

    async def is_proven(self, task: Task) -> bool:
        """Tests that lack a package or the network would fail every agent, which must not pass for a verdict."""
        if not (self._run_solutions and task.has_solution):
            return False
        async with self._trying[task]:
            if task not in self._faults:
                self._faults[task] = await self._fault_of_solution(task)
        if fault := self._faults[task]:
            raise SandboxError(f"the solution of {task.folder.name} does not pass its tests in this sandbox: {fault}")
        return True

    async def _fault_of_solution(self, task: Task) -> str | None:
        async with self.attempt(task, seed=0) as attempt:
            if (solved := await attempt.run_solution()).cap:
                return f"it reached the cap on {solved.cap}"
            try:
                reward, output = await attempt.judge()
            except (CapHit, NoReward) as error:
                return str(error)
        return None if reward > 0 else f"{solved.output.strip()[-500:]} {output.strip()[-1000:]}".strip() or "reward 0"


@dataclass
class _Connection:
    gone: asyncio.Event
    cleanup: AsyncExitStack


_connection: ContextVar[_Connection] = ContextVar("connection")


class TerminalEnvironment(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, suite: Suite) -> None:
        super().__init__()
        self._suite = suite
        self._attempt: Attempt | None = None

    async def reset_async(self, seed: int | None = None, task_id: str = "", **_: Any) -> TerminalObservation:
        task, cleanup = self._suite.task(str(task_id)), _connection.get().cleanup
        self._attempt = None
        await cleanup.aclose()
        self._is_proven = await _while_connected(self._suite.is_proven(task))
        self._attempt = await _while_connected(cleanup.enter_async_context(self._suite.attempt(task, seed or 0)))
        return TerminalObservation(instruction=task.instruction)

    async def step_async(self, action: TerminalAction, **_: Any) -> TerminalObservation:
        # Only a command that ended well leaves it there, so nothing can run after the tests or a cap.
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            raise SandboxError("the attempt is over, or has not begun")
        try:
            if action.action_type == "evaluate":
                reward, _output = await _while_connected(attempt.judge())
                return TerminalObservation(done=True, reward=reward, info={"harness": "tests/test.sh"})
            outcome = await _while_connected(attempt.execute(action.command, self._suite.command_seconds))
        except CapHit as hit:
            return TerminalObservation(done=True, reward=0, info={"cap": hit.cap})
        except NoReward as error:
            if not (self._is_proven or isinstance(error, FolderGone)):
                # A wrong answer too, but as an error it is shown, and ends a run whose tests never work.
                raise
            return TerminalObservation(done=True, reward=0, info={"broke_tests": True})
        except Exception as error:
            # No command can make this server raise.
            raise SandboxError(f"{OUTAGE_MARK}: {error}") from None
        self._attempt = attempt
        return TerminalObservation(output=outcome.output, info={"exit_code": outcome.status})

    @property
    def state(self) -> State:
        return State()

    def reset(self, *_: Any, **__: Any) -> NoReturn:
        raise SandboxError("a terminal needs a session at /ws")

    step = reset


async def _while_connected(work: Coroutine[Any, Any, T]) -> T:
    working, waiting = asyncio.create_task(work), asyncio.create_task(_connection.get().gone.wait())
    await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    if working.cancel():
        await asyncio.wait([working])
        raise SandboxError("the client has gone")
    return working.result()


def make_app(suite: Suite, capacity: int) -> Callable[..., Awaitable[None]]:
    factory = functools.partial(TerminalEnvironment, suite)
    openenv = create_fastapi_app(factory, TerminalAction, TerminalObservation, max_concurrent_envs=capacity)

    async def app(scope: dict[str, Any], receive: Callable[[], Awaitable[Any]], send: Any) -> None:
        """OpenEnv notices a lost client only between steps, which would leave its command running."""
        if scope["type"] != "websocket":
            await openenv(scope, receive, send)
            return
        messages: asyncio.Queue[Any] = asyncio.Queue()
        _connection.set(connection := _Connection(asyncio.Event(), AsyncExitStack()))

        async def listen() -> None:
            while not connection.gone.is_set():
                messages.put_nowait(message := await receive())
                if message["type"] == "websocket.disconnect":
                    connection.gone.set()

        async def send_after_cleanup(message: Any) -> None:
            if message["type"] == "websocket.close":
                await connection.cleanup.aclose()
            await send(message)

        listening = asyncio.create_task(listen())
        try:
            async with connection.cleanup:
                await openenv(scope, messages.get, send_after_cleanup)
        finally:
            listening.cancel()

    return app
