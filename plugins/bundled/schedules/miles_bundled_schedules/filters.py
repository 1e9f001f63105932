"""The built-in filters."""

from miles_core import Group, Refusal


def nonzero_std(group: Group) -> Refusal | None:
    """Drop a group whose rewards are all equal, as it teaches nothing."""
    rewards = group.rewards
    return None if max(rewards) - min(rewards) > 1e-8 else Refusal(f"zero_std_{round(rewards[0], 1)}")


def no_failures(group: Group) -> Refusal | None:
    """Drop a group in which any episode has no verdict."""
    return None if len(group.scored) == len(group.episodes) else Refusal("group_has_aborted")
