"""The warnings in a run's folder, each once."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from miles_bundled_monitoring.report.content import shortened

_MOST_WARNINGS = 50


def read_warnings(folder: Path) -> dict[str, Any]:
    """Warnings that differ only in their numbers count as one. Of too many, the first and the last are kept."""
    kinds: dict[str, dict[str, Any]] = {}
    step = 0
    with suppress(FileNotFoundError), (folder / "warnings.jsonl").open("rb") as stream:
        for line in filter(bytes.strip, stream):
            try:
                row = json.loads(line)
                step, message = int(row["step"]), shortened(str(row["message"]), 2000)
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                # A full disk can leave half a line anywhere, which must not cost the report.
                message = "A line of warnings.jsonl cannot be read."
            kind = kinds.setdefault(re.sub(r"\d+", "0", message), {"step": step, "message": message, "count": 0})
            kind.update(count=kind["count"] + 1, lastStep=step)
    shown = list(kinds.values())
    del shown[_MOST_WARNINGS // 2 : -_MOST_WARNINGS // 2]
    return {"count": len(kinds), "shown": shown}
