"""Keeping credentials out of what a run writes and shows."""

import re
import traceback
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

from loguru import logger

HIDDEN = "(hidden)"
SECRET_NAME = re.compile(
    r"(?i:(api|access|secret|private)[-_]?key|secret|password|authorization|(auth|access|api|hf)[-_]?token)$"
    r"|[A-Z]_(TOKEN|KEY)$"
)
"""It matches the name of a setting, an entry or a variable that holds a credential."""
LIKELY_SECRET = re.compile(r"key|token(?!s|i[sz]er)|secret|pass|auth|sig|credential", re.IGNORECASE)
"""It matches more names, for where a wrong guess costs little."""
URL = re.compile(r"://(?:(?P<user>[^/?#\s]*)@)?(?P<place>[^?\s'\"<>]*)(?:\?(?P<query>\S*[^\s'\">,.:;]))?")
"""It matches a URL without its scheme, in any text."""
# The values of `?v=1&task=reward` are hidden only within their URL, or no message would stay legible.
_SHORTEST_SECRET, _ORDINARY_WORD = 7, re.compile(r"[a-z_]{,12}")

_known: dict[str, str] = {}
"""It holds each secret that this process has met, longest first, with the text that stands in for it."""


def redact(text: str) -> str:
    """Remove the secrets that were remembered, and the user and the query's values of any URL."""
    return hide_urls(_without_known(text))


def _without_known(text: str) -> str:
    for secret, stand_in in tuple(_known.items()):
        text = text.replace(secret, stand_in)
    return text


def hide_urls(text: str) -> str:
    def hide(url: re.Match[str]) -> str:
        user = f"{HIDDEN}@" if url["user"] else ""
        return f"://{user}{url['place']}" + (f"?{_hide_query(url['query'])}" if url["query"] else "")

    return URL.sub(hide, text)


def _hide_query(query: str) -> str:
    # A lone word is a value, and so is one that ends in the padding of base64.
    parts = (part.partition("=") for part in query.split("&"))
    return "&".join(f"{name}={HIDDEN}" if value.strip("=") else HIDDEN for name, _, value in parts)


def remember_urls(text: str) -> None:
    """Hide the credentials of the text's URLs also where they appear alone, as when a server echoes one."""
    for url in URL.finditer(text):
        if url["user"]:
            remember([url["user"], url["user"].partition(":")[2]])
        if query := url["query"]:
            _remember({f"?{query}": f"?{_hide_query(query)}"})
            for part in query.split("&"):
                name, _, value = part.partition("=") if "=" in part.rstrip("=") else ("", "", part)
                if LIKELY_SECRET.search(name) or not _ORDINARY_WORD.fullmatch(value):
                    remember([value])


def remember(secrets: Iterable[str]) -> None:
    spellings = (spelling for secret in secrets for spelling in _spellings(secret.strip()))
    _remember({secret: HIDDEN for secret in spellings if len(secret) >= _SHORTEST_SECRET and secret not in HIDDEN})


def _spellings(secret: str) -> Iterator[str]:
    yield from (secret, unquote(secret), unquote_plus(secret), quote(secret, safe="", errors="replace"))
    yield repr(secret)[1:-1]


def _remember(stand_ins: dict[str, str]) -> None:
    global _known
    if stand_ins:
        _known = dict(sorted((_known | stand_ins).items(), key=lambda item: -len(item[0])))
        # Loguru has one patcher for all sinks, which an application may have set, and no public way to read it.
        patcher = logger._core.patcher  # type: ignore[attr-defined]
        if not isinstance(patcher, _LogRedactor):
            logger.configure(patcher=_LogRedactor(patcher))


class _LogRedactor:
    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier

    def __call__(self, record: Any) -> None:
        if self._earlier is not None:
            self._earlier(record)
        if (
            _known
            and record["exception"]
            and str(record["name"]).startswith(("miles_core", "miles_bundled", "miles_plugin"))
        ):
            # A sink would format it later, by default with the values of its frames' variables.
            trace = "".join(traceback.format_exception(*record["exception"]))
            record["message"], record["exception"] = f"{record['message']}\n{trace.rstrip()}", None
        record["message"] = _without_known(record["message"])
