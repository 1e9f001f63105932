"""The contracts of sources, episodes and schedules."""

import asyncio
import copy
import dataclasses
import itertools
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence, Sized
from contextlib import asynccontextmanager
from typing import Any

from miles_core.driver.assembly import Assembly
from miles_core.driver.context import Context
from miles_core.runtime.seeding import seed_global_generators
from miles_core.testing.bench import ROWS
from miles_core.testing.builders import make_episode, make_prompt
from miles_core.testing.contracts.base import CalledContract, Contract, check
from miles_core.testing.scripted import ScriptedEngine, ScriptedPolicy
from miles_core.types.episodes import Episode, Generation, GenerationRequest, Group, Prompt, Refusal
from miles_core.types.errors import MilesError

_FAILED_ROW, _DROPPED_ROWS, _RETRIED_ROWS = 2, (3, 7), (1, 5, 8, 9)
_MOST_REFUSALS = 2000


class SourceContract(CalledContract):
    slot = "source"

    async def _call(self, part: Any, context: Context, turn: int) -> Any:
        return [part.draw() for _ in range(3)]

    @check
    async def test_gives_prompts_that_a_model_and_a_checkpoint_can_take(self) -> None:
        """Tokens lie in the vocabulary and leave room for a response. Label and metadata survive JSON."""
        async with self._opened() as (part, context):
            prompts = [prompt for _ in range(30) if (prompt := part.draw()) is not None]
            assert prompts, "It gave no prompt."
            assert not isinstance(part, Sized) or len(part) > 0, "Its length, the prompts in an epoch, is 0."
            for prompt in prompts:
                assert isinstance(prompt, Prompt), f"It gave {prompt!r:.80}, not a Prompt."
                tokens, model = prompt.token_ids, context.model
                assert 0 < len(tokens) < model.context_length, f"Row {prompt.row} has {len(tokens)} tokens."
                assert 0 <= min(tokens) <= max(tokens) < model.vocab_size, f"Row {prompt.row} has an unknown token."
                fields = {**dataclasses.asdict(prompt), "attachments": []}
                assert json.loads(json.dumps(fields, default=repr)) == fields, (
                    f"Row {prompt.row} does not survive JSON."
                )


class EpisodeContract(CalledContract):
    slot = "episode"
    prompt: Prompt = make_prompt()
    """Give one with the label and metadata that the episode reads."""
    replies: Sequence[str] = ("About 4, probably.", "ab")
    """The model says these, turn by turn. The last repeats."""

    def _episode(self, max_tokens: int = 64, index: int = 0) -> Episode:
        return make_episode(prompt=copy.deepcopy(self.prompt), max_tokens=max_tokens, index=index)

    async def _call(self, part: Any, context: Context, turn: int) -> Any:
        await part(episode := self._episode(index=turn), ScriptedPolicy(self.replies))
        return episode.segments, episode.status, episode.reward

    @check
    async def test_trains_on_exactly_what_was_sampled(self) -> None:
        """Each trained token has the id, log-prob and context that the engine gave it, whatever the budget."""
        async with self._opened() as (part, _):
            for budget in (64, 5, 1):
                policy, episode = ScriptedPolicy(self.replies), self._episode(budget)
                await part(episode, policy)
                assert episode.status in ("completed", "truncated"), f"It ended as {episode.status}: {episode.error}"
                assert episode.prompt == self.prompt, "It changed the prompt, which its whole group shares."
                assert all(request.sampling.temperature == 1 for request, _ in policy.engine.exchanges), (
                    "It changed the temperature, but the trainer computes log-probs at the run's."
                )
                sampled = {
                    (*request.token_ids, *reply.token_ids[: place + 1]): logprob
                    for request, reply in policy.engine.exchanges
                    for place, logprob in enumerate(reply.logprobs)
                }
                for segment in episode.segments:
                    lists: tuple[Sized, ...] = (
                        segment.response_ids,
                        segment.logprobs,
                        segment.loss_mask,
                        segment.versions,
                    )
                    assert len(set(map(len, lists))) == 1, "A segment's lists differ in length."
                    for place, trained in enumerate(segment.loss_mask):
                        so_far = (*segment.prompt_ids, *segment.response_ids[: place + 1])
                        assert not trained or sampled.get(so_far) == segment.logprobs[place], (
                            f"Token {place} would be trained on, but was not sampled in this context. Add tokens only "
                            "with policy.generate and policy.observe, and never encode a response again."
                        )
                assert budget < 64 or episode.sampled_tokens, "It left no token to train on."
                assert episode.sampled_tokens <= budget, f"It sampled {episode.sampled_tokens} of {budget} tokens."

    async def _outcomes_of(
        self, trouble: Callable[[asyncio.Future[Any]], Awaitable[None]]
    ) -> list[asyncio.Future[Any]]:
        """Play the episode once for each of its requests, with the trouble in that one."""

        async def play(troubled: int | None) -> tuple[asyncio.Future[Any], int]:
            policy, requests = ScriptedPolicy(self.replies), itertools.count()
            answer = policy.engine.generate

            async def generate(request: GenerationRequest) -> Generation:
                if next(requests) == troubled:
                    await trouble(task)
                return await answer(request)

            policy.engine.generate = generate  # type: ignore[method-assign]
            async with self._opened() as (part, _):
                task = asyncio.ensure_future(part(self._episode(), policy))
                await asyncio.wait([task])
            return task, next(requests)

        untroubled, count = await play(None)
        untroubled.result()
        return [(await play(turn))[0] for turn in range(min(count, 4))]

    @check
    async def test_lets_an_engine_failure_through(self) -> None:
        """In any turn, a dead engine must end the run, not become a reward of 0."""

        async def die(task: asyncio.Future[Any]) -> None:
            raise ConnectionError("the engine is gone")

        for task in await self._outcomes_of(die):
            assert isinstance(task.exception(), MilesError), "It hid the engine's failure. Let MilesError through."

    @check
    async def test_can_be_cancelled(self) -> None:
        """In any turn, a deadline or a stop ends it."""

        async def cancel(task: asyncio.Future[Any]) -> None:
            task.cancel()
            await asyncio.Event().wait()

        for task in await self._outcomes_of(cancel):
            assert task.cancelled(), "It went on after being cancelled. Let asyncio.CancelledError through."


