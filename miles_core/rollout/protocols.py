"""What the providers on the rollout side build."""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from miles_core.rollout.episodes import Episode, Group, Prompt, Refusal, Sampling

if TYPE_CHECKING:
    from torch import Tensor

    from miles_core.rollout.policy import Policy
    from miles_core.rollout.rollouts import Rollouts


class Source(Protocol):
    """Gives prompts. It needs `len()`, the prompts in one epoch, if the run's length is given by --num-epoch."""

    def draw(self) -> Prompt | None:
        """The next prompt, or None when there are no more."""


class EpisodeFunction(Protocol):
    """Plays one trajectory through the policy. It may set `episode.reward`, to which the chosen rewards are added."""

    async def __call__(self, episode: Episode, policy: Policy, /) -> None: ...


class Schedule(Protocol):
    """Decides when groups are drawn and played."""

    async def collect(self, rollouts: Rollouts, step: int, /) -> list[Group]:
        """The accepted groups to train on in this step. An empty list ends the run."""


class Reward(Protocol):
    """Scores an episode. None or an outage (see `is_outage`) means no verdict; any other exception, a wrong answer.

    `NotImplemented` adds no term, and leaves the episode to the other rewards or to its own.

    It may have `check_prompt(prompt)`, which raises ValueError for a row that it could never score.
    """

    def __call__(self, episode: Episode, /) -> float | Awaitable[float | None] | None: ...


class GroupReward(Protocol):
    """Scores the episodes of a group together, leaving out those that have failed or are forfeited.

    If it raises, it is called with each episode alone to find those that cause it, and then with the others.
    """

    def score_group(self, episodes: Sequence[Episode], /) -> list[float | None] | Awaitable[list[float | None]]: ...


class Filter(Protocol):
    """Judges a scored group. None keeps it."""

    def __call__(self, group: Group, /) -> Refusal | Awaitable[Refusal | None] | None: ...


@dataclass(frozen=True)
class GenerationRequest:
    token_ids: list[int]
    sampling: Sampling
    seed: int
    """Also tells conversations apart: it stays the same across the turns and interruptions of one."""
    resumed: int = 0
    """How many of the last tokens an interrupted request sampled. A stop text may begin in them."""
    last: bool = False
    """No further turn will follow, so there is no use in keeping its keys and values."""
    group: int | None = None
    """Requests of one group begin with the same prompt."""


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]
    """The sampled tokens, with the one that stopped them."""
    logprobs: list[float]
    """After temperature, before top-p and top-k."""
    finish: Literal["stop", "length", "interrupted"]
    versions: list[int] | None = None
    """Per token, from an engine that keeps requests across a weight update."""
    cached_tokens: int = 0
    """How many of the request's tokens an earlier turn had already computed."""


class Engine(Protocol):
    """Samples from the model. Whatever it raises ends the run. It may also have these async methods:

    `needs_weights()` returns when a part of it is new and lacks weights. The core then publishes out of turn.
    `load_folder(folder)` takes a Hugging Face folder's weights. With it, one engine serves all snapshot evaluations.
    `offload()` frees its memory while paused, and `onload()` makes room for weights again. `resume` restores the rest.
    `begin_check(folder)` notes what the folder's weights are to it, and overwrites its own. `end_check()` names
    the tensors that then differ from the folder's. Both are called while paused, for --check-weight-update-equal.
    """

    async def start(self) -> None:
        """Load the starting weights."""

    async def generate(self, request: GenerationRequest, /) -> Generation: ...

    async def pause(self) -> None:
        """Stop between tokens. Running requests return what they have, as `interrupted`, or wait."""

    async def resume(self, version: int, /) -> None:
        """Go on. An engine whose requests waited stamps the tokens that follow with this version."""

    async def load_weights(self, tensors: Mapping[str, Tensor], /) -> Collection[str]:
        """While paused, take new weights under their Hugging Face names. Return the names that were applied.

        No cached keys and values may outlive the old ones, unless --pause-generation-mode is in_place.
        """
