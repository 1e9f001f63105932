"""One session of an OpenEnv server, over its WebSocket."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn
from urllib.parse import urlsplit

import aiohttp

from miles_plugin_openenv.errors import OUTAGE_MARK, ActionFailed, CapHit, Forfeit, InvalidAction, SandboxError
from miles_plugin_openenv.sandboxes.protocol import Sandbox
from miles_plugin_openenv.sandboxes.redaction import redact, with_only_hosts

LIST_TOOLS = {"type": "list_tools"}
_LARGEST_MESSAGE = 64 << 20
_PATIENCE_SECONDS = 10
_ENDINGS = (aiohttp.WSMsgType.CLOSE, aiohttp.WSMsgType.CLOSING, aiohttp.WSMsgType.CLOSED)
_LOST_VALIDATOR_ERROR = "Unable to serialize unknown type: <class 'ValueError'>"
_VALIDATOR_HINT = "OpenEnv ends the session when a validator of the action raises."


class ServerFull(SandboxError):
    pass


class RefusedAction(InvalidAction):
    """It does not fit the server's schema."""

    def __init__(self, errors: list[dict[str, Any]]) -> None:
        reasons = "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors)
        super().__init__(f"That is not a valid action: {reasons}")
        self.has_wrong_fields = any(error["type"] in ("missing", "extra_forbidden") for error in errors)


@dataclass(frozen=True)
class Step:
    observation: dict[str, Any]
    reward: float | None
    done: bool


StepCheck = Callable[[dict[str, Any], Step], None]


