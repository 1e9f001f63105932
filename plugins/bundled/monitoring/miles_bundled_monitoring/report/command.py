"""From run folders to one page."""

import base64
import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

from loguru import logger

from miles_bundled_monitoring.report.curves import Metrics
from miles_bundled_monitoring.report.episodes import choose_episodes
from miles_bundled_monitoring.report.spans import find_tokenizer
from miles_bundled_monitoring.run_files import shareable_settings
from miles_core import InputError, RunContext, setting


@dataclass(frozen=True)
class ReportSettings:
    """`miles report`."""

    section: ClassVar[str] = "report"
    output: str | None = setting(
        None,
        "The page to write. Unset: report.html, in the run folder or, for several runs, in the working folder.",
        kind="output_path",
    )


async def write_report(arguments: list[str], context: RunContext) -> None:
    folders = list(dict.fromkeys(map(_run_folder, arguments)))
    beside = folders[0] if len(folders) == 1 else Path.cwd()
    output = Path(context.config.section(ReportSettings).output or beside / "report.html")
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report-output must name a file that ends in .html, not {output}.")
    named = zip(folders, _names(folders), strict=True)
    runs = [_describe(folder, name, context.config.model.path) for folder, name in named]
    _write(output, _page({"written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", "runs": runs}))
    logger.info("The report is in {}", output)


def _run_folder(argument: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(argument)))
    folder = path.parent if path.name == "metrics.jsonl" else path
    if not os.path.isdir(folder):
        raise InputError(f"{argument} is not a folder. `miles report` takes run folders, as --save names them.")
    if not os.path.isfile(folder / "metrics.jsonl"):
        inner = min(folder.glob("*/metrics.jsonl"), default=None)
        hint = f"Did you mean {inner.parent}?" if inner else "A run writes it once its model is loaded."
        raise InputError(f"{argument} holds no metrics.jsonl. {hint}")
    return folder


def _names(folders: list[Path]) -> list[str]:
    """Return as few of the paths' last parts as tell them apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]


def _describe(folder: Path, name: str, other_tokenizer: str | None) -> dict[str, Any]:
    notes = []
    try:
        settings = shareable_settings(folder)
    except InputError as error:
        logger.warning("{}", error)
        settings = {}
        notes.append("Its config.yaml cannot be read, so its settings are missing.")
    has_reward = settings.get("reward.type") != "none" and settings.get("loss.objective") != "sft_loss"
    model = str(settings.get("model.path") or "")
    tokenizer = find_tokenizer([other_tokenizer] if other_tokenizer else [str(folder / "hf"), model])
    if other_tokenizer and tokenizer is None:
        raise InputError(f"--hf-checkpoint {other_tokenizer} has no readable tokenizer.json on this machine.")
    try:
        metrics, episodes = Metrics(folder, has_reward), choose_episodes(folder, tokenizer)
    except OSError as error:
        raise InputError(f"Cannot read the run {folder}: {error}") from None
    if tokenizer is None and episodes["steps"]:
        notes.append(
            "The model's tokenizer.json was not found, so prompts are missing, and masks and versions are marked on "
            "a bar but not in the text. Give its folder to `miles report` as --hf-checkpoint."
        )
        logger.warning("{}: {}", name, notes[-1])
    return {
        "name": name,
        "model": Path(model).name,
        "notes": notes,
        "hasReward": has_reward,
        "trains": not settings.get("debug.rollout_only"),
        "plannedSteps": str(settings.get("train.steps") or ""),
        "settings": {key: json.dumps(value, ensure_ascii=False, default=str) for key, value in settings.items()},
        "episodes": episodes,
        **metrics.for_the_page(),
    }


def _page(data: Mapping[str, Any]) -> str:
    import jinja2

    def asset(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    script = "\n".join(map(asset, ("elements.js", "charts.js", "episodes.js", "page.js")))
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
