"""What is logged and said about a step's episodes."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from math import fsum
from statistics import fmean, pstdev

from miles_core.types.episodes import Group, Segment, is_uniform


def rollout_metrics(groups: list[Group], trained_version: int) -> dict[str, float]:
    """Those of all groups come first, and then those of each named dataset."""
    metrics = _metrics(groups, trained_version)
    for dataset in sorted({group.prompt.dataset for group in groups if group.prompt.dataset}):
        own = [group for group in groups if group.prompt.dataset == dataset]
        for name, value in {"rollout/groups": len(own), **_metrics(own, trained_version)}.items():
            metrics.setdefault(name.replace("/", f"/{dataset}/", 1), value)
    return metrics


def _metrics(groups: list[Group], trained_version: int) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.scored]
    rewards = [reward for group in groups for reward in group.rewards]
    lengths = [sum(len(segment.loss_mask) for segment in episode.segments) for episode in episodes]
    metrics = {
        "rollout/reward_mean": fmean(rewards),
        "rollout/reward_std": pstdev(rewards),
        "rollout/zero_std_ratio": fmean(len(set(group.rewards)) == 1 for group in groups),
        "rollout/response_len/mean": fmean(lengths),
        "rollout/response_len/max": max(lengths),
        "rollout/truncated_ratio": fmean(episode.status == "truncated" for episode in episodes),
        "rollout/staleness_max": max(group.staleness(trained_version) for group in groups),
    }
    sampled = [_sampled_logprobs(segment) for episode in episodes for segment in episode.segments]
    if count := sum(map(len, sampled)):
        # The mean surprise at a model's own samples estimates its entropy.
        metrics["rollout/entropy"] = -fsum(chain.from_iterable(sampled)) / count
    for name in dict.fromkeys(name for episode in episodes for name in episode.reward_terms):
        metrics[f"rollout/reward/{name}"] = fmean(e.reward_terms[name] for e in episodes if name in e.reward_terms)
    for name in dict.fromkeys(name for episode in episodes for name in episode.metrics):
        metrics.setdefault(f"rollout/{name}", fmean(episode.metrics.get(name, 0) for episode in episodes))
    return metrics


def _sampled_logprobs(segment: Segment) -> list[float]:
    mask, versions = segment.loss_mask, segment.versions
    if is_uniform(versions) and versions[0] >= 0 and len(segment.logprobs) == len(mask) == len(versions):
        return segment.logprobs if mask.count(1) == len(mask) else list(compress(segment.logprobs, mask))
    tokens = zip(segment.logprobs, mask, versions, strict=True)
    return [logprob for logprob, trained, version in tokens if trained and version >= 0]


def describe_rewards(groups: Sequence[Group]) -> str:
    """Describe the commonest rewards and one sample, for a message."""
    counts = Counter(episode.reward for group in groups for episode in group.episodes).most_common(8)
    episode = groups[-1].episodes[0]
    return (
        f"Rewards: {', '.join(f'{reward} ({count} times)' for reward, count in counts)}. "
        f"For example, {episode.prompt.place}: prompt {(episode.rendered_prompt or episode.prompt.text)[-200:]!r}, "
        f"response {episode.response[-200:]!r} ({episode.error or episode.status}), label {str(episode.label)[-80:]!r}."
    )
