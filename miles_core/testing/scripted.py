"""An engine and a policy that say what they are told to."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from miles_core.plugins.parts import Part
from miles_core.rollout.policy import PolicyHandle
from miles_core.specs.rollout import EpisodeFunction
from miles_core.testing.bench import Bench
from miles_core.testing.tiny import EOS, byte_ids
from miles_core.types.episodes import Episode, Generation, GenerationRequest

if TYPE_CHECKING:
    from torch import Tensor

Script = Sequence[str] | Callable[[GenerationRequest], str]


class ScriptedEngine:
    """It gives the replies in turn and then the last one again, or what a function makes of each request.

    A reply is a token per byte and one to end it, cut at the request's cap and stops. It needs the tiny tokenizer.
    """

    exchanges: list[tuple[GenerationRequest, Generation]]
    weights: dict[str, Tensor]
    """It holds copies of the last that it was given."""

    def __init__(self, replies: Script = ("4",)) -> None:
        self.exchanges, self.weights = [], {}
        self._replies = [replies] if isinstance(replies, str) else replies

    async def generate(self, request: GenerationRequest) -> Generation:
        await asyncio.sleep(0)
        script, sampling = self._replies, request.sampling
        text = script(request) if callable(script) else script[min(len(self.exchanges), len(script) - 1)]
        ends = [text.index(stop) + len(stop) for stop in sampling.stop if stop in text]
        whole = byte_ids(text[: min(ends)]) if ends else [*byte_ids(text), EOS]
        length = next((i + 1 for i, token in enumerate(whole) if token in sampling.stop_token_ids), len(whole))
        tokens = whole[: min(length, sampling.max_tokens)]
        reply = Generation(tokens, [-token / 100 for token in tokens], "stop" if len(tokens) == length else "length")
        self.exchanges.append((request, reply))
        return reply

    async def load_weights(self, tensors: Mapping[str, Tensor]) -> Collection[str]:
        self.weights |= {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        return list(tensors)

    async def start(self) -> None: ...

    async def pause(self) -> None: ...

    async def resume(self, version: int) -> None: ...


class ScriptedPolicy(PolicyHandle):
    """This is the real policy handle, on a `ScriptedEngine` and the tiny tokenizer."""

    engine: ScriptedEngine

    def __init__(self, replies: Script = ("4",)) -> None:
        self.engine = ScriptedEngine(replies)
        super().__init__(Part(self.engine, "scripted", "The scripted engine"), Bench().context)

    def play(self, function: EpisodeFunction, episode: Episode) -> Episode:
        """Run an episode function to its end, from a test that is not async."""
        asyncio.run(function(episode, self))
        return episode
