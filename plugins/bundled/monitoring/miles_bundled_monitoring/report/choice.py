"""Choosing the few steps and episodes that a page has room for."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

from miles_bundled_monitoring.run_files import Place

Item = TypeVar("Item")
MOST_OF_A_GROUP = 8


@dataclass(eq=False)
class Entry:
    """This is what is known of an episode before it is chosen."""

    group: Hashable
    reward: float | None
    places: list[Place] = field(default_factory=list)


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Return at most that many, evenly from the first to the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(turn * (len(items) - 1) / (most - 1))] for turn in range(most)]


def round_steps(steps: Sequence[int], most: int) -> list[int]:
    """Return the first, the last and the multiples of a round number, which runs of other lengths have too."""
    if len(steps) <= most:
        return list(steps)
    strides = (factor * 10**power for power in count() for factor in (1, 2, 5))
    choices = (sorted({steps[0], *(step for step in steps if step % stride == 0), steps[-1]}) for stride in strides)
    chosen = next(own for own in choices if len(own) <= most)
    # Steps at an odd interval can miss the round numbers.
    return chosen if len(chosen) > most // 3 else spread(steps, most)


def extremes(rewards: Sequence[float | None]) -> dict[str, int]:
    """Return the places of the best and the worst. There are none if the rewards are all equal."""
    known = {at: reward for at, reward in enumerate(rewards) if reward is not None and not math.isnan(reward)}
    if len(set(known.values())) < 2:
        return {}
    return {"best": max(known, key=known.__getitem__), "worst": min(known, key=known.__getitem__)}


def with_extremes(items: Sequence[Item], rewards: Sequence[float | None], most: int) -> list[Item]:
    """Return the best, the worst, one without a reward, and then the first, all in their own order."""
    wanted = [*extremes(rewards).values(), *[at for at, reward in enumerate(rewards) if reward is None][:1]]
    return [items[at] for at in sorted(list(dict.fromkeys([*wanted, *range(len(items))]))[:most])]


def choose_groups(entries: Sequence[Entry], most: int) -> list[tuple[list[Entry], int]]:
    """Return groups with at most that many episodes in all, each with its whole size.

    The groups of the best episode, the worst, and one without a reward are kept even if they take more.
    """
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.group, []).append(entry)
    rewards = [entry.reward for entry in entries]
    needed = [entries[at] for at in extremes(rewards).values()] + [e for e in entries if e.reward is None][:1]
    kept = {entry.group for entry in needed}
    for key in groups:
        if sum(min(len(groups[own]), MOST_OF_A_GROUP) for own in {*kept, key}) > most:
            break
        kept.add(key)
    return [
        (with_extremes(group, [entry.reward for entry in group], MOST_OF_A_GROUP), len(group))
        for key, group in groups.items()
        if key in kept
    ]
