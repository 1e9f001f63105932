"""One episode's session of an environment: its steps, and who is to blame for one that fails."""

import asyncio
import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from miles_plugin_openenv.errors import OUTAGE_MARK, ActionFailed, CapHit, Forfeit, InvalidAction, SandboxError
from miles_plugin_openenv.sandboxes.protocol import Sandbox
from miles_plugin_openenv.sandboxes.redaction import redact

LIST_TOOLS = {"type": "list_tools"}
_LOST_VALIDATOR_ERROR = "Unable to serialize unknown type: <class 'ValueError'>"
_VALIDATOR_HINT = "OpenEnv ends the session when a validator of the action raises."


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


class Session(ABC):
    first: Step
    """This is what the reset gave."""

    def __init__(self, sandbox: Sandbox, max_seconds: float, check: StepCheck) -> None:
        self.rewards: list[float] = []
        self.done = False
        self.actions = 0
        """The environment has taken this many of the agent's actions."""
        self.seconds = 0.0
        """The actions have taken this long."""
        self.fault: SandboxError | ActionFailed | Forfeit | None = None
        """It is kept, so that it counts even if an agent catches it."""
        self._sandbox, self._max_seconds, self._check_step = sandbox, max_seconds, check
        self._asking, self._unanswered = asyncio.Lock(), False
        self._is_open, self._has_acted = True, False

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
                await self.fail_by_time()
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

    def fail_by_observation(self, message: str) -> NoReturn:
        """For the plugin: fail as the environment has shown something unusable, which an action can cause."""
        self._blame(message)

    async def check_abandoned(self) -> None:
        """For the plugin: count a step that the agent gave up waiting for as having reached the cap on time."""
        if self._unanswered and self.fault is None:
            await self.fail_by_time()

    async def fail_by_time(self) -> NoReturn:
        """For the plugin: reach the cap on time, unless the sandbox is to blame for the wait."""
        if self.fault is None:
            with suppress(ActionFailed):
                await self._check_health()
            self.fault = CapHit("time")
        raise self.fault from None

    @abstractmethod
    async def action_schema(self) -> dict[str, Any]:
        """For the plugin: ask the environment what an action looks like."""

    @abstractmethod
    async def _exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return the answer to a message of OpenEnv's protocol."""

    async def _ask(self, message: dict[str, Any]) -> dict[str, Any]:
        if self.fault is not None:
            raise self.fault
        # An action that is no JSON is the caller's error, and not a step that went unanswered.
        json.dumps(message)
        self._unanswered = True
        answer = await self._exchange(message)
        self._unanswered = False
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

    async def _check_health(self) -> None:
        await self._check_sandbox()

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