def _uneven_reward(episode: Episode) -> float | None:
    return None if episode.prompt.row == _FAILED_ROW else episode.index / 3


def _uneven_filter(group: Group) -> Refusal | None:
    if group.prompt.row in _RETRIED_ROWS and group.episodes[0].seed % 2:
        return Refusal("unlucky", retry=True)
    return Refusal("unwanted") if group.prompt.row in _DROPPED_ROWS else None


class ScheduleContract(Contract):
    slot = "schedule"

    @asynccontextmanager
    async def _started(self, epochs: int | None = 1, filter: Any = _uneven_filter) -> AsyncIterator[Assembly]:
        parts = {"engine": ScriptedEngine(), "reward": _uneven_reward, "filter": filter}
        settings = {"rollout.source": "file", "rollout.episode": "single_turn", "train.steps": 10 * ROWS}
        settings |= {"debug.rollout_only": True}
        async with self._assembled(settings | {"train.epochs": epochs}, **parts) as run:
            await run.start()
            yield run

    async def _steps(self, run: Assembly, first: int, last: int = 10 * ROWS) -> tuple[list[list[int]], list[int]]:
        """Return the rows of each batch, and those that were dropped, as the loop would see them."""
        batches = []
        for step in range(first, last + 1):
            async with run.policy.paused():
                run.policy.version = run.rollouts.version = step - 1
            seed_global_generators(step)
            groups = await run.schedules[0].value.collect(run.rollouts, step)
            run.rollouts.hand_over(groups)
            if not groups:
                break
            batches.append([group.prompt.row for group in groups])
        return batches, [entry["row"] for entry in run.rollouts.dropped]

    def _assert_each_row_once(self, batches: list[list[int]], dropped: list[int]) -> None:
        trained = [row for batch in batches for row in batch]
        assert sorted(trained + dropped) == list(range(ROWS)), (
            f"Each of {ROWS} rows must end once. It trained {trained} and dropped {dropped}."
        )

    @check
    async def test_loses_no_prompt(self) -> None:
        """Among failures, drops and retries, each row of an epoch ends once, in batches no larger than asked for."""
        async with self._started() as run:
            batches, dropped = await self._steps(run, 1)
        self._assert_each_row_once(batches, dropped)
        assert max(map(len, batches), default=0) in range(1, run.config.rollout.batch_size + 1), (
            f"Its batches {batches} do not fit --rollout-batch-size {run.config.rollout.batch_size}."
        )

    @check
    async def test_goes_on_from_its_saved_state(self) -> None:
        """After a resume each row still ends once, and in the same batch if the schedule is `repeatable`."""
        async with self._started() as run:
            early, early_dropped = await self._steps(run, 1, 2)
            providers, ledger = run.parts.state_dict(), run.rollouts.ledger.state_dict()
            unbroken, _ = await self._steps(run, 3)
        async with self._started() as run:
            run.parts.load_state_dict(providers)
            run.rollouts.ledger.load_state_dict(ledger)
            assert run.parts.state_dict() == providers, "load_state_dict did not restore what state_dict gave."
            resumed, dropped = await self._steps(run, 3)
        self._assert_each_row_once(early + resumed, early_dropped + dropped)
        assert resumed == unbroken or not self.repeatable, f"After a resume it trained {resumed}, not {unbroken}."

    @check
    async def test_gives_up_when_every_group_is_refused(self) -> None:
        """It fails after a bounded number of groups, instead of spinning."""
        refused: list[int] = []

        def refuse(group: Group) -> Refusal:
            refused.append(group.id)
            if len(refused) >= _MOST_REFUSALS:
                raise MilesError("enough")
            return Refusal("unwanted")

        async with self._started(None, refuse) as run:
            await asyncio.gather(self._steps(run, 1, 1), return_exceptions=True)
        assert len(refused) < _MOST_REFUSALS, f"It was still drawing after {_MOST_REFUSALS} refusals. Raise MilesError."
