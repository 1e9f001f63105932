"""The episodes of training and of evaluations, as the cards of a page."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from miles_bundled_monitoring.report.choice import Entry, choose_groups, extremes, round_steps
from miles_bundled_monitoring.report.content import (
    PROMPT_CHARACTERS,
    REPLY_CHARACTERS,
    Content,
    Part,
    shortened,
    shortened_parts,
)
from miles_bundled_monitoring.report.spans import Tokens
from miles_bundled_monitoring.run_files import Log, by_step
from miles_core import Attachment

_TRAINING_STEPS, _TRAINING_EPISODES = 22, 32
_EVALUATIONS, _EVALUATION_EPISODES = 12, 16
_MOST_TOKENS, _MOST_SEGMENTS = 3000, 8

Row = dict[str, Any]


class Episodes:
    def __init__(self, folder: Path, tokenizer: Any, content: Content, wanted_steps: set[int]) -> None:
        self._tokenizer, self._content = tokenizer, content
        self.have_tokens = False
        # Evaluations log no ids, so they go by the samples.
        self._unit = "token"
        self.rows_by_set: dict[str, int] = {}
        self.sources: list[dict[str, Any]] = []
        """Training is a source whose `set` is None, and each evaluation set is another."""
        self._read(by_step(folder / "samples", ".jsonl"), _TRAINING_STEPS, wanted_steps, is_training=True)
        self._read(by_step(folder / "evals", ".jsonl"), _EVALUATIONS, set(), is_training=False)

    def _read(self, files: dict[int, Path], most: int, wanted: set[int], is_training: bool) -> None:
        steps = defaultdict(list)
        for step in sorted({*round_steps(list(files), most), *(wanted & files.keys())}):
            # A resume may be removing it.
            with suppress(FileNotFoundError), Log(files[step]) as log, _naming_faults(log, is_training):
                for name, entries in _entries(log, is_training).items():
                    steps[name].append({"step": step, **self._step(log, entries, is_training)})
                    if name is not None:
                        self.rows_by_set[name] = steps[name][-1]["groupCount"]
        self.sources += [{"set": name, "stepCount": len(files), "steps": own} for name, own in steps.items()]

    def _step(self, log: Log, entries: list[Entry], is_training: bool) -> dict[str, Any]:
        ranks = {entries[at]: rank for rank, at in extremes([entry.reward for entry in entries]).items()}
        groups = []
        for chosen, size in choose_groups(entries, _TRAINING_EPISODES if is_training else _EVALUATION_EPISODES):
            group = self._group(log.row_at(chosen[0].places[0]), is_training)
            group.update(size=size, episodes=[])
            for entry in chosen:
                rows = map(log.row_at, entry.places)
                episode = self._trained(rows, group) if is_training else self._evaluated(next(rows), group)
                group["episodes"].append(episode | {"rank": ranks.get(entry)})
            groups.append(group)
        return {"groups": groups, "groupCount": len({entry.group for entry in entries}), "episodeCount": len(entries)}

    def _group(self, row: Row, is_training: bool) -> dict[str, Any]:
        messages = row.get("messages") or []
        replies = (place for place, message in enumerate(messages) if message["role"] == "assistant")
        opening = messages[: row.get("first_reply", next(replies, None))]
        return {
            "row": f"{row['row']} of {row['dataset']}" if is_training and "dataset" in row else str(row["row"]),
            # As text, since JavaScript would round a long integer.
            "label": None if row["label"] is None else shortened(json.dumps(row["label"], ensure_ascii=False), 300),
            "prompt": self._tokens(row).prompt() if is_training else self._prompt(row),
            "opening": self._content.turns(opening, PROMPT_CHARACTERS),
            "openingLength": len(opening),
        }

    def _tokens(self, row: Row) -> Tokens:
        return Tokens(row, self._tokenizer, self._content)

    def _prompt(self, row: Row) -> list[Part]:
        return shortened_parts(self._content.marked(row["prompt"]), PROMPT_CHARACTERS)

    def _trained(self, rows: Iterator[Row], group: dict[str, Any]) -> dict[str, Any]:
        episode: dict[str, Any] = {"segments": [], "tokens": 0, "segmentsLeftOut": 0}
        for index, row in enumerate(rows):
            episode["tokens"] += len(row["loss_mask"])
            if index >= _MOST_SEGMENTS:
                episode["segmentsLeftOut"] += 1
                continue
            tokens = self._tokens(row)
            self.have_tokens |= tokens.are_tokens
            self._unit = "token" if self.have_tokens else "position"
            if index == 0:
                episode |= self._result(row, group)
                if self._tokenizer is None or not tokens.are_tokens:
                    episode["response"] = self._response(row, [] if tokens.are_tokens else tokens.attachments)
            context = tokens.prompt()
            episode["segments"].append(
                {
                    "context": context if index or context != group["prompt"] else [],
                    # Later segments share one more budget.
                    "spans": tokens.response(_MOST_TOKENS // (_MOST_SEGMENTS if index else 1)),
                }
            )
        return episode

    def _evaluated(self, row: Row, group: dict[str, Any]) -> dict[str, Any]:
        attachments = [Attachment(**own) for own in row.get("attachments", ())]
        observed = [own for own in attachments if own.digest not in row["prompt"]]
        episode = {"segments": [], "tokens": int(row["tokens"]), "segmentsLeftOut": 0}
        return episode | self._result(row, group) | {"response": self._response(row, observed)}

    def _response(self, row: Row, attachments: list[Attachment]) -> list[Part]:
        """Return the logged text. Attachments that have no mark in it follow it."""
        text, by_digest = str(row["response"]), {own.digest: own for own in attachments}
        parts = self._content.marked(text, by_digest)
        others = [self._content.attachment(own) for own in by_digest.values()]
        return shortened_parts(parts + [part for part in others if part not in parts], REPLY_CHARACTERS)

    def _result(self, row: Row, group: dict[str, Any]) -> dict[str, Any]:
        messages, shared = row.get("messages") or [], group["openingLength"]
        if self._content.turns(messages[:shared], PROMPT_CHARACTERS) == group["opening"]:
            messages = messages[shared:]
        return {
            "index": int(row["episode"]),
            "unit": self._unit,
            "reward": None if row["reward"] is None else f"{row['reward']:.6g}",
            "terms": [f"{name} {value:.6g}" for name, value in row["reward_terms"].items()],
            "status": "forfeited" if row.get("forfeited") else str(row["status"]),
            "error": shortened(str(row.get("error") or ""), 1000),
            "turns": self._content.turns(messages, REPLY_CHARACTERS),
        }


def _entries(log: Log, is_training: bool) -> dict[str | None, list[Entry]]:
    """Return every episode of the file by set, without its text. In training it has a line for each segment."""
    sets: dict[str | None, dict[object, Entry]] = defaultdict(dict)
    for row in log:
        name, group = (None, row["group"]) if is_training else (str(row["dataset"]), row["row"])
        key = (group, row["episode"]) if is_training else log.place
        reward = None if row["reward"] is None else float(row["reward"])
        sets[name].setdefault(key, Entry(group, reward)).places.append(log.place)
    return {name: list(entries.values()) for name, entries in sets.items()}


@contextmanager
def _naming_faults(log: Log, is_training: bool) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise log.fault(f"it is not {'a sample' if is_training else 'an episode'}: {cause}") from None
