"""Users' and models' text in a terminal."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from loguru import logger

from miles_core.types.redaction import redact

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOGURU_HANDLER = 0
_calls: list[None] = []


def printable(text: str) -> str:
    """Return the text with its control characters spelt out, so that a terminal shows them instead of obeying them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _write(message: Any) -> None:
    record = message.record
    level = "" if record["level"].name == "INFO" else f"{record['level'].name.lower()}: "
    trace = traceback.format_exception(*record["exception"]) if record["exception"] else []
    line = f"{level}{record['message']}\n"
    # An error is read last. A warning goes first, or its traceback would pass for a crash.
    text = "".join([line, *trace] if record["level"].name == "WARNING" else [*trace, line])
    # Looked up on each call, as a live display replaces the stream.
    sys.stderr.write(printable(redact(text)))


def log_to_terminal() -> None:
    logger.remove()
    logger.add(_write, level="INFO", backtrace=False, diagnose=False)


@contextmanager
def log_as_the_command_does() -> Iterator[None]:
    """Within the block, stand in for loguru's own handler. A program that has removed that keeps its own way."""
    with suppress(ValueError):
        logger.remove(_LOGURU_HANDLER)
        logger.add(_write, level="INFO", backtrace=False, diagnose=False, filter=lambda _: bool(_calls))
        logger.add(lambda text: sys.stderr.write(text), colorize=sys.stderr.isatty(), filter=lambda _: not _calls)  # type: ignore[arg-type]
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()
