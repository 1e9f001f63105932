"""Asking engine and trainer about the same tokens, outside the training data."""

import dataclasses

from miles_core.plugins.parts import Part
from miles_core.rollout.policy import PolicyHandle
from miles_core.specs.capabilities import ProbingModel, TracingEngine, implements
from miles_core.specs.model import ModelKind
from miles_core.specs.text import ModelInfo
from miles_core.specs.trainer import Trace
from miles_core.training.controller import TrainerController
from miles_core.types.episodes import Episode, Group, Prompt, Sampling, Segment
from miles_core.types.sequences import TrainingSequence
from miles_core.weights.publisher import Publisher

# Nonsense, since a token that a model is sure of has a log-prob of 0 under any weights.
_TEXT, _SAMPLED_TOKENS = "zq 84 kv, the", 3


def _episode(token_ids: list[int], sampling: Sampling) -> Episode:
    (episode,) = Group.start(0, Prompt(0, _TEXT, token_ids), 1, sampling, seed=0).episodes
    episode.reward = 0
    return episode


def fixed_sequence(model: ModelInfo) -> TrainingSequence:
    """Return a short text with which to check weights that have been trained on nothing in this process."""
    first, *rest = model.encode_prompt(_TEXT)[: model.context_length]
    segment = Segment([first], rest, [0.0] * len(rest), [1] * len(rest), [-1] * len(rest))
    return TrainingSequence(_episode([first], Sampling(len(rest))), segment)


class Probe:
    def __init__(
        self,
        controller: TrainerController,
        policy: PolicyHandle,
        publisher: Publisher,
        sampling: Sampling,
        kind: Part[ModelKind],
    ) -> None:
        self._controller, self._policy, self._publisher, self._kind = controller, policy, publisher, kind
        # Untruncated, since a token that is kept alone has a log-prob of 0 under any weights.
        self._sampling = dataclasses.replace(
            sampling, max_tokens=_SAMPLED_TOKENS, top_p=1.0, top_k=-1, stop=(), stop_token_ids=()
        )

    async def gap(self) -> dict[str, float]:
        """Compare the two on fresh tokens, for runs whose own tokens are stale. It needs equal versions."""
        if not self._publisher.is_current:
            return {}
        sequence, controller = await self._publisher.republishing(self._sample()), self._controller
        (logprobs,) = await controller.score([sequence])
        if controller.exactness:
            await controller.exactness.check([sequence], [logprobs], [sequence.mask])
        return {"weights/probe_logprob_max_diff": (logprobs - sequence.rollout_logprobs).abs().max().item()}

    async def _sample(self) -> TrainingSequence:
        if implements(kind := self._kind.value, ProbingModel):
            with self._kind.blame():
                return TrainingSequence(_episode([], self._sampling), await kind.sample_probe(self._policy))
        model = self._policy.model
        episode = _episode(model.encode_prompt(_TEXT)[: model.context_length - 1], self._sampling)
        await self._policy.generate(episode, last=True)
        return TrainingSequence(episode, episode.segments[0])

    async def traces(self, prompt: list[int], response: list[int]) -> tuple[Trace, Trace]:
        assert self._policy.engine_part is not None
        engine = self._policy.engine_part.require(TracingEngine, "a trace")
        sampled = await self._policy.call("trace a sequence", engine.trace, prompt, response)
        return sampled, await self._controller.trace(prompt + response)
