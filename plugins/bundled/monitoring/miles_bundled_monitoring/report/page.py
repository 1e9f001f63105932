"""Putting the data, the scripts and the style into one file."""

import base64
import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from miles_core import InputError

# They share one scope, and each uses only those before it.
_SCRIPTS = (
    "elements view lines plot values chart time metrics summary content episode_cards episode_browser strips settings "
    "page"
)


def write_page(path: Path, data: Mapping[str, Any]) -> None:
    _write(path, _page(data))


def _page(data: Mapping[str, Any]) -> str:
    import jinja2

    def asset(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    script = "\n".join(asset(f"scripts/{name}.js") for name in _SCRIPTS.split())
    template: jinja2.Template = jinja2.Template(asset("page.html"))
    return template.render(
        style=asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no <, nothing in the data can end its element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _write(path: Path, page: str) -> None:
    """Write the page whole or not at all, as a browser may be reloading it."""
    scratch = path.with_name(f".partial-{os.getpid()}.html")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(page, "utf-8")
        scratch.replace(path)
    except OSError as error:
        with suppress(OSError):
            scratch.unlink()
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file with --report-output.") from None
