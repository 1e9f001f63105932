"""The reward `remote_rm`: a grader behind HTTP."""

from dataclasses import dataclass
from typing import Any

from miles_bundled_vision import Images, digests_of

from miles_bundled_graders.entries import EntrySettings
from miles_bundled_graders.servers import Server, Unusable, check_address
from miles_core import Episode, InputError, RunContext, setting

RETRY_SECONDS = (0.5, 2.0, 8.0)


@dataclass(frozen=True)
class RemoteSettings:
    """The reward `remote_rm`."""

    url: str | None = setting(
        None, "Where to POST `prompt`, `response`, `answer` and `label` as JSON.", flag="--rm-url"
    )
    token_variable: str | None = setting(
        None, "The environment variable that holds the server's bearer token.", flag="--rm-token-variable"
    )
    concurrency: int = setting(32, "Most requests at once.", minimum=1)

    def check(self) -> None:
        if self.url is None:
            raise InputError("The reward remote_rm needs --rm-url.")
        check_address(self.url, self.token_variable, "--rm")


class RemoteReward:
    def __init__(self, settings: RemoteSettings, context: RunContext) -> None:
        self._entry, self._images = context.config.section(EntrySettings), Images(context)
        self._server = Server(
            settings.url or "",
            settings.token_variable,
            self._verdict,
            concurrency=settings.concurrency,
            seconds=context.config.reward.timeout,
            waits=RETRY_SECONDS,
        )

    async def __call__(self, episode: Episode) -> float | None:
        texts = {"prompt": episode.prompt.text, "response": episode.response, "answer": episode.answer}
        chat = {"messages": episode.conversation} if episode.conversation else {}
        images = {"images": list(map(self._images.data_url, digests))} if (digests := digests_of(episode)) else {}
        return await self._server.grade(texts | {"label": episode.label} | chat | images)

    def _verdict(self, result: Any) -> float | None:
        if isinstance(result, dict) and self._entry.key not in result:
            raise Unusable(". --reward-key must name an entry of it")
        if not isinstance(verdict := self._entry.pick(result), int | float | None):
            raise Unusable(", which is not a number")
        return verdict
