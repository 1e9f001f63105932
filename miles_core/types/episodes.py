"""Prompts, episodes and groups."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal

from miles_core.types.attachments import Attachment
from miles_core.types.errors import MilesError
from miles_core.types.records import Record
from miles_core.types.redaction import redact

Status = Literal["pending", "completed", "truncated", "failed"]
Outcome = Literal["trained", "filtered", "failed"]


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def is_uniform(values: list[int]) -> bool:
    """Say whether there are values and all are equal. Most masks and stamps are, and this finds out without a loop."""
    return bool(values) and values.count(values[0]) == len(values)


@dataclass(frozen=True)
class Prompt:
    """A prompt is one data row, ready for the model. Checkpoints hold it, so label and metadata must be JSON values."""

    row: int
    text: str
    """This is what the model sees, with the chat template applied."""
    token_ids: list[int]
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] | None = None
    """If `text` was rendered from a chat, this is that chat."""
    template_arguments: dict[str, Any] = field(default_factory=dict)
    """The renderer got these keyword arguments with `messages`, any `tools` included."""
    attachments: tuple[Attachment, ...] = ()
    dataset: str | None = None
    """Where there are several, this names its dataset, in which `row` counts. Metrics and samples go by it."""
    reward_key: str | None = None
    """If the setting of the kind `reward` with this key is set, it scores the prompt in place of the run's rewards."""

    @property
    def address(self) -> dict[str, Any]:
        """The logs identify it by these fields."""
        return ({"dataset": self.dataset} if self.dataset else {}) | {"row": self.row}

    @property
    def place(self) -> str:
        """This names it in a message, as in "row 3 of sums"."""
        return f"row {self.row}" + (f" of {self.dataset}" if self.dataset else "")

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Prompt:
        """For the core: undo `dataclasses.asdict`."""
        attachments = tuple(Attachment(**own) for own in content.get("attachments", ()))
        return dataclasses.replace(cls(**content), attachments=attachments)


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    """These are all the tokens that end a response, the model's own included."""

    @property
    def is_truncated(self) -> bool:
        """Top-p or top-k leaves tokens out of the draw."""
        return self.top_p < 1 or self.top_k > 0


@dataclass(frozen=True)
class GenerationRequest:
    """A language model's engine is asked to continue these tokens."""

    token_ids: list[int]
    sampling: Sampling
    seed: int
    """It also tells conversations apart, as it stays the same across the turns and interruptions of one."""
    resumed: int = 0
    """This many of the last tokens were sampled by an interrupted request. A stop text may begin in them."""
    last: bool = False
    """No further turn will follow, so there is no use in keeping its KV cache."""
    group: int | None = None
    """Requests of one group begin with the same prompt."""
    attachments: tuple[Attachment, ...] = ()
    records: Mapping[str, int] = field(default_factory=dict)
    """For each record that the run needs, this is the first position that the episode does not have yet."""


@dataclass(frozen=True)
class Generation:
    """An engine answers a request with this."""

    token_ids: list[int]
    """These are the sampled tokens, with the one that stopped them. It is empty if positions are not tokens."""
    logprobs: list[float]
    """There is one for each position, taken after temperature and before top-p and top-k."""
    finish: Literal["stop", "length", "interrupted"]
    versions: list[int] | None = None
    """An engine that keeps requests across a weight update gives the version of each position."""
    cached_tokens: int = 0
    """An earlier turn had already computed this many of the request's tokens."""
    records: Mapping[str, Record] = field(default_factory=dict)
    """It must have each record that the run needs, unless nothing was sampled. Only `kept` may be left out."""


