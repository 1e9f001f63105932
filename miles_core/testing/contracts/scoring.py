"""The contracts of rewards and filters."""

import copy
import math
from typing import Any

from miles_core.driver.context import Context
from miles_core.plugins.parts import in_order
from miles_core.runtime.user_code import awaited
from miles_core.specs.capabilities import implements
from miles_core.specs.rollout import GroupReward
from miles_core.testing.builders import make_episode, make_group, make_prompt
from miles_core.testing.contracts.base import CalledContract, check
from miles_core.types.episodes import Episode, Group, Prompt, Refusal

_RESPONSES = ("4", r"It is \boxed{4}.", "", " \n", "No idea.", "\u56db \U0001f600 \x00", "}{ %s \\ '\" <a", "9 " * 2000)


def _as_sampled(episodes: list[Episode]) -> Any:
    return copy.deepcopy([(e.prompt, e.segments, e.response, e.status, e.reward) for e in episodes])


class RewardContract(CalledContract):
    slot = "reward"
    prompt: Prompt = make_prompt()
    """Give one with the label and metadata that the reward reads."""

    def completed(self, episode: Episode) -> Episode:
        """Override it to add what the reward reads of another kind of episode, such as an image."""
        return episode

    def _episodes(self) -> list[Episode]:
        cases = [*((response, False) for response in _RESPONSES), ("So the answer is \\boxed{", True)]
        episodes = (make_episode(r, prompt=self.prompt, truncated=cut, index=i) for i, (r, cut) in enumerate(cases))
        return list(map(self.completed, episodes))

    async def _score(self, part: Any, episodes: list[Episode]) -> list[Any]:
        if implements(part, GroupReward):
            return in_order(await awaited(part.score_group(tuple(episodes))), len(episodes))
        return [await awaited(part(episode)) for episode in episodes]

    async def _call(self, part: Any, context: Context, turn: int) -> Any:
        return await self._score(part, self._episodes()[turn : turn + 2])

    @check
    async def test_gives_a_verdict_on_any_response(self) -> None:
        """Empty, cut-off, very long or garbled text gets a finite number, or a model could escape a penalty by it."""
        async with self._opened() as (part, context):
            context.rewards.check_prompt(self.prompt, "The suite's `prompt`")
            # A group is down to one episode when the others have failed.
            episodes, alone = self._episodes(), self._episodes()[:1]
            rewards = await self._score(part, episodes) + await self._score(part, alone)
        for episode, reward in zip(episodes + alone, rewards, strict=True):
            assert hasattr(reward, "__float__") and math.isfinite(reward), (
                f"It gave {reward!r} for {episode.response!r:.60}. A bad response needs a low reward: an episode "
                "without a verdict is left out of training."
            )

    @check
    async def test_leaves_the_episode_as_it_is(self) -> None:
        """It changes nothing but the episode's metadata."""
        async with self._opened() as (part, _):
            before = _as_sampled(episodes := self._episodes())
            await self._score(part, episodes)
        assert _as_sampled(episodes) == before, "It changed an episode, or the prompt that its group shares."


class FilterContract(CalledContract):
    slot = "filter"
    prompt: Prompt = make_prompt()
    """Give one with the label and metadata that the filter reads."""

    def _groups(self) -> list[Group]:
        rewards: list[list[float | None]] = [[1, 0, 0, 1], [0.9] * 7, [0, 0], [0.5], [None, -3, 2.5], [None, 1]]
        return [make_group(each, prompt=self.prompt, id=id) for id, each in enumerate(rewards)]

    async def _call(self, part: Any, context: Context, turn: int) -> Any:
        return await awaited(part(self._groups()[turn]))

    @check
    async def test_judges_any_scored_group(self) -> None:
        """Equal rewards, a single episode, or episodes without a verdict get None or a `Refusal` with a reason."""
        async with self._opened() as (part, context):
            for verdict in await self._results(part, context, range(len(self._groups()))):
                assert verdict is None or (isinstance(verdict, Refusal) and verdict.reason), (
                    f"It returned {verdict!r}. Return None to keep a group, or a Refusal with a reason."
                )

    @check
    async def test_leaves_the_group_as_it_is(self) -> None:
        """It removes no episode and changes no reward."""
        async with self._opened() as (part, _):
            for group in self._groups():
                before = _as_sampled(group.episodes)
                await awaited(part(group))
                assert _as_sampled(group.episodes) == before, "It changed the group that it was to judge."
