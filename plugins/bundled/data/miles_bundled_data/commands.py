"""`miles data` and `miles score`."""

import asyncio
import dataclasses
import json
from itertools import chain
from statistics import fmean
from typing import Any

from loguru import logger
from miles_bundled_vision import IMAGE, MARK, digests_in

from miles_bundled_data.columns import Columns, Example, find
from miles_bundled_data.conventions import with_usual_roles
from miles_bundled_data.formats.row import Row
from miles_bundled_data.image_loading import ImageLoader
from miles_bundled_data.image_places import has_parts
from miles_bundled_data.nested import chat_or_same, checked_message
from miles_bundled_data.prompts import Examples, PromptMaker, PromptSet
from miles_bundled_data.rows import read_rows
from miles_bundled_data.scores import Scores, require_a_grade
from miles_bundled_data.settings import RESPONSE_KEYS, DataSettings
from miles_core import Group, InputError, RunContext, Sampling

_GRADED_AT_ONCE = 64


def _print(fields: dict[str, Any], **unless_empty: Any) -> None:
    # As ASCII, so that a terminal obeys nothing in it.
    print(json.dumps(fields | {name: value for name, value in unless_empty.items() if value}))


async def show_data(arguments: list[str], context: RunContext) -> None:
    """With a model, the prompts are rendered and tokenised, as in training."""
    settings, shown, images, image_tokens = context.config.section(DataSettings), 0, 0, 0
    if context.config.model.path is not None:
        has_calls = False
        for prompt in filter(None, PromptSet(arguments[0], settings, context)):
            fields = {"row": prompt.row, "prompt": prompt.text, "label": prompt.label, "tokens": len(prompt.token_ids)}
            spans = [own.stop - own.start for own in prompt.attachments if own.kind == IMAGE]
            _print(fields, images=len(spans), image_tokens=sum(spans), metadata=prompt.metadata)
            shown, images, image_tokens = shown + 1, images + len(spans), image_tokens + sum(spans)
            has_calls |= any(own.get("tool_calls") for own in prompt.messages or ())
        if has_calls:
            logger.info(
                "With --tools, a run adds the tools to these prompts, and any calls that the template leaves out."
            )
    elif settings.apply_chat_template or settings.max_prompt_len:
        raise InputError("--apply-chat-template and --rollout-max-prompt-len need a tokenizer. Give --hf-checkpoint.")
    else:
        for example in map(ImageLoader(context).load, Examples(arguments[0], settings, context=context)):
            fields = {"row": shown, "prompt": example.content, "label": example.label}
            count = _count_images(example)
            _print(fields, images=count, metadata=example.metadata, tools=example.tools)
            shown, images = shown + 1, images + count
    tokens = f", in {image_tokens} tokens" if image_tokens else ""
    logger.info("Rows: {}.{}", shown, f" Images: {images}{tokens}." if images else "")


def _count_images(example: Example) -> int:
    content = example.content
    return len(MARK.findall(content) if isinstance(content, str) else digests_in(content)) if example.files else 0


async def score_file(arguments: list[str], context: RunContext) -> None:
    """Each row is a group of its own. All are checked before any is graded."""
    settings = context.config.section(DataSettings)
    rows = read_rows(arguments[0], settings.likely_columns, ("test", "train"), context)
    first = next(rows)
    (column,) = find(first, *RESPONSE_KEYS) or RESPONSE_KEYS[:1]
    columns, maker = Columns(first, settings, arguments[0], response=column), PromptMaker(settings, context)
    groups = [
        _played(index, columns.example(row), _response(row, column), maker, context)
        for index, row in enumerate(chain([first], rows))
    ]
    columns.check_image_keys()
    for start in range(0, len(groups), _GRADED_AT_ONCE):
        await asyncio.gather(*map(context.rewards.score, batch := groups[start : start + _GRADED_AT_ONCE]))
        for group in batch:
            (episode,) = group.episodes
            is_graded = episode.reward is not None and not episode.forfeited
            verdict = {"terms": episode.reward_terms} if is_graded else {"error": episode.error}
            _print({"row": group.id, "reward": episode.reward, **verdict}, forfeited=episode.forfeited)
    require_a_grade(groups, "No row got a verdict from the reward.")
    scores = Scores(groups)
    summary = f"Mean reward: {scores.mean:.6g}. Rows: {len(groups)}"
    if len(scores.graded) < len(groups):
        summary += f", of which {len(scores.ungraded)} got no verdict and {len(scores.forfeited)} were forfeited. "
        summary += f"Mean of the {len(scores.graded)} graded: {fmean(scores.graded):.6g}"
    logger.info("{}.", summary)


def _response(row: Row, name: str) -> str:
    if (path := find(row, name)) is None:
        raise InputError(f"{row.origin} has no {name!r} to grade. It has: {', '.join(row.fields):.500}.")
    try:
        response = chat_or_same(row.fields[path[0]])
        if isinstance(response, list) and response and isinstance(response[-1], dict):
            (last,) = with_usual_roles([checked_message(response[-1])])
            response = last.get("content") or "" if last["role"] == "assistant" else response
    except ValueError as error:
        raise InputError(f"{row.origin}: {name!r} {error}.") from None
    if not isinstance(response, str):
        raise InputError(f"{row.origin}: {name!r} must be a text or the assistant's message, not {response!r:.80}.")
    return response


def _with_images(example: Example, maker: PromptMaker) -> Example:
    """Most rewards need only the reply, so a file of replies may have come without the files that it names."""
    try:
        return maker.images.load(example)
    except InputError as error:
        if example.row.has_files or has_parts(example.content):
            raise
        logger.warning("{} The row is graded without images.", error)
        return dataclasses.replace(example, image_cells=None)


def _played(index: int, example: Example, response: str, maker: PromptMaker, context: RunContext) -> Group:
    """With a model, the reward sees the template and the tokens too."""
    has_model = context.config.model.path is not None
    maker.images.store(example := _with_images(example, maker))
    # The tokenizer of a text model serves to grade replies about images too.
    is_rendered = has_model and example.content and (context.model.placeholder_ids or not _count_images(example))
    prompt = maker.render(index, example)[0] if is_rendered else maker.unrendered(index, example)
    tokens = context.model.encode(response) if has_model else []
    group = Group.start(index, prompt, 1, Sampling(max_tokens=len(tokens)), seed=0)
    (episode,) = group.episodes
    episode.segments[0].extend(tokens, [0.0] * len(tokens), [0] * len(tokens), trained=True)
    episode.response = response
    episode.status = "truncated" if example.metadata.get("status") == "truncated" else "completed"
    return group