@dataclass
class Segment:
    """A segment is one unbroken run of positions: tokens, or for another kind of model, steps without ids.

    `logprobs`, `loss_mask` and `versions` have one entry for each position of the response.
    """

    prompt_ids: list[int]
    response_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    attachments: list[Attachment] = field(default_factory=list)
    """Their spans count from the prompt's first token."""
    records: dict[str, list[Record]] = field(default_factory=dict)
    """The pieces of each record are in order and do not overlap. Observations may leave gaps."""

    @property
    def length(self) -> int:
        """It counts the positions of both prompt and response."""
        return len(self.prompt_ids) + len(self.loss_mask)

    def extend(self, token_ids: list[int], logprobs: list[float], versions: list[int], trained: bool) -> None:
        if not len(token_ids) == len(logprobs) == len(versions):
            raise ValueError(f"{len(token_ids)} tokens have {len(logprobs)} log-probs and {len(versions)} versions")
        self._add(token_ids, logprobs, versions, trained)

    def append(self, reply: Generation) -> None:
        """Add what `Policy.sample` returned, to be trained on. A position that has a record already keeps it."""
        if reply.versions is None:
            raise ValueError("the reply has no versions, so it did not come from policy.sample")
        for name, record in reply.records.items():
            if record.stop > (length := self.length + len(reply.logprobs)):
                raise MilesError(f"the record {name!r} has rows up to position {record.stop}, but there are {length}.")
        self._add(reply.token_ids, reply.logprobs, reply.versions, trained=True)
        for name, record in reply.records.items():
            if (start := max(record.start, self.recorded_up_to(name))) < record.stop:
                self.records.setdefault(name, []).append(Record(start, record.values[start - record.start :]))

    def recorded_up_to(self, name: str) -> int:
        """Return the position after the last one that has this record."""
        return self.records[name][-1].stop if self.records.get(name) else 0

    def _add(self, token_ids: list[int], logprobs: list[float], versions: list[int], trained: bool) -> None:
        self.response_ids += token_ids
        self.logprobs += logprobs
        self.versions += versions
        self.loss_mask += [int(trained)] * len(logprobs)

    def to_dict(self, with_records: bool = True) -> dict[str, Any]:
        """For the core: return JSON values, in which attachments are only references."""
        content = {name: value for name, value in vars(self).items() if name not in ("attachments", "records")}
        if self.attachments:
            content["attachments"] = list(map(dataclasses.asdict, self.attachments))
        if self.records and with_records:
            content["records"] = {name: [piece.to_dict() for piece in own] for name, own in self.records.items()}
        return content

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Segment:
        """For the core: undo `to_dict`."""
        attachments = [Attachment(**own) for own in content.get("attachments", ())]
        records = {name: list(map(Record.from_dict, own)) for name, own in content.get("records", {}).items()}
        return dataclasses.replace(cls(**content), attachments=attachments, records=records)


