"""Saying what was measured, and where engine and trainer part."""

from loguru import logger

from miles_core import Event, Gap, MilesError, StepFinished

_GAPS = ("train/train_rollout_logprob_max_diff", "weights/probe_logprob_max_diff")


class GapReport:
    """It speaks at the first measurement, and whenever the gap has doubled."""

    def __init__(self) -> None:
        self._said: float | None = None

    def __call__(self, event: Event) -> None:
        if not isinstance(event, StepFinished) or not (gaps := [event.metrics[n] for n in _GAPS if n in event.metrics]):
            return
        if self._said is not None and max(gaps) <= 2 * self._said:
            return
        self._said = max(gaps)
        if self._said:
            logger.warning("Step {} is not exactly on-policy: the log-prob gap is {:.2g}.", event.step, self._said)
        else:
            logger.info("On step {}, engine and trainer agree bit for bit.", event.step)


def describe_token(gap: Gap, text: str) -> str:
    sequence, place = gap.sequence, gap.place
    return (
        f"engine and trainer differ on {gap.count} tokens. The first is token {place} of the response in group "
        f"{sequence.group}, episode {sequence.episode[1]}: id {sequence.response_ids[place]}, {text!r}, sampled at "
        f"{float(sequence.rollout_logprobs[place]):.9g} and trained at {gap.trainer_logprob:.9g}."
    )


async def describe_layer(gap: Gap) -> str:
    try:
        engine, trainer = await gap.traces()
    except MilesError as error:
        return f"The layers could not be compared: {error}"
    for name, digests in engine.items():
        for position, (sampled, trained) in enumerate(zip(digests, trainer[name], strict=True)):
            if sampled != trained:
                return f"They first differ in the output of {name}, at position {position} of prompt and response."
    return (
        "On that sequence alone all layers agree, so the cause is the head, the rest of the batch, "
        "or an episode that changed its tokens."
    )
