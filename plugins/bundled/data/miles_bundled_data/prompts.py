"""From rows to prompts."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from loguru import logger

from miles_bundled_data.chats import with_calls_fitted
from miles_bundled_data.columns import Columns, Example
from miles_bundled_data.names import label_of
from miles_bundled_data.nested import Chat, plain_text
from miles_bundled_data.rows import read_rows
from miles_bundled_data.settings import DataSettings
from miles_core import InputError, MilesError, Prompt, RunContext, Tokenized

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


class PromptMaker:
    """Only plain prompts, made with no `convert`, are for rewards."""

    def __init__(
        self, settings: DataSettings, context: RunContext, convert: Converter | None = None, naming: Naming = UNNAMED
    ) -> None:
        self._settings, self._context, self._convert, self._naming = settings, context, convert, naming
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

    def make(self, row: int, example: Example) -> Prompt | None:
        """Return the prompt, or None if it is too long."""
        if not self._has_tokenizer:
            return self.render(row, example)[0]
        if len(plain_text(example.content)) > _CHARACTERS_PER_TOKEN * (limit := self.limit):
            return None
        prompt, length = self.render(row, example)
        return prompt if length <= limit else None

    def render(self, row: int, example: Example) -> tuple[Prompt, int]:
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
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{example.origin} cannot be rendered and tokenised: {error}") from None
        if not (token_ids := tokenized.token_ids) or max(token_ids) >= model.vocab_size:
            raise InputError(f"{example.origin} gives no tokens, or one that is outside the model's vocabulary.")
        return self._checked(row, example, text, tokenized, chat, arguments), len(token_ids)

    def _without_tokens(self, row: int, example: Example) -> Prompt:
        if not isinstance(example.content, str):
            raise InputError(f"{example.origin} is a chat, but this kind of model takes a plain text.")
        if self._convert is None:
            return self.unrendered(row, example)
        prompt, _ = self._convert(row, example, self._settings, self._context)
        return dataclasses.replace(prompt, dataset=self._naming.dataset)

    def unrendered(self, row: int, example: Example) -> Prompt:
        chat = None if isinstance(example.content, str) else example.content
        return self._checked(
            row, example, plain_text(example.content), Tokenized([]), chat, template_arguments(example, self._settings)
        )

    def check_quickly(self, row: int, example: Example) -> None:
        """Check what can be checked without the tokenizer."""
        if self._convert is None:
            try:
                self.unrendered(row, example)
            except MilesError:
                # A reward may have missed the template or the tokens.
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


def all_prompts(
    path: str, settings: DataSettings, context: RunContext, splits: Sequence[str] = ("train",), naming: Naming = UNNAMED
) -> Iterator[Prompt | None]:
    """Yield every row, checked and tokenised. None stands for one that is too long."""
    maker, too_long, count = PromptMaker(settings, context, naming=naming), [], 0
    for count, example in enumerate(Examples(path, settings, splits, context=context), 1):
        if (prompt := maker.make(count - 1, example)) is None:
            too_long.append(example.origin)
        yield prompt
    maker.report(label_of(path), too_long, count)
