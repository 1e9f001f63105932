"""Prompts, episodes, groups and sequences made by hand. Their tokens are those of the tiny model."""

from collections.abc import Sequence
from typing import Any

from miles_core.testing.tiny import BOS, EOS, byte_ids
from miles_core.types.episodes import Episode, Group, Prompt, Sampling, Segment, Status, derive_seed
from miles_core.types.sequences import TrainingSequence


def make_prompt(
    text: str = "What is 2 + 2?", label: Any = 4, *, row: int = 0, metadata: dict[str, Any] | None = None
) -> Prompt:
    return Prompt(row, text, [BOS, *byte_ids(text)], label, metadata or {})


def make_episode(
    response: str | None = None,
    *,
    prompt: Prompt | None = None,
    reward: float | None = None,
    truncated: bool = False,
    max_tokens: int = 64,
    group: int = 0,
    index: int = 0,
) -> Episode:
    """Return an episode that gave this response, a token per byte and one to end it.

    Without one, it is yet to be played.
    """
    prompt = prompt or make_prompt()
    segment = Segment(list(prompt.token_ids))
    status: Status = "pending"
    if response is not None:
        tokens = byte_ids(response) + ([] if truncated else [EOS])
        segment.extend(tokens, [-1.0] * len(tokens), [0] * len(tokens), trained=True)
        status = "truncated" if truncated else "completed"
    sampling = Sampling(max(max_tokens, len(segment.response_ids)), stop_token_ids=(EOS,))
    seed = derive_seed(group, index)
    return Episode(
        prompt, group, index, seed, sampling, [segment], dict(prompt.metadata), response or "", status, reward
    )


def make_group(
    rewards: Sequence[float | None],
    responses: Sequence[str] | None = None,
    *,
    prompt: Prompt | None = None,
    id: int = 0,
) -> Group:
    """Return a scored group. A reward of None makes an episode that failed."""
    prompt = prompt or make_prompt()
    responses = responses or [f"It is {10**index}." for index in range(len(rewards))]
    episodes = []
    for index, (reward, response) in enumerate(zip(rewards, responses, strict=True)):
        episodes.append(make_episode(response, prompt=prompt, reward=reward, group=id, index=index))
        if reward is None:
            episodes[-1].fail("The grader was out of reach.")
    return Group(id, prompt, episodes)


def make_sequence(
    logprobs: Sequence[float],
    *,
    mask: Sequence[int] | None = None,
    reward: float = 0.0,
    group: int = 0,
    index: int = 0,
    **tensors: float | Sequence[float],
) -> TrainingSequence:
    """Return what a loss sees, on-policy unless `tensors` says otherwise: `advantages=-1`, `old_logprobs=[...]`.

    It has every input. `logprobs` records gradients, and masked positions hold zeros, as in a run.
    """
    import torch

    length = len(logprobs)
    episode = make_episode("x" * length, reward=reward, truncated=True, group=group, index=index)
    episode.segments[0].loss_mask = [1] * length if mask is None else list(mask)
    sequence = TrainingSequence(episode, episode.segments[0])
    values: dict[str, Any] = {f"{role}_logprobs": logprobs for role in ("rollout", "old", "ref", "teacher")}
    values |= {"logprobs": logprobs, "advantages": 1, "importance": 1, "entropy": 1, "values": 0}
    if unknown := tensors.keys() - values.keys():
        raise TypeError(f"A sequence has no {unknown.pop()}. It has: {', '.join(values)}.")
    made = {
        name: torch.tensor(value, dtype=torch.float32).expand(length).where(sequence.mask, 0)
        for name, value in (values | tensors).items()
    }
    for name in ("logprobs", "entropy"):
        made[name].requires_grad_()
    return sequence.replace(**made)
