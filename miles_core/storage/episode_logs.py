"""The lines that episodes are logged as: `samples/` for training, and `evals/` for evaluations."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson

from miles_core.types.episodes import Episode, Group, Segment

encode = json.JSONEncoder(default=repr).encode


def step_file(folder: str, step: int) -> str:
    return f"{folder}/step-{step:06d}.jsonl"


def step_files(folder: Path) -> list[tuple[int, Path]]:
    matches = ((re.fullmatch(r"step-(\d+)\.jsonl", file.name), file) for file in folder.glob("*"))
    return [(int(match[1]), file) for match, file in matches if match]


def sample_lines(step: int, groups: list[Group]) -> Iterator[bytes]:
    return (
        _with_tokens(
            segment,
            {"step": step, **group.prompt.address, "group": group.id, "episode": episode.index, "segment": index}
            | _result(episode, with_messages=not index),
        )
        for group in groups
        for episode in group.scored
        for index, segment in enumerate(episode.segments)
    )


def eval_lines(step: int, sets: Mapping[str, list[Group]]) -> Iterator[str]:
    """Every episode has one, also if it got no verdict."""
    for name, groups in sets.items():
        for episode in (episode for group in groups for episode in group.episodes):
            attachments = [dataclasses.asdict(own) for segment in episode.segments for own in segment.attachments]
            row = {"step": step, "dataset": name, "row": episode.prompt.row, "episode": episode.index}
            row |= {
                "prompt": episode.rendered_prompt or episode.prompt.text,
                **_result(episode),
                "tokens": episode.sampled_tokens,
            }
            extras = {"error": episode.error, "forfeited": episode.forfeited, "attachments": attachments}
            yield encode(row | {key: value for key, value in extras.items() if value}) + "\n"


def _result(episode: Episode, with_messages: bool = True) -> dict[str, Any]:
    return {
        "response": episode.response,
        "label": episode.label,
        "reward": episode.reward,
        "reward_terms": episode.reward_terms,
        "status": episode.status,
    } | (_conversation(episode) if with_messages else {})


def _conversation(episode: Episode) -> dict[str, Any]:
    if not (messages := episode.conversation):
        return {}
    return {"messages": messages, "first_reply": len(messages) - len(episode.new_messages)}


def _with_tokens(segment: Segment, row: dict[str, Any]) -> bytes:
    """orjson writes numbers ten times as fast, but refuses some texts and labels."""
    tokens = orjson.dumps(segment.to_dict(with_records=False), default=float, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"%b, %b\n" % (encode(row)[:-1].encode(), tokens[1:])