class Session:
    first: Step
    """This is what the reset gave."""

    def __init__(self, sandbox: Sandbox, http: aiohttp.ClientSession, max_seconds: float, check: StepCheck) -> None:
        self.rewards: list[float] = []
        self.done = False
        self.actions = 0
        """The environment has taken this many of the agent's actions."""
        self.seconds = 0.0
        """The actions have taken this long."""
        self.fault: SandboxError | ActionFailed | Forfeit | None = None
        """It is kept, so that it counts even if an agent catches it."""
        self._sandbox, self._http, self._max_seconds, self._check_step = sandbox, http, max_seconds, check
        self._answers: asyncio.Queue[str | None] = asyncio.Queue()
        self._asking, self._unanswered = asyncio.Lock(), False
        self._is_open, self._has_acted, self._was_dismissed = True, False, False

    async def reset(self, arguments: dict[str, Any]) -> None:
        """For the plugin: start the episode."""
        self.first = self._step_in(await self._ask({"type": "reset", "data": arguments}))

    async def step(self, action: dict[str, Any], *, by_agent: bool = True) -> Step:
        """Take an action, or raise `InvalidAction`, `ActionFailed`, `CapHit` or `SandboxError`.

        Only the agent's steps count towards its time.
        """
        async with self._asking:
            if self.done:
                # A server may fail at it, which would void the verdict that it has given.
                raise InvalidAction("The episode is over.")
            await self.check_abandoned()
            # Handing in the work counts too, or giving up at once would escape tests that it breaks.
            self._has_acted |= self._is_open and action != LIST_TOOLS
            started = time.monotonic()
            try:
                async with asyncio.timeout(self._max_seconds - self.seconds if by_agent else None):
                    answer = await self._ask({"type": "step", "data": action})
            except TimeoutError:
                await self._fail_by_time()
            self.seconds += time.monotonic() - started if by_agent else 0
        if errors := _faults_of(action, answer):
            raise RefusedAction(errors)
        said = str(answer["data"].get("message")) if answer.get("type") == "error" else ""
        # An error may quote the action, which must not let the agent declare an outage.
        if said.startswith(OUTAGE_MARK) and OUTAGE_MARK not in json.dumps(action):
            self._fail(f"the server failed: {said.removeprefix(OUTAGE_MARK).lstrip(': '):.2000}")
        step = self._step_in(answer)
        with self._keeping_faults():
            self._check_step(action, step)
        if step.reward is not None:
            self.rewards.append(step.reward)
        self.done, self.actions = step.done, self.actions + by_agent
        return step

    async def check_abandoned(self) -> None:
        """For the plugin: count a step that the agent gave up waiting for as having reached the cap on time."""
        if self._unanswered and self.fault is None:
            await self._fail_by_time()

    async def action_schema(self) -> dict[str, Any]:
        """For the plugin: ask the server what an action looks like."""
        try:
            async with self._http.get(self._url("schema"), raise_for_status=True) as response:
                return dict((await response.json())["action"])
        except (aiohttp.ClientError, OSError, ValueError, KeyError) as error:
            self._fail(f"the server gave no schema: {type(error).__name__}: {with_only_hosts(str(error))}")

    def _url(self, path: str) -> str:
        parts = urlsplit(self._sandbox.url)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{path}").geturl()

    @asynccontextmanager
    async def connected(self, seconds: float) -> AsyncIterator[None]:
        """For the plugin: connect, or raise `ServerFull` if the server has no room."""
        try:
            async with asyncio.timeout(seconds):
                self._socket = await self._http.ws_connect(self._url("ws"), max_msg_size=_LARGEST_MESSAGE)
        except (aiohttp.ClientError, OSError) as error:
            if getattr(error, "status", None) == 429:
                raise ServerFull from None
            self._fail(f"cannot connect to the server: {type(error).__name__}: {with_only_hosts(str(error))}")
        listening = asyncio.create_task(self._listen())
        try:
            await self._ask_for_admission(seconds)
            yield
        finally:
            try:
                with suppress(aiohttp.ClientError, OSError):
                    # A server that is stuck in a step may not answer a goodbye either.
                    async with asyncio.timeout(1 if self._unanswered else _PATIENCE_SECONDS):
                        if not self._unanswered and not listening.done():
                            # The server hangs up once the session's place is free.
                            await self._socket.send_json({"type": "close"})
                            await asyncio.wait([listening])
                        await self._socket.close()
            finally:
                listening.cancel()

    async def _ask_for_admission(self, seconds: float) -> None:
        """A server that has room says nothing until it is asked something."""
        try:
            async with asyncio.timeout(seconds):
                answer = await self._ask({"type": "state"})
        except TimeoutError:
            self._fail(f"the server gave no session within {seconds:g} s (--sandbox-timeout)")
        code = answer["data"].get("code") if answer.get("type") == "error" else None
        if code == "CAPACITY_REACHED":
            raise ServerFull
        if code in ("FACTORY_ERROR", "SESSION_ERROR"):
            self._fail(f"the server gave no session: {answer['data'].get('message')}")

    async def _listen(self) -> None:
        """Listen all the time, since that answers pings.

        A server drops a client that misses one while the model thinks.
        """
        try:
            while (message := await self._socket.receive()).type not in _ENDINGS:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._answers.put_nowait(message.data)
                elif getattr(message.data, "code", None) == aiohttp.WSCloseCode.MESSAGE_TOO_BIG:
                    self.fault = CapHit("output")
            # Not by `close_code`, which is also OK for a connection that just broke.
            self._was_dismissed = self._unanswered and message.data == aiohttp.WSCloseCode.OK
        except (aiohttp.ClientError, OSError):
            pass
        finally:
            self._is_open = False
            self._answers.put_nowait(None)

    async def _ask(self, message: dict[str, Any]) -> dict[str, Any]:
        if self.fault is not None:
            raise self.fault
        text, self._unanswered = json.dumps(message), True
        # A server that has hung up may have said why.
        with suppress(aiohttp.ClientError, OSError):
            await self._socket.send_str(text)
        if (received := await self._answers.get()) is None:
            if self.fault is not None:
                raise self.fault
            await self._check_sandbox()
            if self._was_dismissed:
                # As OpenEnv does when a step calls exit(). A server that dies or shuts down says no such goodbye.
                self._blame("the server ended the session")
            self._fail("the server closed the connection")
        self._unanswered = False
        try:
            answer = json.loads(received)
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or not isinstance(answer.get("data"), dict):
            await self._check_sandbox()
            self._fail(f"the server's answer is not OpenEnv's: {redact(received, self._sandbox.secrets):.200}")
        return answer | {"data": redact(answer["data"], self._sandbox.secrets)}

    def _step_in(self, answer: dict[str, Any]) -> Step:
        data = answer["data"]
        if answer.get("type") != "observation" or not isinstance(data.get("observation"), dict):
            said = f"{data.get('message', data)!s:.2000} {data.get('errors', '')!s:.500}"
            self._blame(f"the environment raised: {said}{_VALIDATOR_HINT if _LOST_VALIDATOR_ERROR in said else ''}")
        reward = data.get("reward")
        if reward is not None and not (isinstance(reward, int | float) and math.isfinite(reward)):
            self._blame(f"the server gave the reward {reward!r:.80}")
        return Step(data["observation"], None if reward is None else float(reward), bool(data.get("done")))

    async def _check_sandbox(self) -> None:
        if self._sandbox.check is not None:
            with self._keeping_faults():
                await self._sandbox.check()

    @contextmanager
    def _keeping_faults(self) -> Iterator[None]:
        try:
            yield
        except Forfeit as forfeit:
            self.fault = forfeit
            raise
        except ActionFailed as error:
            self._blame(str(error))
        except SandboxError as error:
            self._fail(str(error))

    async def _fail_by_time(self) -> NoReturn:
        """The action is to blame only if the server is otherwise well."""
        with suppress(ActionFailed):
            await self._check_sandbox()
        if self._sandbox.check is None:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    (await self._http.get(self._url("health"), raise_for_status=True)).close()
            except (aiohttp.ClientError, OSError):
                self._fail("the server has stopped answering")
        self.fault = CapHit("time")
        raise self.fault from None

    def _blame(self, message: str) -> NoReturn:
        """Fail in a way that an action can cause."""
        self._fail(message, ActionFailed if self._has_acted else SandboxError)

    def _fail(self, message: str, kind: type[SandboxError | ActionFailed] = SandboxError) -> NoReturn:
        self.fault = kind(redact(message.strip(), self._sandbox.secrets))
        raise self.fault from None


def _faults_of(action: dict[str, Any], answer: dict[str, Any]) -> list[dict[str, Any]]:
    """The server has one code for an invalid action and for an invalid observation of its own."""
    if answer.get("type") != "error" or answer["data"].get("code") != "VALIDATION_ERROR":
        return []
    errors: list[dict[str, Any]] = answer["data"].get("errors") or []
    sent = json.loads(json.dumps(action))
    return errors if all(_is_about(sent, error) for error in errors) else []


def _is_about(action: dict[str, Any], error: dict[str, Any]) -> bool:
    if error.get("input") == action:
        return True
    if not (place := error["loc"]) or place[0] not in action:
        return False
    # An observation may have a field of the same name.
    return len(place) > 1 or type(error.get("input")) is type(action[place[0]])
