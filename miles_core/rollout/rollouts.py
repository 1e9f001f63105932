"""What a schedule works with: drawing groups, playing them, and settling them with the ledger."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from loguru import logger

from miles_core.deadlines import deadline, gather_or_cancel
from miles_core.errors import InputError, MilesError, PluginError, describe
from miles_core.plugins.parts import Part
from miles_core.rollout.episodes import Episode, Group, Prompt, Refusal, Sampling, derive_seed
from miles_core.rollout.ledger import FailureRuns, Ledger
from miles_core.rollout.policy import Policy, Stopwatch, episode_clock
from miles_core.rollout.protocols import EpisodeFunction, Filter, Source
from miles_core.rollout.rewards import Rewards
from miles_core.rollout.verdicts import ends_the_run, score_forfeits
from miles_core.run.context import RunContext
from miles_core.user_code import call_unblocked


class Player:
    """Plays and scores groups. Evaluators use it as it is; training goes through `Rollouts`."""

    policy: Policy
    sampling: Sampling
    """The training run's."""

    def __init__(self, policy: Policy, episode: Part[EpisodeFunction], rewards: Rewards, context: RunContext) -> None:
        self.policy, self._scoring, self._has_graded = policy, Stopwatch(), False
        self._episode, self._rewards, self._settings = episode, rewards, context.config.rollout
        settings = self._settings
        if unknown := [token for token in settings.stop_token_ids if token >= policy.model.vocab_size]:
            raise InputError(f"--rollout-stop-token-ids {unknown[0]} is outside the model's vocabulary.")
        endings = policy.model.eos_token_ids + settings.stop_token_ids
        self.sampling = Sampling(
            settings.max_response_len, settings.temperature, settings.top_p, settings.top_k, settings.stop, endings
        )

    async def play(self, groups: Iterable[Group], on_episode_end: Callable[[Episode], None] | None = None) -> None:
        """Play and score the groups side by side. An episode that fails is marked, and the rest go on."""

        async def play_episode(episode: Episode, group: Group) -> None:
            await self._play_episode(episode, group)
            if on_episode_end is not None:
                on_episode_end(episode)

        async def play_group(group: Group) -> None:
            await gather_or_cancel(play_episode(episode, group) for episode in group.episodes)
            with self._scoring.running():
                await self._rewards.score(group)
            self._has_graded |= group.is_graded

        await gather_or_cancel(map(play_group, groups))

    async def _play_episode(self, episode: Episode, group: Group) -> None:
        seconds, temperature = self._settings.episode_timeout, episode.sampling.temperature
        try:
            async with deadline(seconds, "the episode to end", "--rollout-episode-timeout") as clock:
                episode_clock.set(clock)
                await call_unblocked(self._episode.value, episode, self.policy, seconds=seconds)
            if episode.status == "pending":
                episode.fail(f"{self._episode.label} ended without generating, or setting the episode's status.")
        except (Exception, SystemExit) as error:
            if ends_the_run(error):
                with self._episode.blame():
                    raise
            if episode.sampled_tokens:
                episode.segments = [segment for segment in episode.segments if any(segment.loss_mask)]
                self._rewards.note_error(self._episode.label, group, episode, error)
            else:
                # The policy has said nothing yet, so it cannot be the cause.
                group.failure = error
                episode.fail(f"{self._episode.label} failed: {describe(error)}")
        if episode.sampling.temperature != temperature:
            with self._episode.blame():
                raise MilesError("it changed the temperature, but the trainer computes log-probs at the run's.")


