"""The episodes `agent` and `agent_command`: the user's own agent talks to the model through an endpoint."""

import asyncio
import contextvars
import inspect
import math
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from miles_bundled_chat import Chats, opening_of
from miles_bundled_vision import Images

from miles_core import (
    Episode,
    InputError,
    MilesError,
    NoVerdict,
    Policy,
    RunContext,
    awaited,
    in_own_thread,
    is_outage,
    load_function,
)
from miles_plugin_openenv.actions import actions_for
from miles_plugin_openenv.agent_command import run_command
from miles_plugin_openenv.clock import Clock
from miles_plugin_openenv.endpoint import Endpoint
from miles_plugin_openenv.environments import Environments
from miles_plugin_openenv.errors import CapHit, Forfeit, InvalidAction
from miles_plugin_openenv.report import Report
from miles_plugin_openenv.sandboxes.redaction import redact
from miles_plugin_openenv.session import Session
from miles_plugin_openenv.settings import AgentSettings, EnvironmentSettings, has_environment
from miles_plugin_openenv.terminal.session import TerminalSession
from miles_plugin_openenv.verdicts import Verdicts

_FLAG = "--custom-agent-function-path"
_ARGUMENTS = ("base_url", "api_key", "prompt", "request_kwargs", "metadata", "label")
# These raise or catch the built-in TimeoutError when a server does not answer.
_NETWORK_MODULES = {
    *("aiohttp", "http", "httpcore", "httpcore2", "socket", "ssl", "urllib", "urllib3", "websockets"),
    *("botocore", "daytona", "grpc", "litellm", "redis"),
}
# openai raises the first for a reply that is cut off. litellm makes a server's error of the second.
_CLIENTS_ON_A_REPLY = ("LengthFinishReasonError", "UnicodeEncodeError")
_CLEANUP_SECONDS = 10
_Outcome = tuple[Any, BaseException | None]


class AgentFailed(NoVerdict):
    """The agent failed in a way that the model did not cause."""


class AgentRaised(Exception):
    """The agent failed on what the model said, which counts as a wrong answer."""


def agent_function(settings: AgentSettings, with_session: bool) -> tuple[Callable[..., Any], list[str]]:
    """Return the function, and the names of the arguments that it takes."""
    if settings.command is not None:
        return partial(run_command, settings.command), ["base_url", "api_key", "prompt", "request_kwargs", "session"]
    if settings.path is None:
        raise InputError(f"The episode agent needs {_FLAG}.")
    function = load_function(settings.path, _FLAG)
    signature, offered = inspect.signature(function), [*_ARGUMENTS, *["session"] * with_session]
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    taken = [name for name in offered if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys({*taken, "base_url", "api_key", *["session"] * with_session}))
    except TypeError as error:
        needed = "base_url, api_key and session" if with_session else "base_url and api_key"
        raise InputError(f"{_FLAG} must take {needed}, of the keywords {', '.join(offered)}: {error}.") from None
    if with_session and not inspect.iscoroutinefunction(function):
        raise InputError(f"{_FLAG} must be async to use the session of an environment.")
    return function, taken


