"""Prompts, episodes and groups."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import math
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal

from miles_core.redaction import redact

Status = Literal["pending", "completed", "truncated", "failed"]


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Prompt:
    """One data row, ready for the model. Label and metadata must be JSON values, as checkpoints hold them."""

    row: int
    text: str
    """What the model sees, with the chat template applied."""
    token_ids: list[int]
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] | None = None
    """The chat that `text` was rendered from, if it was."""
    template_arguments: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments that `ModelInfo.render_chat` got with `messages`, any `tools` included."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    """All the tokens that end a response, the model's own included."""


@dataclass
class Segment:
    """One unbroken run of tokens. The last three lists have one entry per response token."""

    prompt_ids: list[int]
    response_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def extend(self, token_ids: list[int], logprobs: list[float], versions: list[int], trained: bool) -> None:
        if not len(token_ids) == len(logprobs) == len(versions):
            raise ValueError(f"{len(token_ids)} tokens have {len(logprobs)} log-probs and {len(versions)} versions")
        self.response_ids += token_ids
        self.logprobs += logprobs
        self.versions += versions
        self.loss_mask += [int(trained)] * len(token_ids)


@dataclass
class Episode:
    """One trajectory. It has several segments only if its context was rewritten on the way."""

    prompt: Prompt
    group: int
    index: int
    seed: int
    sampling: Sampling
    segments: list[Segment]
    metadata: dict[str, Any] = field(default_factory=dict)
    """Starts as a copy of the prompt's."""
    response: str = ""
    """All the text after the prompt, observations included. Rewards should grade `answer`."""
    status: Status = "pending"
    reward: float | None = None
    """None means no verdict: the episode is neither trained on nor part of its group's statistics."""
    reward_terms: dict[str, float] = field(default_factory=dict)
    """The core notes each reward's result here. Other entries are details, which are logged but not added."""
    error: str | None = None
    last_turn: str | None = None
    """Set once the response holds more than one turn of the model's."""
    group_seed: int = 0
    """The same for a group's episodes, so that an environment can set them the same problem."""
    forfeited: bool = False
    """It counts as a wrong answer without being graded, for the reason in `error`."""

    @property
    def answer(self) -> str:
        """What the model said last, without what tools or earlier turns said."""
        return self.response if self.last_turn is None else self.last_turn

    @property
    def label(self) -> Any:
        return self.prompt.label

    @property
    def response_ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.response_ids]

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
    """The episodes of one drawn prompt."""

    id: int
    prompt: Prompt
    episodes: list[Episode]
    failure: BaseException | None = field(default=None, compare=False, repr=False)
    """The last exception that an episode or a reward raised."""

    @classmethod
    def start(cls, id: int, prompt: Prompt, size: int, sampling: Sampling, seed: int) -> Group:
        episodes = [
            Episode(
                prompt,
                id,
                index,
                derive_seed(seed, index),
                sampling,
                [Segment(list(prompt.token_ids))],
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
        """The rewards of the episodes that have a verdict."""
        return [episode.reward for episode in self.episodes if episode.reward is not None]

    @property
    def is_graded(self) -> bool:
        """Whether some episode has a verdict that came from no exception, which shows that the reward works."""
        return any(not episode.forfeited or self.failure is None for episode in self.scored)

    def staleness(self, version: int) -> int:
        """How many steps its oldest trained token lags behind this version."""
        segments = (segment for episode in self.scored for segment in episode.segments)
        stamps = set[int]().union(*(compress(segment.versions, segment.loss_mask) for segment in segments))
        return version - min(stamps - {-1}, default=version)

    def to_dict(self) -> dict[str, Any]:
        episodes = [dataclasses.asdict(dataclasses.replace(episode, prompt=None)) for episode in self.episodes]  # type: ignore[arg-type]
        return {"id": self.id, "prompt": dataclasses.asdict(self.prompt), "episodes": episodes}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Group:
        prompt = Prompt(**content["prompt"])
        episodes = []
        for fields in content["episodes"]:
            sampling = fields["sampling"] | {key: tuple(fields["sampling"][key]) for key in ("stop", "stop_token_ids")}
            segments = [Segment(**segment) for segment in fields["segments"]]
            episodes.append(
                Episode(**fields | {"prompt": prompt, "sampling": Sampling(**sampling), "segments": segments})
            )
        return cls(content["id"], prompt, episodes)


@dataclass(frozen=True)
class Refusal:
    """A filter's verdict against a group. The reason becomes part of a metric's name."""

    reason: str
    retry: bool = False
    """Play the prompt again later, instead of dropping it."""
