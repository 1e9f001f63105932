"""Chat turns that train on exactly the tokens that were sampled, in the context that they were sampled in."""

import asyncio
import copy
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from miles_bundled_chat.chat_images import ChatImages
from miles_bundled_chat.continuation import Written, continuation
from miles_bundled_chat.fitting import PROBE_CALL, PROBE_TOOLS
from miles_bundled_chat.messages import THINKING, Message, Tools, identity, normalised
from miles_bundled_chat.rendering import BREAK, ChatFormat
from miles_bundled_chat.settings import ChatSettings
from miles_core import (
    Episode,
    InputError,
    MilesError,
    ParsedReply,
    Policy,
    RunContext,
    Segment,
    ToolCall,
    is_outage,
    load_function,
)


class ChatEnded(Exception):
    """No further reply fits the caps."""

    def __init__(self, cap: str) -> None:
        super().__init__(f"The episode has reached its cap on {cap}.")
        self.cap = cap


class PromptTooLong(ValueError):
    """The first turn does not fit the context, which is not the model's doing."""


@dataclass(frozen=True)
class Reply:
    text: str
    """This is what the model says, without its thinking and its tool calls."""
    tool_calls: list[ToolCall]
    message: Message
    """Append this to the conversation. It has the ids of the calls."""
    truncated: bool
    fault: str | None
    """It says why a tool call in it could not be read."""
    context_tokens: int
    tokens: int
    """This many were sampled, after `context_tokens`."""
    thinking: str = ""
    stop: str | None = None
    """This is the request's stop text that ended it, if one did."""


class Chats:
    """It starts a `Chat` for each episode. To take the --chat-* flags, a provider names `ChatSettings` in `reads`."""

    def __init__(self, context: RunContext) -> None:
        self.settings: ChatSettings = context.config.sections.get(ChatSettings.section) or ChatSettings()
        path = self.settings.tool_parser_path
        self._own_parser = load_function(path, "--chat-tool-parser-path") if path else None
        self._model, self._renderer, self._has_checked = context.model, context.renderer, False
        self._context = context
        self.format = ChatFormat(context, context.flags.get("--apply-chat-template-kwargs") or {})
        if context.config.providers["renderer"] == ("chat_template",) and not context.model.tokenizer.chat_template:
            raise InputError(
                f"The model {context.model.path} has no chat template, which chat turns need. Give --chat-template."
            )

    def check_calls(self) -> None:
        """Refuse a template whose own tool calls cannot be read. The first turn with tools checks this too."""
        if not self._has_checked and self._own_parser is None:
            context, text = self.format.fitting.rendered_call
            for token in self._model.eos_token_ids:
                text = text.partition(self._model.tokenizer.decode([token]) or "\0")[0]
            with suppress(ValueError):
                self._has_checked = self.parse(text, PROBE_TOOLS, context).tool_calls == [PROBE_CALL]
            if not self._has_checked:
                raise InputError(
                    f"With this chat template a tool call is written as {text!r:.300}, which cannot be read back. "
                    "Give a parser with --chat-tool-parser-path, or another template with --chat-template."
                )

    def parse(self, text: str, tools: Tools, context: str) -> ParsedReply:
        if self._own_parser is None or not tools:
            return self._renderer.parse(text, tools, context)
        plain = self._renderer.parse(text, [], context)
        content, calls = self._own_parser(plain.content, tools)
        return ParsedReply(content, plain.thinking, calls)

    def start(self, episode: Episode, policy: Policy) -> "Chat":
        return Chat(self, episode, policy, ChatImages(self._context))


@dataclass(frozen=True)
class _LastTurn:
    written: Written
    identities: list[str]
    """They are those of the messages that were given, and of the reply."""
    ending: str
    """This is the token that ended the reply, if one did."""


