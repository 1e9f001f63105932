"""What a language model has beside its weights: a tokenizer, and the provider of the slot `renderer`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from miles_core.types.attachments import Attachment


@runtime_checkable
class ModelInfo(Protocol):
    """It holds the tokenizer and the limits of the language model being trained."""

    path: str
    model_type: str
    """It is the one in the model's config.json."""
    tokenizer: Any
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    placeholder_ids: tuple[int, ...] = ()
    """They hold the places of images. Engines and trainers rule them out before the softmax."""
    context_length: int
    """Prompt and response have at most this many tokens. An engine that has less room lowers it as it starts."""
    started: datetime
    """Chat templates see this time. A resume keeps it, or a template with a date would change the prompts."""

    def folder(self) -> Path:
        """Return the starting model's folder on this machine. One from the hub is downloaded if need be."""

    def render_chat(self, messages: Sequence[dict[str, Any]], **template_arguments: Any) -> str:
        """Return the renderer's text of a conversation, ready for the assistant's turn."""

    def encode(self, text: str) -> list[int]:
        """Return token ids with nothing added, as for `Policy.observe`."""

    def encode_prompt(self, text: str) -> list[int]:
        """Return token ids that start with exactly one BOS if the model uses one, whether or not the text has it."""

    def decode(self, token_ids: Sequence[int]) -> str: ...

    def ends_in_stop(self, token_ids: Sequence[int], stops: Sequence[str]) -> bool:
        """Say whether the last tokens hold one of the stop texts. Ask after each token."""


@dataclass(frozen=True)
class Tokenized:
    token_ids: list[int]
    attachments: tuple[Attachment, ...] = ()
    """Their spans count from the first of these tokens."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ParsedReply:
    content: str
    thinking: str = ""
    """It is without its tags."""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Renderer(Protocol):
    """A renderer owns a chat format in both directions, for prompts and for every later turn."""

    def text(self, messages: Sequence[dict[str, Any]], /, **template_arguments: Any) -> str:
        """Write out a conversation, ready for the assistant's turn. The text must name any attachments."""

    def tokenize(self, text: str, /, *, is_start: bool) -> Tokenized:
        """Turn a part of such a text into tokens. Only the start of a conversation gets a BOS."""

    def parse(self, text: str, tools: Sequence[dict[str, Any]], context: str, /) -> ParsedReply:
        """Take apart the reply to the text `context`, which may have begun its thinking.

        Without `tools` it finds no calls. It raises ValueError for one that it cannot read.
        """
