"""From run folders to one page."""

import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar

from loguru import logger

from miles_bundled_monitoring.report.changes import summarise
from miles_bundled_monitoring.report.content import Content
from miles_bundled_monitoring.report.curves import Metrics
from miles_bundled_monitoring.report.episodes import Episodes
from miles_bundled_monitoring.report.page import write_page
from miles_bundled_monitoring.report.spans import find_tokenizer
from miles_bundled_monitoring.report.stored_warnings import read_warnings
from miles_bundled_monitoring.report.strips import choose_strips
from miles_bundled_monitoring.report.thumbnails import Thumbnails
from miles_bundled_monitoring.run_files import chosen_providers, shareable_settings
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
    thumbnails = Thumbnails()
    runs = [_describe(folder, name, context.config.model.path, thumbnails) for folder, name in named]
    written = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    write_page(output, {"written": written, "runs": runs, "images": thumbnails.for_the_page()})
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


def _describe(folder: Path, name: str, other_tokenizer: str | None, thumbnails: Thumbnails) -> dict[str, Any]:
    notes = []
    try:
        settings, providers = shareable_settings(folder), chosen_providers(folder)
    except InputError as error:
        logger.warning("{}", error)
        settings, providers = {}, {}
        notes.append("Its config.yaml cannot be read, so its settings are missing.")
    has_reward = settings.get("reward.type") != "none" and settings.get("loss.objective") != "sft_loss"
    model = str(settings.get("model.path") or "")
    tokenizer = find_tokenizer([other_tokenizer] if other_tokenizer else [str(folder / "hf"), model])
    if other_tokenizer and tokenizer is None:
        raise InputError(f"--hf-checkpoint {other_tokenizer} has no readable tokenizer.json on this machine.")
    try:
        metrics = Metrics(folder, has_reward)
        episodes = Episodes(folder, tokenizer, Content(folder / "blobs", thumbnails), metrics.extreme_steps())
        strips, warnings = choose_strips(folder, metrics.last_step, thumbnails), read_warnings(folder)
    except OSError as error:
        raise InputError(f"Cannot read the run {folder}: {error}") from None
    if tokenizer is None and episodes.have_tokens:
        notes.append(
            "The model's tokenizer.json was not found, so prompts are missing, and masks and versions are marked on "
            "a bar but not in the text. Give its folder to `miles report` as --hf-checkpoint."
        )
        logger.warning("{}: {}", name, notes[-1])
    return {
        "name": name,
        "model": Path(model).name,
        "notes": notes,
        "warnings": warnings,
        "hasReward": has_reward,
        "trains": not settings.get("debug.rollout_only"),
        "plannedSteps": str(settings.get("train.steps") or ""),
        "providers": providers,
        "settings": {key: json.dumps(value, ensure_ascii=False, default=str) for key, value in settings.items()},
        "changes": summarise(metrics.values, episodes.rows_by_set),
        "episodes": episodes.sources,
        "strips": strips,
        **metrics.for_the_page(),
    }
