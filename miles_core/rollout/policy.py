"""The handle through which episodes sample. It adds turns of tokens to what the sampler does."""

import dataclasses
from collections.abc import Collection, Iterable

from miles_core.plugins.parts import Part
from miles_core.rollout.sampler import Sampler
from miles_core.specs.context import RunContext
from miles_core.specs.rollout import Engine, Policy, Turn
from miles_core.specs.text import ModelInfo
from miles_core.types.attachments import Attachment
from miles_core.types.episodes import Episode, GenerationRequest, Sampling, derive_seed
from miles_core.types.errors import MilesError


class PolicyHandle(Sampler, Policy):
    def __init__(self, engine: Part[Engine] | None, context: RunContext, records: Collection[str] = ()) -> None:
        super().__init__(engine, context.config.rollout.engine_timeout, records)
        self._context = context

    @property
    def model(self) -> ModelInfo:
        return self._context.model

    async def generate(
        self,
        episode: Episode,
        *,
        max_tokens: int | None = None,
        stop: tuple[str, ...] | None = None,
        last: bool = False,
    ) -> Turn:
        segment = episode.segments[-1]
        start, room = len(segment.response_ids), self.model.context_length - segment.length
        budget = min(
            room, episode.sampling.max_tokens - episode.sampled_tokens, room if max_tokens is None else max_tokens
        )
        sampling = episode.sampling if stop is None else dataclasses.replace(episode.sampling, stop=stop)
        self._check_tokens(segment.prompt_ids, segment.response_ids)
        if self.engine_part is not None:
            self.engine_part.check_attachments(segment.attachments)
        finish, cached_tokens = "interrupted", 0
        with self.queueing():
            while finish == "interrupted" and (done := len(segment.response_ids) - start) < budget:
                left = budget - done
                remaining = sampling if sampling.max_tokens == left else dataclasses.replace(sampling, max_tokens=left)
                reply = await self.sample(self._request(episode, remaining, done, last))
                assert self.engine_part is not None
                with self.engine_part.blame():
                    if len(reply.token_ids) != len(reply.logprobs):
                        raise MilesError("its reply has log-probs, but no tokens.")
                    segment.append(reply)
                finish, cached_tokens = reply.finish, cached_tokens if done else reply.cached_tokens
        token_ids = segment.response_ids[start:]
        turn = Turn(token_ids, self.model.decode(token_ids), finish != "stop", cached_tokens)
        episode.last_turn = turn.text if episode.response or episode.last_turn is not None else None
        episode.response += turn.text
        episode.status = "truncated" if turn.truncated else "completed"
        return turn

    def _request(self, episode: Episode, sampling: Sampling, resumed: int, last: bool) -> GenerationRequest:
        segment, seed = episode.segments[-1], derive_seed(episode.seed, len(episode.segments))
        token_ids, attachments = segment.prompt_ids + segment.response_ids, tuple(segment.attachments)
        records = {name: segment.recorded_up_to(name) for name in self.records}
        return GenerationRequest(token_ids, sampling, seed, resumed, last, episode.group, attachments, records)

    def observe(self, episode: Episode, token_ids: list[int], attachments: Iterable[Attachment] = ()) -> None:
        segment, attachments = episode.segments[-1], list(attachments)
        if any(own.stop > len(token_ids) for own in attachments):
            raise ValueError(f"an attachment ends after the {len(token_ids)} tokens that it came with")
        token_ids = token_ids[: max(0, self.model.context_length - segment.length)]
        self._check_tokens(segment.prompt_ids, token_ids)
        # One that is cut off is left out. The context is then full, so nothing is sampled after its tokens.
        segment.attachments += [own.shifted(segment.length) for own in attachments if own.stop <= len(token_ids)]
        segment.extend(token_ids, [0.0] * len(token_ids), [self.version] * len(token_ids), trained=False)
        episode.last_turn = episode.answer
        attached = {place for own in attachments for place in range(own.start, own.stop)}
        episode.response += self.model.decode([own for place, own in enumerate(token_ids) if place not in attached])

    def _check_tokens(self, prompt_ids: list[int], later_ids: list[int]) -> None:
        if not prompt_ids:
            raise ValueError("the segment's prompt has no tokens")
        token_ids = prompt_ids + later_ids
        if not 0 <= min(token_ids) <= max(token_ids) < self.model.vocab_size:
            raise ValueError(f"a token id lies outside the vocabulary of {self.model.vocab_size}")