@dataclass
class Episode:
    """An episode is one trajectory. It has several segments only if its context was rewritten on the way."""

    prompt: Prompt
    group: int
    index: int
    seed: int
    sampling: Sampling
    segments: list[Segment]
    metadata: dict[str, Any] = field(default_factory=dict)
    """It starts as a copy of the prompt's."""
    response: str = ""
    """This is all the text after the prompt, observations included. Rewards should grade `answer`."""
    status: Status = "pending"
    reward: float | None = None
    """None means no verdict: the episode is neither trained on nor part of its group's statistics."""
    reward_terms: dict[str, float] = field(default_factory=dict)
    """The core notes each reward's result here. Other entries are details, which are logged but not added."""
    error: str | None = None
    last_turn: str | None = None
    """It is set once the response holds more than one turn of the model's."""
    group_seed: int = 0
    """It is the same for a group's episodes, so that an environment can set them the same problem."""
    forfeited: bool = False
    """It counts as a wrong answer without being graded, for the reason in `error`."""
    conversation: list[dict[str, Any]] | None = None
    """Chat turns keep their messages here. Rewards should read `messages`."""
    metrics: dict[str, float] = field(default_factory=dict)
    """A step logs each entry's mean as `rollout/NAME`. An episode that lacks one counts as 0."""
    rendered_prompt: str | None = None
    """Chat turns note here what the model read before its first reply, with any tools. The logs show it."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """This is the whole conversation in OpenAI's form, prompt included. A call's arguments are a dict."""
        opening = self.prompt.messages or [{"role": "user", "content": self.prompt.text}]
        return copy.deepcopy(self.conversation or [*opening, {"role": "assistant", "content": self.answer}])

    @property
    def new_messages(self) -> list[dict[str, Any]]:
        """These are the `messages` from the model's first reply on, without the prompt's worked examples."""
        messages, examples = self.messages, sum(own["role"] == "assistant" for own in self.prompt.messages or ())
        # Counted by replies, since an agent may have put its own messages before the row's.
        replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        return messages[replies[min(examples, len(replies) - 1)] :] if replies else []

    @property
    def answer(self) -> str:
        """The answer is what the model said last, without what tools or earlier turns said."""
        return self.response if self.last_turn is None else self.last_turn

    @property
    def label(self) -> Any:
        return self.prompt.label

    @property
    def response_ids(self) -> list[int]:
        token_ids: list[int] = []
        for segment in self.segments:
            token_ids += segment.response_ids
        return token_ids

    @property
    def sampled_tokens(self) -> int:
        return sum(sum(segment.loss_mask) for segment in self.segments)

    def fail(self, error: str) -> None:
        """Leave the episode without a verdict, after a failure that the policy did not cause."""
        self.status, self.reward, self.error, self.forfeited = "failed", None, redact(str(error)), False

    def forfeit(self, reason: str) -> None:
        """Count the episode as a wrong answer. No reward is asked: it gets its group's lowest, and at most 0.

        This is for what the policy is known to have caused. Let an unexpected exception through instead: it is scored
        in the same way, but its traceback is shown, and a run in which everything raises is stopped.
        """
        # A negative reward that the episode has set stays, or a forfeit would be a way out of its penalties.
        own = self.reward if isinstance(self.reward, int | float) and math.isfinite(self.reward) else 0.0
        self.reward, self.error, self.forfeited = min(0.0, own), redact(str(reason)), True
        if self.status != "truncated":
            self.status = "completed"


@dataclass
class Group:
    """A group holds the episodes of one drawn prompt."""

    id: int
    prompt: Prompt
    episodes: list[Episode]
    failure: BaseException | None = field(default=None, compare=False, repr=False)
    """This is the last exception that an episode or a reward raised."""

    @classmethod
    def start(cls, id: int, prompt: Prompt, size: int, sampling: Sampling, seed: int) -> Group:
        episodes = [
            Episode(
                prompt,
                id,
                index,
                derive_seed(seed, index),
                sampling,
                [Segment(list(prompt.token_ids), attachments=list(prompt.attachments))],
                copy.deepcopy(prompt.metadata),
                group_seed=seed,
            )
            for index in range(size)
        ]
        return cls(id, prompt, episodes)

    @property
    def scored(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.reward is not None]

    @property
    def rewards(self) -> list[float]:
        """Only the episodes that have a verdict are counted."""
        return [episode.reward for episode in self.episodes if episode.reward is not None]

    @property
    def is_graded(self) -> bool:
        """Say whether some episode has a verdict that came from no exception, which shows that the reward works."""
        return any(not episode.forfeited or self.failure is None for episode in self.scored)

    def staleness(self, version: int) -> int:
        """Return how many steps its oldest trained token lags behind this version."""
        stamps = set[int]()
        for own in (segment for episode in self.scored for segment in episode.segments if any(segment.loss_mask)):
            stamps.update(own.versions[:1] if is_uniform(own.versions) else compress(own.versions, own.loss_mask))
        return version - min(stamps - {-1}, default=version)

    def to_dict(self) -> dict[str, Any]:
        episodes = [
            dataclasses.asdict(dataclasses.replace(episode, prompt=None, segments=[]))  # type: ignore[arg-type]
            | {"segments": [segment.to_dict() for segment in episode.segments]}
            for episode in self.episodes
        ]
        return {"id": self.id, "prompt": dataclasses.asdict(self.prompt), "episodes": episodes}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Group:
        prompt = Prompt.from_dict(content["prompt"])
        episodes = []
        for fields in content["episodes"]:
            sampling = fields["sampling"] | {key: tuple(fields["sampling"][key]) for key in ("stop", "stop_token_ids")}
            segments = [Segment.from_dict(segment) for segment in fields["segments"]]
            episodes.append(
                Episode(**fields | {"prompt": prompt, "sampling": Sampling(**sampling), "segments": segments})
            )
        return cls(content["id"], prompt, episodes)


@dataclass(frozen=True)
class Refusal:
    """A filter returns this to keep a group out of training. The reason becomes part of a metric's name."""

    reason: str
    retry: bool = False
    """Play the prompt again later, instead of dropping it."""