class Rollouts:
    """Each drawn group must be returned from `collect`, or be given to `refuse` or `put_back`."""

    policy: Policy
    metrics: defaultdict[str, float]
    """Numbers to log with this step. A schedule may add its own."""
    version: int = 0
    """Of the weights that the step being collected will train. Staleness counts from it."""
    evaluating: bool = False
    """An evaluation has the engine, so a schedule that runs ahead should start nothing new."""

    def __init__(
        self, player: Player, source: Part[Source] | None, filters: list[Part[Filter]], context: RunContext
    ) -> None:
        self.policy = player.policy
        self.ledger, self.scoring = Ledger(), player._scoring
        self.metrics = defaultdict(int)
        self.dropped: list[dict[str, Any]] = []
        self._player, self._source, self._filters, self._config = player, source, filters, context.config
        self._failures = FailureRuns()
        self._accepted: set[int] = set()
        self._adopted: set[int] = set()

    def draw(self) -> Group | None:
        """A group to play: of a prompt that was put back, or else of a new one. None when there are no more."""
        ticket = self.ledger.reclaim()
        if ticket is None and self._source is not None:
            with self._source.blame():
                prompt = self._source.value.draw()
                if not isinstance(prompt, Prompt | None):
                    raise TypeError(f"draw returned {prompt!r:.200}, not a Prompt")
            ticket = None if prompt is None else self.ledger.open(prompt)
        if ticket is None:
            return None
        self._failures.drawn(ticket.id)
        seed = derive_seed(self._config.run.seed, self._config.rollout.seed, ticket.id, ticket.attempt)
        return Group.start(ticket.id, ticket.prompt, self._config.rollout.n_samples, self._player.sampling, seed)

    def adopt(self, group: Group) -> Group:
        """Enter a group that was played elsewhere into the ledger, under a new id."""
        id = self.ledger.open(group.prompt).id
        self._accepted.add(id)
        self._adopted.add(id)
        return Group(id, group.prompt, [dataclasses.replace(episode, group=id) for episode in group.episodes])

    async def play(self, groups: Iterable[Group], on_episode_end: Callable[[Episode], None] | None = None) -> None:
        """Play and score the groups side by side. The callback comes before an episode is scored."""
        await self._player.play(groups, on_episode_end)

    async def accept(self, group: Group) -> bool:
        """Whether a played group may be trained on. If not, it has been settled: failed, filtered or put back."""
        failed = [episode for episode in group.episodes if episode.reward is None]
        self.metrics["rollout/failed_episodes"] += len(failed)
        if failed:
            logger.warning(
                "Row {}: no verdict on {} of {} episodes. {}",
                group.prompt.row,
                len(failed),
                len(group.episodes),
                failed[-1].error,
            )
        self.metrics["rollout/forfeited_episodes"] += sum(episode.forfeited for episode in group.episodes)
        if group.is_graded:
            self._failures.passed(group.id)
        elif not self._keeps_ungraded(group):
            return False
        seconds = self._config.reward.timeout
        for part in self._filters:
            with part.blame():
                async with deadline(seconds, "its verdict", "--reward-timeout"):
                    refusal = await call_unblocked(part.value, group, seconds=seconds)
                if not isinstance(refusal, Refusal | None):
                    raise TypeError(f"it returned {refusal!r:.200}. Return None to keep the group, or a Refusal.")
            if refusal is not None:
                self.refuse(group, refusal)
                return False
        self._accepted.add(group.id)
        return True

    def refuse(self, group: Group, refusal: Refusal) -> None:
        self._accepted.discard(group.id)
        self.metrics[f"rollout/dynamic_filter/{'retry' if refusal.retry else 'drop'}_{refusal.reason}"] += 1
        if refusal.retry:
            self.put_back(group)
        else:
            self.ledger.close(group.id, "filtered")
            self._note(group, "filtered", refusal.reason)

    def put_back(self, group: Group) -> None:
        """Keep the prompt pending. It is drawn again before any new one."""
        self._accepted.discard(group.id)
        self.ledger.put_back(group.id)

    def _keeps_ungraded(self, group: Group) -> bool:
        """Whether a group that only failed or raised is trained on, as wrong answers. Too many in a row end the run."""
        reason = next((episode.error for episode in reversed(group.episodes) if episode.error), "no verdict")
        # Until the reward has graded something, its errors are more likely its own than the policy's.
        is_kept = bool(group.scored and (self._player._has_graded or self.ledger.counts()["trained"]))
        if not is_kept:
            self.ledger.close(group.id, "failed")
            self._note(group, "failed", reason)
        if (in_a_row := self._failures.failed(group.id)) >= self._config.rollout.max_failed_groups:
            raise PluginError(
                f"In {in_a_row} groups in a row, every episode raised or got no verdict "
                f"(--rollout-max-failed-groups). The last was of row {group.prompt.row}. {reason}"
            ) from group.failure
        return is_kept

    def _note(self, group: Group, outcome: str, reason: str) -> None:
        self.dropped.append({"row": group.prompt.row, "group": group.id, "outcome": outcome, "reason": reason})

    def hand_over(self, groups: list[Group]) -> None:
        """For the loop: mark what a schedule collected as trained."""
        for group in groups:
            self.ledger.close(group.id, "trained")
            if group.id not in self._accepted or not group.scored:
                raise MilesError(f"it returned group {group.id}, which `accept` did not pass.")
            self._accepted.remove(group.id)
            limit = self._config.rollout.max_staleness
            if group.staleness(self.version) > limit and group.id not in self._adopted:
                raise MilesError(
                    f"it returned group {group.id}, which is {group.staleness(self.version)} steps stale. "
                    f"--max-weight-staleness is {limit}."
                )
            if group.id not in self._adopted and all(episode.forfeited for episode in group.scored):
                # Its 0 would be a gain where other groups' wrong answers get less.
                score_forfeits(group.episodes, among=(episode for other in groups for episode in other.scored))
            self._adopted.discard(group.id)
        if not groups and (pending := self.ledger.counts()["pending"]):
            raise MilesError(f"it ended the run with {pending} prompts neither trained, filtered nor failed.")
