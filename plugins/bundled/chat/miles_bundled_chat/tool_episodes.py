"""The episode `tools`: the model calls the user's functions until it answers without one."""

import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from types import TracebackType
from typing import Any

from loguru import logger
from miles_bundled_vision import ImageError, Images

from miles_bundled_chat.chat import Chat, ChatEnded, Chats
from miles_bundled_chat.content import Content, shortened
from miles_bundled_chat.messages import Message, add_for_the_user, opening_of
from miles_bundled_chat.settings import ToolSettings
from miles_bundled_chat.tool_results import content_of
from miles_bundled_chat.toolbox import fault_of, load_tools
from miles_core import (
    Episode,
    MilesError,
    NoVerdict,
    Policy,
    RunContext,
    ToolCall,
    awaited,
    call_within,
    redact,
)


class ToolEpisodes:
    def __init__(self, settings: ToolSettings, context: RunContext) -> None:
        self._settings, self._tools, self._chats = settings, load_tools(settings.functions), Chats(context)
        self._classes = list(dict.fromkeys(own.source for own in self._tools.values() if own.is_method))
        self._have_raised: set[str] = set()
        self._images = Images(context)
        self._chats.check_calls()

    async def __call__(self, episode: Episode, policy: Policy) -> None:
        chat, messages, states = self._chats.start(episode, policy), opening_of(episode), dict[Any, Any]()
        async with AsyncExitStack() as stack:
            for kind in self._classes:
                state = states[kind] = kind()
                if hasattr(state, "close"):
                    stack.push_async_callback(lambda own: awaited(own.close()), state)
                if hasattr(state, "reset") and (opening := await awaited(_reset(state, episode, self._images))):
                    shown = content_of(opening)
                    add_for_the_user(messages, str(opening) if isinstance(shown, str) else chat.images.stored(shown))
            # At a cap the episode is marked as truncated, and is graded like a reply that was cut off.
            with suppress(ChatEnded):
                await self._converse(chat, messages, policy, states)
            chat.record(messages)
            if rewards := [await awaited(own.get_reward()) for own in states.values() if hasattr(own, "get_reward")]:
                if None in rewards:
                    raise NoVerdict("get_reward returned None")
                episode.reward = sum(rewards)

    async def _converse(self, chat: Chat, messages: list[Message], policy: Policy, states: dict[Any, Any]) -> None:
        schemas = [tool.schema for tool in self._tools.values()]
        while True:
            reply = await chat.reply(messages, schemas)
            messages.append(reply.message)
            if reply.fault:
                messages.append({"role": "user", "content": reply.fault})
            elif not reply.tool_calls:
                return
            for call, sent in zip(reply.tool_calls, reply.message.get("tool_calls", ()), strict=True):
                # Off the episode's clock, or many slow calls would be a way to avoid a verdict.
                with policy.queueing():
                    content, has_failed = await self._answer(call, states, chat)
                result = {
                    "role": "tool",
                    "tool_call_id": sent["id"],
                    "name": call.name,
                    "content": shortened(content, self._settings.max_result_chars),
                }
                messages.append(result | {"is_error": True} if has_failed else result)

    async def _answer(self, call: ToolCall, states: dict[Any, Any], chat: Chat) -> tuple[Content, bool]:
        if fault := fault_of(call, self._tools):
            return f"Error: {fault}.", True
        tool = self._tools[call.name]
        function = getattr(states[tool.source], call.name) if tool.is_method else tool.source
        try:
            content = await call_within(self._settings.timeout, partial(_result_of, function, tool.arguments(call)))
            return chat.images.stored(content), False
        except ImageError as error:
            return f"Error: the image that {call.name} returned {error}.", True
        except (NoVerdict, MilesError):
            raise
        except Exception as error:
            if call.name not in self._have_raised:
                self._have_raised.add(call.name)
                logger.opt(exception=(type(error), error, _from_the_tool_on(error))).warning(
                    "The tool {} raised on {!r:.200}. The model reads the error, and only this first one is shown. "
                    "For a failure that is not the model's, raise miles_core.NoVerdict.",
                    call.name,
                    call.arguments,
                )
            return redact(f"Error: {type(error).__name__}: {error}"), True


def _from_the_tool_on(error: Exception) -> TracebackType | None:
    """Leave out the frames that only led to the user's function."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(
        ("miles_core.", "miles_bundled_", "asyncio.")
    ):
        frames = frames.tb_next
    return frames


async def _result_of(function: Callable[..., Any], arguments: dict[str, Any]) -> Content:
    return content_of(await awaited(function(**arguments)))


def _reset(state: Any, episode: Episode, images: Images) -> Any:
    """It takes what it needs of the row's metadata, its `label` and `images`, and a `seed` that the group shares."""
    offered = {"label": episode.label, "seed": episode.group_seed % 2**31} | episode.metadata
    parameters = inspect.signature(state.reset).parameters
    if "images" in parameters and (episode.prompt.attachments or "images" not in offered):
        offered["images"] = images.of(episode)
    takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    return state.reset(**{name: value for name, value in offered.items() if takes_all or name in parameters})
