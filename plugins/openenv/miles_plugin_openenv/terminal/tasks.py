"""Reading task folders."""

import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miles_core import InputError
from miles_plugin_openenv.terminal.dockerfile import Setup, read_dockerfile

_PARTS = ("instruction.md", "task.toml", "tests")
_DEFAULT_SECONDS = 600.0


@dataclass(frozen=True, eq=False)
class Task:
    folder: Path
    instruction: str
    setup: Setup
    has_solution: bool
    setup_seconds: float
    agent_seconds: float
    """All of the agent's commands together may take this long."""
    test_seconds: float


def load_tasks(folder: Path) -> dict[str, Task]:
    if not folder.is_dir():
        raise InputError(f"--openenv-tasks {folder} is not a folder.")
    tasks = {path.name: _load_task(path) for path in sorted(folder.iterdir()) if _is_task(path)}
    if not tasks:
        hint = "It is a task itself: give the folder above it." if _is_task(folder) else "Each has an instruction.md."
        raise InputError(f"--openenv-tasks {folder} holds no task folders. {hint}")
    return tasks


def _is_task(path: Path) -> bool:
    return not path.name.startswith(".") and any((path / part).exists() for part in _PARTS)


def _load_task(folder: Path) -> Task:
    if not (instruction := _text(folder / "instruction.md").strip()):
        raise InputError(f"{folder / 'instruction.md'} is empty.")
    _check_script(folder / "tests/test.sh")
    if has_solution := (folder / "solution/solve.sh").exists():
        _check_script(folder / "solution/solve.sh")
    dockerfile, path = folder / "environment/Dockerfile", folder / "task.toml"
    if dockerfile.parent.is_dir() and not dockerfile.exists() and any(dockerfile.parent.iterdir()):
        raise InputError(f"{dockerfile.parent} has files, but no Dockerfile that says where they go.")
    if (ignored := dockerfile.with_name(".dockerignore")).exists():
        raise InputError(f"{ignored} is not followed, so COPY could show the agent too much. Remove what it lists.")
    try:
        options = tomllib.loads(_text(path)) if path.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    return Task(
        folder,
        instruction,
        read_dockerfile(dockerfile, _text(dockerfile)) if dockerfile.exists() else Setup(),
        has_solution,
        _seconds(options, "environment", "build_timeout_sec", path),
        _seconds(options, "agent", "timeout_sec", path),
        _seconds(options, "verifier", "timeout_sec", path),
    )


def _text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def _check_script(path: Path) -> None:
    _text(path)
    if b"\r" in (script := path.read_bytes()) or script.startswith(b"\xef\xbb\xbf"):
        raise InputError(f"bash would misread {path}. Save it with Unix line ends and without a byte-order mark.")


def _seconds(options: dict[str, Any], table: str, key: str, path: Path) -> float:
    section = options.get(table, {})
    seconds = section.get(key, _DEFAULT_SECONDS) if isinstance(section, dict) else section
    if not isinstance(section, dict) or type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise InputError(f"{path}: [{table}] {key} must be a positive number, but is {seconds!r}.")
    return float(seconds)