class AgentEpisodes:
    def __init__(self, settings: AgentSettings, context: RunContext) -> None:
        self._verdicts, self._report = Verdicts(context.config), Report()
        self._function, self._takes = agent_function(settings, has_environment(context.config))
        self._is_inside, self._seconds = settings.command is not None, context.config.rollout.episode_timeout
        self._actions, self._chats = actions_for(context.config.section(EnvironmentSettings)), Chats(context)
        self._images = Images(context)
        self._environments = (
            Environments(context, self._report, self._actions.check_step) if has_environment(context.config) else None
        )

    async def __call__(self, episode: Episode, policy: Policy) -> None:
        if self._is_inside and episode.prompt.attachments:
            raise InputError(f"Row {episode.prompt.row} has an image, but an agent's command is given only text.")
        clock = Clock(policy, self._seconds)
        chat, session = self._chats.start(episode, clock.policy), None
        with self._report.counting_failures(episode):
            async with AsyncExitStack() as stack:
                if self._environments is not None:
                    self._actions.check_row(episode)
                    session = await stack.enter_async_context(self._environments.session(episode, clock.policy))
                # The time of an agent inside is that of the task's commands.
                seconds = (
                    session.agent_seconds if self._is_inside and isinstance(session, TerminalSession) else math.inf
                )
                endpoint, lost = Endpoint(chat), None
                with self._verdicts.keeping_losses(episode, session):
                    try:
                        async with endpoint.serving(), clock.capped(episode, session, seconds):
                            error = await self._run_agent(endpoint, episode, session)
                        async with clock.capped(episode, session):
                            await self._settle(episode, endpoint, session, error, chat.turns)
                    except Forfeit as forfeit:
                        self._verdicts.forfeit(episode, session, str(lost := forfeit))
        # A request that the agent abandoned has begun a segment with no reply.
        episode.segments = [segment for segment in episode.segments if any(segment.loss_mask)]
        fault = lost or (session and session.fault)
        ending = fault.ending if isinstance(fault, Forfeit) else endpoint.cap or "by_agent"
        episode.status = "truncated" if isinstance(fault, CapHit) or endpoint.cap else "completed"
        episode.metadata["ending"] = ending
        self._report.add_episode(ending, chat.turns)

    async def _run_agent(self, endpoint: Endpoint, episode: Episode, session: Session | None) -> BaseException | None:
        """Return what the agent raised, or else note its result in the episode."""
        offered = {
            "base_url": endpoint.base_url,
            "api_key": endpoint.api_key,
            "prompt": self._images.for_a_server(opening_of(episode)) if "prompt" in self._takes else None,
            "request_kwargs": endpoint.request_kwargs,
            "metadata": episode.metadata,
            "label": episode.label,
            "session": session,
        }
        running = asyncio.create_task(_called(self._function, {name: offered[name] for name in self._takes}))
        endings: list[asyncio.Future[Any]] = [running, endpoint.failure]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            # A bare `except` around a retry would otherwise outlast every deadline.
            await asyncio.wait([running], timeout=_CLEANUP_SECONDS)
        if endpoint.failure.done():
            raise endpoint.failure.result()
        result, error = running.result()
        if error is None:
            episode.reward = _take_result(result, episode, endpoint.api_key)
        elif isinstance(error, MilesError):
            raise error
        elif isinstance(error, InvalidAction):
            self._report.add_invalid_action(error)
        return error

    async def _settle(
        self, episode: Episode, endpoint: Endpoint, session: Session | None, error: BaseException | None, turns: int
    ) -> None:
        if not episode.sampled_tokens:
            printed = f"It ended with status {episode.metadata.get('agent_status')}: " if self._is_inside else ""
            raise _reported(
                AgentFailed, endpoint, error, printed and printed + episode.metadata.get("agent_output", "")
            )
        if session is not None:
            if episode.reward is None:
                with suppress(Forfeit):
                    await session.check_abandoned()
            # Neither a fault nor a step past the end changes the environment's verdict.
            if session.fault is not None or (session.done and isinstance(error, InvalidAction)):
                return self._verdicts.give(episode, session)
        if isinstance(error, InvalidAction):
            return self._verdicts.forfeit(episode, session, redact(str(error), [endpoint.api_key]))
        was_refused_at_cap = endpoint.cap not in (None, "cut_off")
        if endpoint.refusal is not None or (error is not None and not was_refused_at_cap):
            is_innocent = endpoint.refusal is None and error is not None and _is_real_outage(error)
            raise _reported(AgentFailed if is_innocent else AgentRaised, endpoint, error)
        if episode.reward is not None:
            return
        if session is not None:
            with suppress(Forfeit):
                if not session.done:
                    await self._actions.finish(session)
            self._verdicts.give(episode, session, turns if endpoint.cap == "turns" else None)
        elif endpoint.cap and (error is not None or not self._verdicts.has_other_rewards(episode)):
            self._verdicts.forfeit(episode, None, f"the agent gave no reward after the cap {endpoint.cap}")

    def step_metrics(self) -> dict[str, float]:
        return self._report.take(self._environments.pool.counts if self._environments else {})

    async def close(self) -> None:
        if self._environments is not None:
            await self._environments.pool.close()


async def _called(function: Callable[..., Any], arguments: dict[str, Any]) -> _Outcome:
    """A plain function gets a thread of its own. In a pool, agents that wait for a slot would run out of time.

    The error is returned, since asyncio cannot pass on a `StopIteration`, and drops a `TimeoutError`'s traceback.
    """

    def call() -> _Outcome:
        try:
            return function(**arguments), None
        except BaseException as error:
            return None, error

    is_async = inspect.iscoroutinefunction(function)
    result, raised = call() if is_async else await in_own_thread(contextvars.copy_context().run, call)
    try:
        return await awaited(result), raised
    except (Exception, SystemExit) as error:
        return None, error


def _is_real_outage(error: BaseException) -> bool:
    """The core takes every time-out and every error of a model's client for an outage, but a reply can cause some."""
    causes = _with_causes(error)
    if any(isinstance(cause, NoVerdict | ConnectionError) for cause in causes):
        return True
    by_reply = (type(cause).__name__ in _CLIENTS_ON_A_REPLY or _is_own_time_limit(cause) for cause in causes)
    return is_outage(error) and not any(by_reply)


def _with_causes(error: BaseException) -> list[BaseException]:
    found = [error]
    for own in found:
        members = own.exceptions if isinstance(own, BaseExceptionGroup) else ()
        cause = own.__cause__ if own.__suppress_context__ else own.__context__
        found += [other for other in (*members, cause) if other is not None and other not in found]
    return found


def _is_own_time_limit(error: BaseException) -> bool:
    """Say whether the agent gave up a wait, as for a tool that runs the model's code, and no network client did."""
    if type(error) is not TimeoutError or error.errno is not None:
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return not any(module.partition(".")[0] in _NETWORK_MODULES for module in modules)


def _reported(kind: type[Exception], endpoint: Endpoint, error: BaseException | None, printed: str = "") -> Exception:
    """Make a new error without the endpoint's token, which the traceback of the agent's own could show."""
    if endpoint.refusal is not None:
        said = f"the agent's last request was invalid: {endpoint.refusal}"
    elif error is None:
        said = f"the agent got no reply from the model. {printed}".strip()
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        said = f"the agent raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
    reported = kind(redact(said, [endpoint.api_key]))
    if error is not None:
        reported.add_note(redact("".join(traceback.format_exception(error)), [endpoint.api_key]))
    return reported


def _take_result(result: Any, episode: Episode, api_key: str) -> Any:
    """Return the reward. A dict is merged into the metadata, and its `reward` counts."""
    if isinstance(result, dict):
        episode.metadata |= result
        result = result.get("reward")
    episode.metadata = redact(episode.metadata, [api_key])
    return redact(result, [api_key])