class Chat:
    def __init__(self, chats: Chats, episode: Episode, policy: Policy, images: ChatImages) -> None:
        self.turns, self.images = 0, images
        self._chats, self._episode, self._policy = chats, episode, policy
        self._format = chats.format.with_arguments(episode.prompt.template_arguments)
        self._last: _LastTurn | None = None
        self._abandoned: tuple[list[str], Written] | None = None
        """It is the request that the segment ends in, if that was given up before its first token."""
        self._originals: dict[str, tuple[Message, str]] = {}
        """It holds each reply by its identity, as a message and as it was sampled."""
        self._open_calls: dict[str, str] = {}
        """For each call that has not failed, it holds the name in the metrics."""

    async def reply(
        self,
        messages: Sequence[Message],
        tools: Tools | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """Return the model's answer to the whole conversation so far, or raise `ChatEnded` at a cap.

        If `tools` is None, the model is shown the row's, and its calls of those stay in the reply's text.
        An image is a part that holds it, such as `{"type": "image", "image": picture}`. A bad one raises `ImageError`.
        """
        episode, settings = self._episode, self._chats.settings
        if tools:
            self._chats.check_calls()
        # The caller may change its list before the next turn.
        tools = copy.deepcopy(tools)
        messages, identities = self._noted(messages)
        if self.turns == settings.max_turns:
            raise self._ended("turns")
        if episode.sampled_tokens >= episode.sampling.max_tokens:
            raise self._ended("tokens")
        written = (
            self._retried(identities, tools)
            or self._go_on(messages, identities, tools)
            or self._begin_segment(messages, identities, tools)
        )
        segment = episode.segments[-1]
        context_tokens = len(segment.prompt_ids) + len(segment.response_ids)
        stops = (*episode.sampling.stop, *stop)
        limit = min(filter(None, (max_tokens, settings.max_turn_len)), default=None)
        # Should the turn be interrupted, its tokens spell nothing that a later one could go on from.
        self.turns, self._last = self.turns + 1, None
        self._count("turns")
        try:
            is_last = self.turns == settings.max_turns
            turn = await self._policy.generate(episode, max_tokens=limit, stop=stops, last=is_last)
        except asyncio.CancelledError:
            # A client that tires of a slow engine must not cost the model a turn.
            self.turns -= 1
            self._count("turns", -1)
            self._abandoned = (identities, written) if segment.length == context_tokens else None
            raise
        endings = (*self._policy.model.eos_token_ids, *episode.sampling.stop_token_ids)
        has_ending = bool(turn.token_ids) and turn.token_ids[-1] in endings
        spelt = self._spell(turn.token_ids[: -1 if has_ending else None])
        found = min((text for text in stop if text in spelt), key=spelt.index, default=None)
        said = spelt.partition(found)[0] if found else spelt
        parsed, fault = self._read(said, tools or [], turn.truncated, written.text)
        message = self._message_of(parsed, tools or [])
        (original,) = normalised([message])
        self._originals[key := identity(len(messages), original)] = original, spelt
        self._last = _LastTurn(written, [*identities, key], self._spell(turn.token_ids[-1:]) if has_ending else "")
        episode.conversation = [*messages, original]
        counts, calls = (context_tokens, len(turn.token_ids)), list(parsed.tool_calls)
        return Reply(message["content"], calls, message, turn.truncated, fault, *counts, parsed.thinking, found)

    def count(self, messages: Sequence[Message], tools: Tools | None = None) -> int:
        """Return the tokens of the conversation, as the template writes it."""
        return len(self._format.tokens(self._format.text(self._normalised(messages), tools), is_start=True).token_ids)

    def record(self, messages: Sequence[Message]) -> None:
        """Show rewards and metrics a conversation that ends in messages which the model has not answered."""
        self._noted(messages)

    def _normalised(self, given: Sequence[Message]) -> list[Message]:
        return normalised([own | {"content": self.images.stored(own.get("content") or "")} for own in given])

    def _noted(self, given: Sequence[Message]) -> tuple[list[Message], list[str]]:
        """Return the messages, with each echo of a reply as that was, and their identities."""
        messages = self._normalised(given)
        identities = [identity(place, message) for place, message in enumerate(messages)]
        for message, key in zip(messages, identities, strict=True):
            if key in self._originals and THINKING in (original := self._originals[key][0]):
                message[THINKING] = original[THINKING]
            if message.get("is_error") and (name := self._open_calls.pop(message.get("tool_call_id", ""), None)):
                self._count(f"tool_failures/{name}")
        self._episode.conversation = messages
        return messages, identities

    def _count(self, name: str, amount: int = 1) -> None:
        self._episode.metrics[name] = self._episode.metrics.get(name, 0) + amount

    def _ended(self, cap: str) -> ChatEnded:
        self._episode.status = "truncated"
        return ChatEnded(cap)

    def _spell(self, token_ids: list[int]) -> str:
        return str(self._policy.model.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def _retried(self, identities: list[str], tools: Tools | None) -> Written | None:
        abandoned, self._abandoned = self._abandoned, None
        return abandoned[1] if abandoned and (abandoned[0], abandoned[1].tools) == (identities, tools) else None

    def _go_on(self, messages: list[Message], identities: list[str], tools: Tools | None) -> Written | None:
        """Append what is new to the segment, unless the agent or the template has changed the past."""
        if (last := self._last) is None or tools != last.written.tools:
            return None
        known = len(last.identities)
        if identities[:known] != last.identities or len(messages) == known:
            return None
        if not (found := continuation(self._format, last.written, messages[known - 1], last.ending, messages[known:])):
            return None
        news = self._format.tokens(found[1], is_start=False)
        if self._episode.segments[-1].length + len(news.token_ids) >= self._policy.model.context_length:
            raise self._ended("context")
        self._policy.observe(self._episode, news.token_ids, news.attachments)
        return found[0]

    def _begin_segment(self, messages: list[Message], identities: list[str], tools: Tools | None) -> Written:
        """The segment before it stays true to the context that its replies were sampled in."""
        episode, room = self._episode, self._policy.model.context_length
        written = self._write(messages, identities, tools)
        tokenized = self._format.tokens(written.text, is_start=True)
        if episode.prompt.attachments and not (self.turns or tokenized.attachments):
            raise InputError(f"Row {episode.prompt.row} has attachments, which the renderer leaves out of its chat.")
        if len(token_ids := tokenized.token_ids) >= room:
            if self.turns:
                raise self._ended("context")
            raise PromptTooLong(f"the first turn has {len(token_ids)} tokens, and the context has room for {room}")
        if not self.turns:
            episode.rendered_prompt = written.text.replace(BREAK, "")
        if not episode.segments[-1].response_ids:
            episode.segments.pop()
        episode.segments.append(Segment(token_ids, attachments=list(tokenized.attachments)))
        return written

    def _write(self, messages: list[Message], identities: list[str], tools: Tools | None) -> Written:
        """A template that refuses how the model has called its tools must not spare it a verdict, or cost it one."""
        calls = {
            place for place, key in enumerate(identities) if key in self._originals and "tool_calls" in messages[place]
        }
        as_sampled = [
            {"role": "assistant", "content": self._originals[identities[place]][1]} if place in calls else own
            for place, own in enumerate(messages)
        ]
        calls_alone = [own | {"content": ""} if place in calls else own for place, own in enumerate(messages)]
        forms = [messages, as_sampled, calls_alone][not self._format.fitting.writes_calls :] if calls else [messages]
        for form in forms[:-1]:
            with suppress(Exception):
                return Written(form, tools, self._format.text(form, tools))
        return Written(forms[-1], tools, self._format.text(forms[-1], tools))

    def _read(self, said: str, tools: Tools, truncated: bool, context: str) -> tuple[ParsedReply, str | None]:
        fault = None
        if tools and not truncated:
            try:
                return self._chats.parse(said, tools, context), None
            except Exception as error:
                # A parser of the user's may stumble over a reply in any way.
                if isinstance(error, MilesError) or is_outage(error):
                    raise
                fault = f"That tool call cannot be read: {error}."
                self._count("tool_failures/unreadable")
        return self._chats.parse(said, [], context), fault

    def _message_of(self, parsed: ParsedReply, tools: Tools) -> Message:
        message: Message = {"role": "assistant", "content": self._format.without_specials(parsed.content)}
        if parsed.thinking:
            message[THINKING] = self._format.without_specials(parsed.thinking)
        names = [tool["function"]["name"] for tool in tools]
        for name in names:
            # So that a tool which is never called, or never fails, is logged as 0.
            self._count(f"tool_calls/{name}", 0)
            self._count(f"tool_failures/{name}", 0)
        for number, call in enumerate(parsed.tool_calls):
            # Nine letters and digits, as Mistral's template demands.
            id, function = f"c{self.turns:04d}n{number:03d}", {"name": call.name}
            function["arguments"] = json.dumps(call.arguments, ensure_ascii=False)
            message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
            if call.name in names:
                self._count(f"tool_calls/{call.name}")
                self._open_calls[id] = call.name
            else:
                self._count("tool_failures/unknown")
        return message
