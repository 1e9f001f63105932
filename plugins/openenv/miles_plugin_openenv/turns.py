"""The episode `openenv`: the model and an environment take turns."""

from miles_bundled_chat import Chat, ChatEnded, Chats, Message, TakesNoImages, add_for_the_user, opening_of
from miles_bundled_vision import ImageError

from miles_core import Episode, InputError, Policy, RunContext
from miles_plugin_openenv.actions import actions_for
from miles_plugin_openenv.clock import Clock
from miles_plugin_openenv.environments import Environments
from miles_plugin_openenv.errors import CapHit, Forfeit, InvalidAction
from miles_plugin_openenv.report import Report
from miles_plugin_openenv.session import Session
from miles_plugin_openenv.settings import EnvironmentSettings
from miles_plugin_openenv.verdicts import Verdicts


class EnvironmentEpisodes:
    def __init__(self, settings: EnvironmentSettings, context: RunContext) -> None:
        self._actions, self._report = actions_for(settings), Report()
        self._environments = Environments(context, self._report, self._actions.check_step)
        self._chats, self._verdicts = Chats(context), Verdicts(context.config)
        if settings.actions == "tools":
            self._chats.check_calls()
        self._seconds = context.config.rollout.episode_timeout

    async def __call__(self, episode: Episode, policy: Policy) -> None:
        self._actions.check_row(episode)
        clock = Clock(policy, self._seconds)
        chat = self._chats.start(episode, clock.policy)
        with self._report.counting_failures(episode):
            async with self._environments.session(episode, clock.policy) as session:
                with self._verdicts.keeping_losses(episode, session):
                    ending = await self._play(episode, chat, session, clock)
        if isinstance(session.fault, CapHit):
            episode.status = "truncated"
        episode.metadata["ending"] = ending
        self._report.add_episode(ending, chat.turns)

    async def _play(self, episode: Episode, chat: Chat, session: Session, clock: Clock) -> str:
        """Play and score the episode, and return why it ended."""
        try:
            async with clock.capped(episode, session):
                ending = await self._converse(chat, opening_of(episode), session)
                if not session.done:
                    await self._actions.finish(session)
        except Forfeit as forfeit:
            session.fault, ending = forfeit, forfeit.ending
        except ImageError as error:
            session.fail_by_observation(f"the environment gave an image that {error}")
        except TakesNoImages as error:
            raise InputError(f"{error} To show the environment as text, give --openenv-observation-path.") from None
        self._verdicts.give(episode, session, chat.turns if ending == "turns" else None)
        return ending

    async def _converse(self, chat: Chat, messages: list[Message], session: Session) -> str:
        """Play turns until the conversation ends, and return why it did."""
        tools = await self._actions.tools(session) or None
        if opening := self._actions.opening(session):
            add_for_the_user(messages, chat.images.stored(opening))
        while not session.done:
            try:
                reply = await chat.reply(messages, tools)
            except ChatEnded as end:
                return end.cap
            if reply.truncated:
                # Half a command is not what the model meant.
                return "cut_off"
            try:
                if (answers := await self._actions.act(session, reply)) is None:
                    return "by_agent"
            except InvalidAction as error:
                self._report.add_invalid_action(error)
                answers = [{"role": "user", "content": str(error)}]
            messages += [reply.message, *(own | {"content": chat.images.stored(own["content"])} for own in answers)]
            chat.record(messages)
        return "by_environment"

    def step_metrics(self) -> dict[str, float]:
        return self._report.take(self._environments.pool.counts)

    async def close(self) -> None:
        await self._environments.pool.close()
