"""From rows to prompts."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from loguru import logger
from miles_bundled_vision import IMAGE, MARK, ImageError

from miles_bundled_data.chats import with_calls_fitted
from miles_bundled_data.columns import Columns, Example
from miles_bundled_data.formats.store import RowStore
from miles_bundled_data.image_loading import ImageLoader
from miles_bundled_data.image_places import PLACEHOLDER
from miles_bundled_data.names import label_of
from miles_bundled_data.nested import Chat, plain_text
from miles_bundled_data.rows import read_rows
from miles_bundled_data.settings import DataSettings
from miles_core import Attachment, InputError, MilesError, Prompt, RunContext, Tokenized

ORIGINAL = "original_row"
"""This is the metadata that holds the `prompt` before any template, and all `columns`, for the rewards that need them.
"""
# More than any token holds. Tokenising a text that is far too long would take minutes and gigabytes.
_CHARACTERS_PER_TOKEN = 256

Converter = Callable[[int, Example, DataSettings, RunContext], tuple[Prompt, int]]
"""It gives a row's prompt, and the tokens that the model must read of it."""


class Naming(NamedTuple):
    """The prompts of a dataset get these fields."""

    dataset: str | None = None
    reward_key: str | None = None


UNNAMED = Naming()


class Examples:
    """This is the rows of a path, each with its structure checked."""

    columns: Columns
    """They are known from the first row on."""

    def __init__(
        self,
        path: str,
        settings: DataSettings,
        splits: Sequence[str] = ("train",),
        for_rewards: bool = True,
        context: RunContext | None = None,
    ) -> None:
        self._path, self._settings, self._splits, self._for_rewards = path, settings, splits, for_rewards
        self._context = context

    def __iter__(self) -> Iterator[Example]:
        rows = read_rows(self._path, self._settings.likely_columns, self._splits, self._context)
        self.columns = Columns(first := next(rows), self._settings, label_of(self._path), for_rewards=self._for_rewards)
        yield self.columns.example(first)
        yield from map(self.columns.example, rows)
        self.columns.check_image_keys()


class PromptMaker:
    """Only plain prompts, made with no `convert`, are for rewards."""

    def __init__(
        self, settings: DataSettings, context: RunContext, convert: Converter | None = None, naming: Naming = UNNAMED
    ) -> None:
        self._settings, self._context, self._convert, self._naming = settings, context, convert, naming
        self.images, self._has_shown_an_image, self._has_warned = ImageLoader(context), False, False
        self._keeps_original = "trl" in context.config.sections
        # Another episode may add a turn first, and `miles data` also shows what is for fine-tuning.
        self._needs_open_turn = context.config.providers.get("episode") in (("single_turn",), ("tools",))

    @cached_property
    def _has_tokenizer(self) -> bool:
        return self._context.built("model")[0].info() is not None

    @property
    def limit(self) -> int:
        context_length = self._context.model.context_length
        return min(self._settings.max_prompt_len or context_length, context_length - 1)

    def make(self, row: int, example: Example, to_play: bool = False) -> Prompt | None:
        """Return the prompt, or None if it is too long. Its images are stored only if it is `to_play`."""
        limit = self.limit if self._has_tokenizer else math.inf
        if len(plain_text(example.content)) > _CHARACTERS_PER_TOKEN * limit:
            return None
        prompt, length = self.render(row, example := self.images.load(example))
        if to_play and length <= limit:
            self.images.store(example)
        return prompt if length <= limit else None

    def render(self, row: int, example: Example) -> tuple[Prompt, int]:
        example = self.images.load(example)
        self._has_shown_an_image |= bool(example.files)
        if not self._has_tokenizer:
            return self._without_tokens(row, example), 0
        model, chat, arguments = self._context.model, None, template_arguments(example, self._settings)
        try:
            if self._convert is not None:
                prompt, length = self._convert(row, example, self._settings, self._context)
                return dataclasses.replace(prompt, dataset=self._naming.dataset), length
            if not isinstance(text := example.content, str):
                chat = with_calls_fitted(text, lambda messages: model.render_chat(messages, **arguments))
                text = model.render_chat(chat, **arguments)
            tokenized = self._context.renderer.tokenize(text, is_start=True)
        except InputError as error:
            if example.files and example.origin not in str(error):
                raise InputError(f"{example.origin} has an image. {error}") from None
            raise
        except ImageError as error:
            raise InputError(f"{example.origin} has an image that {error}.") from None
        except Exception as error:
            raise InputError(f"{example.origin} cannot be rendered and tokenised: {error}") from None
        if not (token_ids := tokenized.token_ids) or max(token_ids) >= model.vocab_size:
            raise InputError(f"{example.origin} gives no tokens, or one that is outside the model's vocabulary.")
        if model.placeholder_ids and PLACEHOLDER in text and not (tokenized.attachments or self._has_warned):
            self._has_warned = True
            message = "{} has {} in its prompt, but no image. If a column holds one, name it in --multimodal-keys."
            logger.warning(message, example.origin, PLACEHOLDER)
        return self._checked(row, example, text, tokenized, chat, arguments), len(token_ids)

    def _without_tokens(self, row: int, example: Example) -> Prompt:
        """Its images span no tokens, and its kind of model decides what they are for."""
        if not isinstance(text := example.content, str):
            raise InputError(f"{example.origin} is a chat, but this kind of model takes a plain text.")
        example = dataclasses.replace(example, content=MARK.sub("", text))
        if self._convert is None:
            prompt = self.unrendered(row, example)
        else:
            prompt, _ = self._convert(row, example, self._settings, self._context)
        images = tuple(Attachment(IMAGE, digest, 0, 0) for digest in MARK.findall(text))
        return dataclasses.replace(prompt, dataset=self._naming.dataset, attachments=images)

    def unrendered(self, row: int, example: Example) -> Prompt:
        chat = None if isinstance(example.content, str) else example.content
        return self._checked(
            row, example, plain_text(example.content), Tokenized([]), chat, template_arguments(example, self._settings)
        )

    def check_quickly(self, row: int, example: Example) -> None:
        """Check what can be checked without the tokenizer."""
        if example.image_cells is not None and not self._has_shown_an_image:
            # The model may take none.
            self.render(row, example)
        checked = self.images.check_quickly(example)
        if self._convert is None:
            try:
                self.unrendered(row, checked)
            except MilesError:
                # A reward may have missed the template or the tokens.
                self.render(row, example)
        elif not self._has_tokenizer:
            # A row without an image may have nothing to fine-tune on.
            if not example.image_cells:
                self.render(row, example)
        elif example.label is None and (isinstance(chat := example.content, str) or chat[-1]["role"] != "assistant"):
            # It may have no reply to fine-tune on.
            self.render(row, example)

    def _checked(
        self, row: int, example: Example, text: str, tokens: Tokenized, chat: Chat | None, arguments: dict[str, Any]
    ) -> Prompt:
        metadata, is_continued = example.metadata, arguments.get("continue_final_message")
        if self._needs_open_turn and chat and chat[-1]["role"] == "assistant" and not is_continued:
            raise InputError(
                f"{example.origin}: the prompt ends with the assistant's turn, which would give the answer away. "
                "Remove that turn, or fine-tune on it with --loss-type sft_loss. To have the model go on with it, set "
                "continue_final_message in --apply-chat-template-kwargs or in the row's chat_template_kwargs."
            )
        if self._keeps_original:
            metadata = metadata | {ORIGINAL: {"prompt": example.content, "columns": example.columns}}
        prompt = Prompt(
            row,
            text,
            tokens.token_ids,
            example.label,
            metadata,
            chat,
            arguments,
            tuple(tokens.attachments),
            *self._naming,
        )
        self._context.rewards.check_prompt(prompt, example.origin)
        return prompt

    @property
    def excess(self) -> str:
        return f"longer than {self.limit} tokens (--rollout-max-prompt-len, or the model's context)"

    def report(self, path: str, too_long: Sequence[str], count: int, which: str = "") -> None:
        """`too_long` are the origins of those that were left out, of `count` prompts."""
        if len(too_long) == count:
            raise InputError(f"All {count} prompts of {path} are {self.excess}.")
        if too_long:
            share = f"{len(too_long)} of {which}{count}"
            logger.warning("Left out {} prompts as {}. The first is {}.", share, self.excess, too_long[0])


