"""Playing scripted episodes on a vision model's renderer."""

import asyncio
from pathlib import Path

from miles_bundled_vision import Images

from miles_core import Generation, Group, Prompt, Sampling
from miles_core.rollout.policy import PolicyHandle
from miles_core.testing import ScriptedEngine
from miles_core.testing.bench import Bench, stand_ins


def text(words):
    return {"type": "text", "text": words}


def shown(picture):
    return {"type": "image", "image": picture}


class _Engine(ScriptedEngine):
    """It works with any tokenizer."""

    async def generate(self, request):
        tokens = [*self.model.encode(self._replies[len(self.exchanges)]), self.model.tokenizer.eos_token_id]
        self.exchanges.append((request, reply := Generation(tokens, [-1.0] * len(tokens), "stop")))
        return reply


class Seeing:
    def __init__(self, model, replies=(), settings=None, plugins=(), template=None):
        self.engine = _Engine(replies)
        plugin, chosen = stand_ins(engine=self.engine)
        chosen |= {"model.path": str(model)}
        if template is not None:
            Path("template.jinja").write_text(template)
            chosen["model.chat_template"] = "template.jinja"
        self.context = Bench([plugin, *plugins], chosen, settings).context
        self.engine.model, self.images = self.context.model, Images(self.context)
        self.context.model.context_length = 4096
        self.policy = PolicyHandle(self.context.parts.one("engine"), self.context)

    def episode(self, content="Play.", label=None):
        messages = [{"role": "user", "content": content}]
        tokens = self.context.renderer.tokenize(words := self.context.renderer.text(messages), is_start=True)
        prompt = Prompt(0, words, tokens.token_ids, label, {}, messages, attachments=tuple(tokens.attachments))
        return Group.start(0, prompt, 1, Sampling(4096), seed=0).episodes[0]

    def play(self, content="Play."):
        async def main(part):
            try:
                await part(episode, self.policy)
            finally:
                await part.close() if hasattr(part, "close") else None

        episode = self.episode(content)
        asyncio.run(main(self.context.parts.one("episode").value))
        return episode

    def transcript(self, episode):
        """Spell the only segment, with {WIDTHxHEIGHT} for each image."""
        (segment,) = episode.segments
        tokens, words, stop = segment.prompt_ids + segment.response_ids, "", 0
        spell = self.context.model.tokenizer.decode
        for own in segment.attachments:
            assert tokens[own.start] == tokens[own.stop - 1] == self.context.model.placeholder_ids[0]
            words += spell(tokens[stop : own.start]) + "{%dx%d}" % self.images.size(own.digest)  # noqa: UP031
            stop = own.stop
        attached = {place for own in segment.attachments for place in range(own.start, own.stop)}
        assert not any(own in self.context.model.placeholder_ids for at, own in enumerate(tokens) if at not in attached)
        return words + spell(tokens[stop:])
