"""From rows that hold their replies to tokens, with the assistant's turns marked for training."""

import dataclasses
from typing import Any

from miles_bundled_data.chats import with_calls_fitted
from miles_bundled_data.columns import Example
from miles_bundled_data.conventions import with_usual_roles
from miles_bundled_data.image_places import has_parts
from miles_bundled_data.nested import Chat, checked_message
from miles_bundled_data.prompts import template_arguments
from miles_bundled_data.settings import DataSettings
from miles_core import Attachment, InputError, ModelInfo, Prompt, RunContext

# A prompt, a response and its mask, as JSON can hold them.
Tokens = list[list[int]]


def to_demonstration(row: int, example: Example, settings: DataSettings, run: RunContext) -> tuple[Prompt, int]:
    """Return a prompt with the metadata `segments`, and the length of the longest.

    If there are any attachments, the metadata `attachments` has each segment's.
    """
    segments: list[Tokens] = []
    attached: list[tuple[Attachment, ...]] = []
    model, turns = run.model, _turns(example, settings, run.model)
    tokenize = run.renderer.tokenize
    for before, after in turns:
        start, whole = tokenize(before, is_start=True), tokenize(after, is_start=True)
        context, both, attachments = start.token_ids, whole.token_ids, tuple(start.attachments)
        if len(whole.attachments) != len(attachments):
            raise InputError(f"{example.origin} has an image or another attachment in a reply, which cannot be learnt.")
        # The model would sample it after the prompt's own tokens.
        is_joined = both[: len(context)] != context
        reply = tokenize(after[len(before) :], is_start=False).token_ids if is_joined else both[len(context) :]
        reply = _with_one_ending(reply, model)
        known = segments[-1][0] + segments[-1][1] if segments else []
        if segments and context[: len(known)] == known and attachments[: len(attached[-1])] == attached[-1]:
            attached[-1] = attachments
            segments[-1][1] += context[len(known) :] + reply
            segments[-1][2] += [0] * (len(context) - len(known)) + [1] * len(reply)
        else:
            # The template has rewritten the history, so this turn was written in a context of its own.
            segments.append([context, reply, [1] * len(reply)])
            attached.append(attachments)
    if not segments or not segments[0][0]:
        raise InputError(f"{example.origin} has no assistant's turn to train on, after a prompt.")
    if any(max(context + response) >= model.vocab_size for context, response, _ in segments):
        raise InputError(f"{example.origin} has a token that is outside the model's vocabulary.")
    metadata: dict[str, Any] = {"segments": segments}
    if any(attached):
        metadata["attachments"] = [list(map(dataclasses.asdict, own)) for own in attached]
    first = tuple(own for own in attached[0] if own.stop <= len(segments[0][0]))
    prompt = Prompt(row, turns[0][0], segments[0][0], example.label, metadata, attachments=first)
    return prompt, max(len(context) + len(response) for context, response, _ in segments) - 1


def _turns(example: Example, settings: DataSettings, model: ModelInfo) -> list[tuple[str, str]]:
    """Return the whole text before and after each turn to train on."""
    chat, label = example.content, example.label
    if isinstance(chat, str):
        return [(chat, chat + _text_of(example))]
    if chat[-1]["role"] != "assistant" and label is not None:
        chat = chat + _replies(example)

    def rendered(messages: list[dict[str, Any]], is_open: bool = False) -> str:
        ending = {"add_generation_prompt": is_open, "continue_final_message": False}
        return model.render_chat(messages, **template_arguments(example, settings) | ending)

    places = [place for place, message in enumerate(chat) if place and _is_trained(message)]
    chat = with_calls_fitted(chat[: max(places, default=0) + 1], rendered)
    turns = [(rendered(chat[:place], is_open=True), rendered(chat[: place + 1])) for place in places]
    for place, (_, after) in zip(places, turns, strict=True):
        if chat[place].get("tool_calls") and after == rendered([*chat[:place], _without_calls(chat[place])]):
            raise InputError(f"{example.origin}: the chat template leaves out tool_calls, so they could not be learnt.")
    if not all(after.startswith(before) for before, after in turns):
        raise InputError(
            f"{example.origin}: the chat template begins a finished turn otherwise than one to be sampled, "
            "so the reply cannot be told from its prompt. See --apply-chat-template-kwargs."
        )
    return turns


def _without_calls(message: dict[str, Any]) -> dict[str, Any]:
    return {"content": ""} | {key: value for key, value in message.items() if key != "tool_calls" and value is not None}


def _replies(example: Example) -> Chat:
    label = example.label
    if not (isinstance(label, list) and all(isinstance(m, dict) and m.keys() & {"role", "from"} for m in label)):
        return [{"role": "assistant", "content": _text_of(example)}]
    try:
        if has_parts(replies := with_usual_roles([checked_message(message) for message in label])):
            raise ValueError("has an image. Give the whole conversation in one column")
        return replies
    except ValueError as error:
        raise InputError(f"{example.origin}: the reply (--label-key) {error}.") from None


def _is_trained(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and 0 not in (message.get("step_loss_mask"), message.get("weight"))


def _text_of(example: Example) -> str:
    if isinstance(example.label, bool) or not isinstance(example.label, str | int | float):
        raise InputError(f"{example.origin}: the reply (--label-key) must be a text, but is {example.label!r:.80}.")
    return str(example.label)


def _with_one_ending(reply: list[int], model: ModelInfo) -> list[int]:
    """Cut the reply after its last token that ends a response, or add one."""
    endings = [place for place, token in enumerate(reply) if token in model.eos_token_ids]
    if endings:
        return reply[: endings[-1] + 1]
    own = model.tokenizer.eos_token_id
    return reply + ([own] if own in model.eos_token_ids else list(model.eos_token_ids[:1]))
