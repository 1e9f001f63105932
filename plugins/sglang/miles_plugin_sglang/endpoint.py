"""One HTTP call to a server, and what its failure means."""

import errno
import json
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from miles_core import MilesError


class ServerError(MilesError):
    pass


class Unreachable(ServerError):
    """No answer came."""


class Silent(Unreachable):
    """No answer came in time."""


class Faltered(ServerError):
    """It answered with a fault of its own. The same call may succeed later."""


class Overloaded(Faltered):
    pass


class OutOfDescriptors(Overloaded):
    """This process is, which says nothing of the server."""


class Refused(ServerError):
    """The same call would fail again."""


class Denied(Refused):
    pass


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None = field(repr=False)
    timeout: float

    async def call(self, path: str, body: Any = None) -> Any:
        """Ask on a new connection, so that a failure is never that of one which went stale.

        With no body, it is a GET.
        """
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(self.timeout)) as session:
            return await self.call_on(session, path, body)

    async def call_on(self, session: aiohttp.ClientSession, path: str, body: Any) -> Any:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        method = "GET" if body is None else "POST"
        try:
            async with session.request(
                method, self.url + path, json=body, headers=headers, allow_redirects=False
            ) as reply:
                status, content = reply.status, await reply.read()
        except TimeoutError:
            raise Silent(
                f"{self.url}{path} gave no answer in {self.timeout:g} s (--rollout-health-check-timeout)"
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                raise OutOfDescriptors(f"{error}. Raise `ulimit -n`, or lower --sglang-server-concurrency.") from None
            raise Unreachable(self._redacted(f"{self.url}{path} gave no answer: {error}")) from None
        try:
            answer = json.loads(content)
        except ValueError:
            answer = content.decode(errors="replace")
        if status == 200:
            return answer
        raise _error_for(status)(self._redacted(f"{self.url}{path} answered {status}: {_message_in(answer)}"))

    def _redacted(self, text: str) -> str:
        return text.replace(self.key, "<key>") if self.key else text


def _error_for(status: int) -> type[ServerError]:
    if status in (429, 503):
        return Overloaded
    if status in (401, 403):
        return Denied
    return Faltered if status >= 500 else Refused


def _message_in(answer: Any) -> str:
    while isinstance(answer, dict) and (inner := answer.get("message") or answer.get("error")):
        answer = inner
    return str(answer)
