"""Runs whose prompts and observations have images."""

from functools import partial

from runs import plugin, plugin_with
from vision import PicturedRows, picture, tokenized

from miles_core import Provider

# The first two have one size, and so the same token ids. The third must be resized.
PICTURES = [picture(0), picture(1), picture(2, (70, 150))]
ROWS = [[0], [1], [2, 0], []]
_rows = partial(PicturedRows, [[PICTURES[number] for number in row] for row in ROWS])


def _two_turns(settings, context):
    async def episode(episode, policy):
        await policy.generate(episode, max_tokens=2 + episode.index)
        seen = tokenized(context, [PICTURES[1 + episode.index % 2]], "Now ", is_start=False)
        policy.observe(episode, seen.token_ids, seen.attachments)
        await policy.generate(episode, max_tokens=3)

    return episode


def with_pictures(episodes=_two_turns):
    """Return the plugins. SGLang's samples are not seeded, so the reward is the episode's place in its group."""
    offered = [
        Provider("rows", _rows, slot="source", default=True),
        Provider("turns", episodes, slot="episode", default=True),
    ]
    return ["sglang", plugin_with("pictured", miles_rollout=lambda: offered), plugin("reward", lambda own: own.index)]


PICTURED = {"data.path": None, "rollout.batch_size": 4, "rollout.n_samples": 2, "rollout.stop_token_ids": None}
