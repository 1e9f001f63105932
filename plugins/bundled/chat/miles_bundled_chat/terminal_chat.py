"""`miles chat`: talking to a run's model in the terminal."""

import json
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import ClassVar

from loguru import logger
from miles_bundled_vision import ImageError, image_mark, read_image, vision_settings

from miles_bundled_chat.chat import Chats, PromptTooLong
from miles_bundled_chat.chat_images import ChatImages, TakesNoImages
from miles_bundled_chat.content import Part, images_in, joined, text_of
from miles_bundled_chat.messages import Message
from miles_bundled_chat.settings import ChatSettings, ToolSettings
from miles_bundled_chat.tool_episodes import ToolEpisodes
from miles_core import (
    Command,
    Episode,
    Group,
    InputError,
    Policy,
    Prompt,
    RunContext,
    derive_seed,
    in_own_thread,
    printable,
    setting,
)

_CLEAR, _IMAGE = "/clear", "/image"


@dataclass(frozen=True)
class TalkSettings:
    """`miles chat`. It samples as the run did, and has the run's tools."""

    section: ClassVar[str] = "talk"
    system: str | None = setting(None, "The system message.", flag="--system")
    raw: bool = setting(False, "Have the model continue each line, with no template and no history.", flag="--raw")

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise InputError("--raw applies no chat template, so there is no place for --system.")


class _Talk:
    def __init__(self, context: RunContext, policy: Policy) -> None:
        self._context, self._policy, self._seeds = context, policy, count()
        settings, tools = context.config.section(TalkSettings), context.config.section(ToolSettings)
        is_raw = settings.raw or (settings.system is None and not context.model.tokenizer.chat_template)
        self._chats = None if is_raw else Chats(context)
        self._tools = ToolEpisodes(tools, context) if tools.functions and not is_raw else None
        self._opening: list[Message] = (
            [] if settings.system is None else [{"role": "system", "content": settings.system}]
        )
        self.clear()

    def clear(self) -> None:
        self._messages, self._images = self._opening, list[Part]()

    def show(self, location: str) -> None:
        """Add an image to the next line."""
        try:
            file = read_image(location, Path(), vision_settings(self._context.config))
            self._images += images_in(ChatImages(self._context).stored([{"type": "image", "image": file}]))
        except ImageError as error:
            logger.warning("The image {!r} {}.", location, error)
        except TakesNoImages as error:
            logger.warning("{}", error)

    async def answer(self, line: str) -> Episode:
        """Each line is an episode of its own, so that the cap on tokens holds for each answer."""
        images, self._images = self._images, []
        if self._chats is None:
            text = "".join(image_mark(own["digest"]) for own in images) + line
            tokens = self._context.renderer.tokenize(text, is_start=True)
            episode = self._episode(Prompt(0, text, tokens.token_ids, attachments=tuple(tokens.attachments)))
            if len(episode.prompt.token_ids) >= self._context.model.context_length:
                raise PromptTooLong(f"it has {len(episode.prompt.token_ids)} tokens")
            await self._policy.generate(episode)
            print(printable(episode.response), flush=True)
            return episode
        messages = [*self._messages, {"role": "user", "content": joined([images, line])}]
        variables = dict(self._context.config.stored.get("data.chat_template_kwargs") or {})
        episode = self._episode(Prompt(0, line, [], messages=messages, template_arguments=variables))
        await (
            self._tools(episode, self._policy)
            if self._tools
            else self._chats.start(episode, self._policy).reply(messages)
        )
        self._messages = episode.messages
        for message in self._messages[len(messages) :]:
            print(printable(_shown(message)), flush=True)
        return episode

    def _episode(self, prompt: Prompt) -> Episode:
        seed = derive_seed(self._context.config.run.seed, "chat", next(self._seeds))
        return Group.start(0, prompt, 1, self._context.sampling, seed).episodes[0]


def _shown(message: Message) -> str:
    if message["role"] != "assistant":
        return f"[{message.get('name') or 'error'}: {text_of(message['content'], '[image]')}]"
    thinking = [f"[thinking: {message['reasoning_content']}]"] if message.get("reasoning_content") else []
    called = (own["function"] for own in message.get("tool_calls", ()))
    calls = [f"[calls {own['name']} with {json.dumps(own['arguments'], ensure_ascii=False)}]" for own in called]
    return "\n".join(filter(None, [*thinking, message.get("content"), *calls]))


def _next_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


async def _talk(arguments: list[str], context: RunContext, policy: Policy) -> None:
    talk = _Talk(context, policy)
    logger.info(
        "This is the model of step {}. {} forgets the conversation, and Ctrl-D ends it.", policy.version, _CLEAR
    )
    while (line := await in_own_thread(_next_line)) is not None:
        if line.strip() == _CLEAR:
            talk.clear()
        elif line.strip().partition(" ")[0] == _IMAGE:
            talk.show(line.strip().removeprefix(_IMAGE).strip(" '\""))
        elif line.strip():
            try:
                if (await talk.answer(line)).status == "truncated":
                    logger.info("The reply was cut off. See --rollout-max-response-len.")
            except PromptTooLong as error:
                logger.warning("That does not fit the model's context, and is left out: {}. Try {}.", error, _CLEAR)


COMMAND = Command(
    "chat",
    _talk,
    help="Talk to the model of a run's checkpoint, or to any model.",
    arguments=("RUN",),
    reads=(TalkSettings, ChatSettings, ToolSettings),
    samples=True,
    gives_way=True,
)
