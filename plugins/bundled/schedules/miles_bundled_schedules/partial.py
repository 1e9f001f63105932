"""The schedule of --partial-rollout: a step does not wait for its slowest groups, which go on in the next."""

import asyncio
from dataclasses import dataclass

from miles_bundled_schedules.synchronous import SyncSettings
from miles_core import Group, MilesError, Refusal, Rollouts, RunContext, describe_rewards, setting


@dataclass(frozen=True)
class PartialSettings:
    """The schedule `partial`: as `sync`, but a step trains on the first groups to finish, and interrupts the rest."""

    enabled: bool = setting(False, "Carry unfinished episodes into the next step. A round then defaults to twice the batch.", flag="--partial-rollout")


class PartialSchedule:
    def __init__(self, settings: PartialSettings, context: RunContext) -> None:
        rollout, sync = context.config.rollout, context.config.section(SyncSettings)
        self._batch_size, self._max_staleness = rollout.batch_size, rollout.max_staleness
        self._round_size, self._max_refills = sync.over_sampling or 2 * rollout.batch_size, sync.max_refills
        self._playing: dict[asyncio.Task[None], Group] = {}
        self._accepted: list[Group] = []

    async def collect(self, rollouts: Rollouts, step: int) -> list[Group]:
        refused: list[Group] = []
        await self._judge(rollouts, refused)
        self._fill(rollouts)
        while True:
            await self._judge(rollouts, refused)
            short = len(self._accepted) + len(self._playing) < self._batch_size
            if short and self._fill(rollouts) and len(refused) >= (1 + self._max_refills) * self._round_size:
                raise MilesError(
                    f"step {step} has {len(self._accepted)} of {self._batch_size} groups after "
                    f"{self._max_refills} refills (--max-refills). {describe_rewards(refused)}"
                )
            if len(self._accepted) >= self._batch_size or not self._playing:
                break
            await asyncio.wait(self._playing, return_when=asyncio.FIRST_COMPLETED)
        await rollouts.policy.hold()
        self._accepted.sort(key=lambda group: (-group.staleness(rollouts.version), group.id))
        batch, self._accepted = self._accepted[: self._batch_size], self._accepted[self._batch_size :]
        return batch

    async def _judge(self, rollouts: Rollouts, refused: list[Group]) -> None:
        for task in [task for task in self._playing if task.done()]:
            group = self._playing.pop(task)
            task.result()
            (self._accepted if await rollouts.accept(group) else refused).append(group)
        for group in [group for group in self._accepted if group.staleness(rollouts.version) > self._max_staleness]:
            self._accepted.remove(group)
            rollouts.refuse(group, Refusal("stale", retry=True))

    def _fill(self, rollouts: Rollouts) -> bool:
        """Say whether there was a prompt to start."""
        before = len(self._playing)
        while len(self._playing) + len(self._accepted) < self._round_size and (group := rollouts.draw()):
            self._playing[asyncio.create_task(rollouts.play([group]))] = group
        return len(self._playing) > before

    async def close(self) -> None:
        for task in self._playing:
            task.cancel()
        await asyncio.gather(*self._playing, return_exceptions=True)
