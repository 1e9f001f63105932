"""Supervised fine-tuning: the rows' own replies take the place of sampled ones."""

from itertools import islice

from miles_core import Attachment, Group, InputError, Rollouts, RunContext, Segment, TokenLoss, TrainingSequence


def sft_loss(sequence: TrainingSequence) -> TokenLoss:
    """Fine-tune on the assistant's turns of --prompt-data, by their negative log-prob."""
    return TokenLoss(-sequence.logprobs, {"nll": -sequence.logprobs})


def _text_ids(segment: Segment) -> list[int]:
    attached = {place for own in segment.attachments for place in range(own.start, own.stop)}
    return [own for place, own in enumerate(segment.response_ids, len(segment.prompt_ids)) if place not in attached]


class DemonstrationSchedule:
    """It leaves the episode and the rewards to evaluations."""

    def __init__(self, settings: None, context: RunContext) -> None:
        self._batch_size, self._model = context.config.rollout.batch_size, context.model

    async def collect(self, rollouts: Rollouts, step: int) -> list[Group]:
        groups = list(islice(iter(rollouts.draw, None), self._batch_size))
        for group in groups:
            (episode,) = group.episodes
            if "segments" not in episode.metadata:
                raise InputError("The schedule demonstrations needs the prompts of the source demonstrations.")
            episode.segments = [
                Segment(prompt_ids, response_ids, [0.0] * len(mask), mask, [-1] * len(mask))
                for prompt_ids, response_ids, mask in episode.metadata.pop("segments")
            ]
            for segment, attachments in zip(episode.segments, episode.metadata.pop("attachments", ()), strict=False):
                segment.attachments = [Attachment(**own) for own in attachments]
            episode.response = self._model.decode([token for own in episode.segments for token in _text_ids(own)])
            episode.status, episode.reward = "completed", 0.0
        return [group for group in groups if await rollouts.accept(group)]
