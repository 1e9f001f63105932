"""Asking the judge for its verdict."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

from miles_bundled_vision import Images

from miles_bundled_graders.judge.case import Case
from miles_bundled_graders.judge.log import JudgeLog
from miles_bundled_graders.judge.rubrics import rubric_of
from miles_bundled_graders.judge.settings import FIELDS, JudgeSettings
from miles_bundled_graders.servers import Server, Unusable
from miles_core import Episode, Prompt, RunContext, redact

RETRY_SECONDS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_ROUTE = "/chat/completions"
# A call takes at most six requests' time. If --reward-timeout came first, a reply could escape by stalling the judge.
_REQUESTS_PER_TIMEOUT = 6.5


class _Completion(NamedTuple):
    text: str
    thinking: str
    finish: str


def _completion(result: Any) -> _Completion:
    match result:
        case {"choices": [{"finish_reason": "abort" | "error"}]}:
            raise Unusable(", which the server broke off")
        case {"choices": [{"message": dict(message)} as choice]}:
            text = message.get("content") or message.get("refusal") or ""
            thinking = message.get("reasoning_content") or message.get("reasoning") or ""
            if isinstance(text, str):
                return _Completion(text, str(thinking), str(choice.get("finish_reason")))
    raise Unusable(", which is not a chat completion")


class Judge:
    def __init__(self, settings: JudgeSettings, context: RunContext) -> None:
        self._rubric, self._max_score = settings.rubric_text(), settings.max_score
        defaults = {name: value for name, value in FIELDS.items() if name not in settings.omit}
        self._fields = {"model": settings.model, **defaults, **settings.request}
        self._log = JudgeLog(settings.log, context.folder)
        self._images = None if settings.without_images else Images(context)
        url = urlsplit(settings.url or "")
        self._server = Server(
            url._replace(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE).geturl(),
            settings.token_variable,
            _completion,
            concurrency=settings.concurrency,
            seconds=context.config.reward.timeout / _REQUESTS_PER_TIMEOUT,
            waits=RETRY_SECONDS,
        )

    def check_prompt(self, prompt: Prompt) -> None:
        rubric_of(prompt, self._rubric)

    async def __call__(self, episode: Episode) -> float:
        """A judge that answers without a score may have been led to, so that counts as a wrong answer."""
        case = Case(episode, rubric_of(episode.prompt, self._rubric), self._max_score, self._images)
        said = await self._server.grade(self._fields | {"messages": case.messages})
        self._log.add(episode, said._asdict())
        if said.finish == "length":
            raise ValueError("the judge was cut off. If that is common, raise max_tokens in --judge-request")
        if said.finish == "content_filter" or (reward := case.reward_in(said.text)) is None:
            raise ValueError(f"the judge gave no score. It ended with {redact(said.text)[-200:]!r}")
        return reward
