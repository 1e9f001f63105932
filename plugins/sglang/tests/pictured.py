"""Runs whose prompts and observations have images."""

from miles_bundled_vision import Images, image_mark
from PIL import Image
from runs import plugin, plugin_with
from vision import picture

from miles_core import Prompt, Provider

# The first two have one size, and so the same token ids. The third must be resized.
PICTURES = [picture(0), picture(1), picture(2, (70, 150))]
ROWS = [[0], [1], [2, 0], []]


def tokenized(context, images: list[Image.Image | bytes], text="Look at ", is_start=True):
    marks = " and ".join(image_mark(Images(context).store(own)) for own in images)
    return context.renderer.tokenize(f"{text}{marks}, and say.", is_start=is_start)


class _Rows:
    def __init__(self, settings, context):
        self.context, self.drawn = context, 0

    def draw(self):
        row, self.drawn = self.drawn % len(ROWS), self.drawn + 1
        tokens = tokenized(self.context, [PICTURES[number] for number in ROWS[row]])
        return Prompt(row, "", tokens.token_ids, None, attachments=tokens.attachments)

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]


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
        Provider("rows", _Rows, slot="source", default=True),
        Provider("turns", episodes, slot="episode", default=True),
    ]
    return ["sglang", plugin_with("pictured", miles_rollout=lambda: offered), plugin("reward", lambda own: own.index)]


PICTURED = {"data.path": None, "rollout.batch_size": 4, "rollout.n_samples": 2, "rollout.stop_token_ids": None}