def template_arguments(example: Example, settings: DataSettings) -> dict[str, Any]:
    """Return what the row's chat is rendered with. A text gets them too, for an episode that makes a chat of it."""
    tools = {"tools": example.tools} if example.tools else {}
    arguments = {**tools, **settings.chat_template_kwargs, **example.template_variables}
    if arguments.get("continue_final_message"):
        if not isinstance(example.content, str) and example.content[-1]["role"] == "assistant":
            arguments["add_generation_prompt"] = False
        elif arguments.get("add_generation_prompt", True):
            # The flag is for all rows, and this one has begun no reply.
            del arguments["continue_final_message"]
    return arguments


class PromptSet:
    """It makes the prompts of all rows of a path at once, and stores their images only when they are to be played."""

    def __init__(
        self,
        path: str,
        settings: DataSettings,
        context: RunContext,
        splits: Sequence[str] = ("train",),
        naming: Naming = UNNAMED,
    ) -> None:
        self._path, self._examples = path, Examples(path, settings, splits, context=context)
        self._maker = PromptMaker(settings, context, naming=naming)
        self._prompts: list[Prompt | None] = []
        self._unstored: list[int] = []

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[Prompt | None]:
        """Yield every row, checked and tokenised. None stands for one that is too long."""
        return (prompt for _, prompt in self._made())

    def _made(self) -> Iterator[tuple[Example, Prompt | None]]:
        too_long, count = [], 0
        for count, example in enumerate(self._examples, 1):
            if (prompt := self._maker.make(count - 1, example)) is None:
                too_long.append(example.origin)
            yield example, prompt
        self._maker.report(label_of(self._path), too_long, count)

    def read(self) -> None:
        """Check all rows, and keep what `to_play` needs."""
        self._rows = RowStore()
        for example, prompt in self._made():
            if prompt is not None and example.image_cells is not None:
                self._unstored.append(prompt.row)
                self._rows.append(example.row)
            self._prompts.append(prompt)
        if not self._unstored:
            self._rows.close()

    def to_play(self) -> list[Prompt]:
        """Return the prompts that are not too long."""
        # They are made again, as an image's file may have changed since.
        for place, row in enumerate(self._unstored):
            self._prompts[row] = self._maker.make(row, self._examples.columns.example(self._rows[place]), to_play=True)
        self._unstored = []
        self._rows.close()
        return list(filter(None, self._prompts))
