"""The handle through which episodes sample. It stamps every token with a weight version."""

import asyncio
import dataclasses
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from miles_core.deadlines import QueueDeadline, deadline
from miles_core.errors import MilesError
from miles_core.plugins.parts import Part
from miles_core.rollout.episodes import Episode, derive_seed
from miles_core.rollout.model import ModelInfo
from miles_core.rollout.protocols import Engine, Generation, GenerationRequest

episode_clock: ContextVar[asyncio.Timeout | None] = ContextVar("episode_clock", default=None)
_FLAG = "--rollout-engine-timeout"
# Between the tries of a request that the engine interrupts without a token, though nothing paused it.
_RETRY_SECONDS = (0, 0, 0.01, 0.1, 0.5, 1, 2, 4)


@dataclass(frozen=True)
class Turn:
    token_ids: list[int]
    text: str
    truncated: bool
    cached_tokens: int = 0
    """How much of its context the engine found in its prefix cache."""


class Stopwatch:
    """The time during which at least one block was running."""

    def __init__(self) -> None:
        self._running, self._since, self._seconds = 0, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return self._seconds + (time.perf_counter() - self._since if self._running else 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._seconds, self._since, self._running = self.seconds, time.perf_counter(), self._running + 1
        try:
            yield
        finally:
            self._seconds, self._since, self._running = self.seconds, time.perf_counter(), self._running - 1


class Policy:
    model: ModelInfo
    version: int
    """The training steps behind the weights that the engine holds."""

    def __init__(self, engine: Part[Engine] | None, model: ModelInfo, timeout: float) -> None:
        self.model = model
        self.version = 0
        self._engine, self._timeout = engine, timeout
        self.busy = Stopwatch()
        self._running = asyncio.Event()
        self._running.set()
        self._switching, self._pauses = asyncio.Lock(), 0
        self._deadline = QueueDeadline(timeout, "any answer to a generation request", _FLAG)

    async def generate(
        self,
        episode: Episode,
        *,
        max_tokens: int | None = None,
        stop: tuple[str, ...] | None = None,
        last: bool = False,
    ) -> Turn:
        """Sample the episode's next turn and append it. A weight update on the way loses no token.

        `last` says that no turn will follow, which spares the engine's prefix cache.
        """
        segment = episode.segments[-1]
        start = len(segment.response_ids)
        room = self.model.context_length - len(segment.prompt_ids) - start
        budget = min(
            room, episode.sampling.max_tokens - episode.sampled_tokens, room if max_tokens is None else max_tokens
        )
        sampling = episode.sampling if stop is None else dataclasses.replace(episode.sampling, stop=stop)
        seed = derive_seed(episode.seed, len(episode.segments))
        self._check_tokens(segment.prompt_ids, segment.response_ids)
        finish, cached_tokens, fruitless = "interrupted", 0, 0
        with self.queueing():
            while finish == "interrupted" and (done := len(segment.response_ids) - start) < budget:
                while not self._running.is_set():
                    await self._running.wait()
                version, pauses = self.version, self._pauses
                remaining = dataclasses.replace(sampling, max_tokens=budget - done)
                context = segment.prompt_ids + segment.response_ids
                reply = await self._ask(GenerationRequest(context, remaining, seed, done, last, episode.group))
                segment.extend(
                    reply.token_ids, reply.logprobs, reply.versions or [version] * len(reply.token_ids), True
                )
                finish, cached_tokens = reply.finish, cached_tokens if done else reply.cached_tokens
                fruitless = 0 if reply.token_ids or finish != "interrupted" or pauses != self._pauses else fruitless + 1
                if fruitless:
                    await self._back_off(fruitless)
        token_ids = segment.response_ids[start:]
        turn = Turn(token_ids, self.model.decode(token_ids), finish != "stop", cached_tokens)
        episode.last_turn = turn.text if episode.response or episode.last_turn is not None else None
        episode.response += turn.text
        episode.status = "truncated" if turn.truncated else "completed"
        return turn

    def observe(self, episode: Episode, token_ids: list[int]) -> None:
        """Append tokens that the model reads but did not sample, as far as the context has room."""
        segment = episode.segments[-1]
        room = max(0, self.model.context_length - len(segment.prompt_ids) - len(segment.response_ids))
        token_ids = token_ids[:room]
        self._check_tokens(segment.prompt_ids, token_ids)
        segment.extend(token_ids, [0.0] * len(token_ids), [self.version] * len(token_ids), trained=False)
        episode.last_turn = episode.answer
        episode.response += self.model.decode(token_ids)

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Time in this block does not count towards --rollout-episode-timeout, so give the wait its own deadline."""
        clock, loop = episode_clock.get(), asyncio.get_running_loop()
        if clock is None or clock.expired() or (due := clock.when()) is None:
            yield
            return
        left = due - loop.time()
        clock.reschedule(None)
        try:
            yield
        finally:
            clock.reschedule(loop.time() + left)

    def _check_tokens(self, prompt_ids: list[int], later_ids: list[int]) -> None:
        if not prompt_ids:
            raise ValueError("the segment's prompt has no tokens")
        token_ids = prompt_ids + later_ids
        if not 0 <= min(token_ids) <= max(token_ids) < self.model.vocab_size:
            raise ValueError(f"a token id lies outside the vocabulary of {self.model.vocab_size}")

    async def _ask(self, request: GenerationRequest) -> Generation:
        if self._engine is None:
            raise MilesError("An episode asked to generate, but --debug-train-only starts no engine.")
        with self._engine.blame(), self.busy.running():
            async with self._deadline.call():
                reply = await self._engine.value.generate(request)
            if len(reply.logprobs) != len(reply.token_ids) or not all(map(math.isfinite, reply.logprobs)):
                raise MilesError("its reply lacks a finite log-prob for each token. Have the weights diverged?")
        return reply

    async def _back_off(self, tries: int) -> None:
        assert self._engine is not None
        if tries > len(_RETRY_SECONDS):
            with self._engine.blame():
                raise MilesError(f"it answered `interrupted` with no token {tries} times in a row, without a pause.")
        await asyncio.sleep(_RETRY_SECONDS[tries - 1])

    async def hold(self) -> None:
        """Stop generating until the next publish. Episodes that are running then go on where they were."""
        async with self._switching:
            await self._pause()

    async def _pause(self) -> None:
        if self._running.is_set():
            self._running.clear()
            self._pauses += 1
            await self.tell_engine("pause")

    @property
    def is_held(self) -> bool:
        return not self._running.is_set()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """For the loop, around a weight update. After an error it stays paused, as the weights may be mixed."""
        async with self._switching:
            await self._pause()
            yield
            await self.tell_engine("resume", self.version)
            self._running.set()

    async def tell_engine(self, method: str, *arguments: Any) -> Any:
        """For the core."""
        if self._engine is None:
            return None
        with self._engine.blame():
            async with deadline(self._timeout, f"it to {method}", _FLAG):
                return await getattr(self._engine.value, method)(*arguments)
