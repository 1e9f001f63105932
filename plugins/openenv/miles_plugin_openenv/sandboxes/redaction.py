"""Keeping credentials out of logs and samples."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from miles_core import InputError

_SHORTEST_SECRET = 8
_URL = re.compile(r"""(?P<scheme>\w+://)(?:[^/\s]*@)?(?P<host>[^/?#\s'"]*)[^\s'"]*""")
# Like paths, these turn up in ordinary output.
_ORDINARY = re.compile(r"\w+\.utf-?8|localhost|127\.0\.0\.1", re.IGNORECASE)


def redact(value: Any, secrets: Iterable[str]) -> Any:
    """Return a text or a JSON value, without the secrets."""
    if isinstance(value, str):
        # The longest first, as one may hold another.
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            value = value.replace(secret, "[redacted]")
    elif isinstance(value, list):
        value = [redact(item, secrets) for item in value]
    elif isinstance(value, dict):
        value = {redact(key, secrets): redact(item, secrets) for key, item in value.items()}
    return value


def with_only_hosts(text: str) -> str:
    """Cut each URL in an error's text down to its host, since any other part may hold a credential."""
    return _URL.sub(r"\g<scheme>\g<host>", text)


def secrets_among(variables: Mapping[str, str]) -> tuple[str, ...]:
    """Find what a sandbox's variables took from this process's environment, as `${oc.env:NAME}` does."""
    own = {value for value in os.environ.values() if len(value) >= _SHORTEST_SECRET}
    taken = (value for value in own if any(value in given for given in variables.values()))
    return tuple(value for value in taken if not _is_ordinary(value))


def _is_ordinary(value: str) -> bool:
    return bool(_ORDINARY.fullmatch(value)) or (os.path.isabs(value) and os.path.exists(value.split(os.pathsep)[0]))


def secret_in(variable: str, needed_by: str) -> str:
    """Secrets come from the environment, since the run folder keeps every setting."""
    if not (secret := os.environ.get(variable, "").strip()):
        raise InputError(f"{needed_by} needs the environment variable {variable}, which is not set.")
    if len(secret) < _SHORTEST_SECRET or not secret.isprintable():
        raise InputError(
            f"The variable {variable} must be one line of at least {_SHORTEST_SECRET} characters, "
            "or it could not be told from other text and taken out of logs."
        )
    return secret
