"""Reading the metrics and the settings in the folder of a run, which may still be going on."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from miles_core import InputError

_SECRET_NAME = re.compile(r"(api|access)[-_]?key|secret|password|authorization|(^|auth|access|api|hf)[-_]?token$")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)\S+")
_HIDDEN = "(hidden)"

Place = tuple[int, int]
"""It is the number of bytes and of lines before a row."""


class Log:
    """This is a JSON Lines file that may grow. Each pass over it gives the rows that have come since the last."""

    def __init__(self, path: Path) -> None:
        self._path, self._stream, self._line = path, path.open("rb"), 0
        self.place: Place = (0, 0)
        """This is where the latest row stands, for `row_at`."""

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for line in self._stream:
            self.place = (self._stream.tell() - len(line), self._line)
            try:
                row = json.loads(line.decode("utf-8-sig")) if line.strip() else None
            except (ValueError, RecursionError) as error:
                if line.startswith(b"{") and not line.endswith(b"\n") and b"\r" not in line:
                    # It is still being written.
                    self._stream.seek(-len(line), 1)
                    return
                raise self.fault(f"it is not JSON in UTF-8 ({getattr(error, 'msg', error)})") from None
            self._line += line.endswith(b"\n")
            if line.strip():
                if not isinstance(row, dict) or type(row.get("step")) is not int:
                    raise self.fault("it is not an object with a whole number as its step")
                yield row

    def row_at(self, place: Place) -> dict[str, Any]:
        self._stream.seek(place[0])
        self._line = place[1]
        return next(iter(self))

    def fault(self, cause: str) -> InputError:
        return InputError(f"{self._path}, line {self.place[1] + 1}: {cause}. Mend or remove that line.")


def metric_rows(log: Log) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the rows in the file's order, where an evaluation can follow later steps.

    What is not finite becomes NaN.
    """
    for row in log:
        step = row.pop("step")
        yield step, {name: value if _is_drawable(value) else math.nan for name, value in row.items()}


def _is_drawable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def by_step(folder: Path, ending: str) -> dict[int, Path]:
    """Return what the folder has under names such as `step-000001` with this ending, in the order of the steps."""
    named = ((re.fullmatch(rf"step-(\d+){re.escape(ending)}", path.name), path) for path in folder.glob("*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def chosen_providers(folder: Path) -> dict[str, str]:
    """Return the providers by slot. The saved config names them in its opening comments, as most have no setting."""
    lines = (folder / "config.yaml").read_text("utf-8-sig", errors="replace").splitlines()
    found = (re.fullmatch(r"# (\w+): (.+)", line) for line in takewhile(lambda line: line.startswith("#"), lines))
    return {match[1]: _without_credentials(match[2]) for match in found if match}


def shareable_settings(folder: Path) -> dict[str, Any]:
    """Return the saved config by dotted key, less what looks like a credential, as pages and trackers are shown to
    others.
    """
    import yaml

    path = folder / "config.yaml"
    try:
        text = path.read_bytes()
        # A run writes none, and a few can stand for billions of values.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            raise InputError(f"{path} holds a YAML alias, so it is not as a run wrote it.")
        content = yaml.safe_load(text)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        # Without the parser's excerpt of the file, which may hold a credential.
        cause = re.sub(r":\n.*\n *\^", "", str(error))
        raise InputError(f"Cannot read {path}: {cause}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings.")
    return dict(_flattened(content, ""))


def _flattened(section: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if value and _SECRET_NAME.search(str(name).lower()):
            yield f"{prefix}{name}", _HIDDEN
        elif isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _without_credentials(value)


def _without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(_flattened(value, ""))
    if isinstance(value, list):
        return [_without_credentials(item) for item in value]
    return _SECRET_IN_URL.sub(_HIDDEN, value) if isinstance(value, str) and "://" in value else value
