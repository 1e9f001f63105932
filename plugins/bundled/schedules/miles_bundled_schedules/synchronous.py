"""The synchronous schedule, and the episode of one turn."""

from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from miles_core import Episode, Group, InputError, MilesError, Policy, Rollouts, RunContext, describe_rewards, setting


async def single_turn(episode: Episode, policy: Policy) -> None:
    """Sample one response to the prompt."""
    await policy.generate(episode, last=True)


@dataclass(frozen=True)
class SyncSettings:
    """The schedule `sync`: each step samples from the current weights, in rounds, until its batch is full."""

    section: ClassVar[str] = "sync"
    over_sampling: int | None = setting(
        None,
        "Groups per round. Those beyond the batch are played again later. Unset: --rollout-batch-size.",
        flag="--over-sampling-batch-size",
        minimum=1,
    )
    max_refills: int = setting(
        20, "Further rounds that a step may take before the run fails.", flag="--max-refills", minimum=0
    )


class SyncSchedule:
    """Rounds are played whole and judged in the order drawn, so a batch never depends on what finished first."""

    def __init__(self, settings: SyncSettings, context: RunContext) -> None:
        self._batch_size, self._max_refills = context.config.rollout.batch_size, settings.max_refills
        self._round_size = settings.over_sampling or self._batch_size

    async def collect(self, rollouts: Rollouts, step: int) -> list[Group]:
        accepted: list[Group] = []
        refused: list[Group] = []
        for _ in range(1 + self._max_refills):
            groups = list(islice(iter(rollouts.draw, None), self._round_size))
            await rollouts.play(groups)
            for group in groups:
                (accepted if await rollouts.accept(group) else refused).append(group)
            if not groups or len(accepted) >= self._batch_size:
                break
        else:
            # A last, short batch is not a failure.
            if rollouts.draw() is not None:
                raise MilesError(
                    f"step {step} has {len(accepted)} of {self._batch_size} groups after {self._max_refills} refills "
                    f"(--max-refills). Refused: {dict(rollouts.metrics)}. {describe_rewards(refused)}"
                ) from refused[-1].failure
        for group in accepted[self._batch_size :]:
            rollouts.put_back(group)
        return accepted[: self._batch_size]


def check_sync(settings: SyncSettings, batch_size: int) -> None:
    if settings.over_sampling is not None and settings.over_sampling < batch_size:
        raise InputError(
            f"--over-sampling-batch-size {settings.over_sampling} is below --rollout-batch-size {batch_size}."
        )
