"""Reading and writing config files."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core.config.limits import MAX_BYTES, Size, check_depth
from miles_core.config.saving import escaped
from miles_core.types.errors import InputError, suggestion

RECIPES = Path(__file__).parent.parent / "recipes"
# YAML 1.1 reads 010 as 8, and 1:30 as 90.
_MISREAD_NUMBER = re.compile(r"[-+]?(0[0-7_]+|[1-9][0-9_]*(:[0-5]?[0-9])+|[0-9][0-9_]*(:[0-5]?[0-9])+\.[0-9_]*)")
# What comes along when a config is pasted from a page or a chat.
_PASTED = {
    r"^```": "is a code fence. Remove it",
    r"^ *\t": "is indented with a tab. Use spaces",
    r"^[^#\n]*\xa0": "has a no-break space. Use a plain one",
}


def recipe_names() -> list[str]:
    return sorted(path.parent.name for path in RECIPES.glob("*/config.yaml"))


def find_config(name: str) -> Path:
    """Return the file that a path or the name of a recipe stands for."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    if name in recipe_names():
        return RECIPES / name / "config.yaml"
    if (path / "config.yaml").is_file():
        return path.absolute() / "config.yaml"
    raise InputError(
        f"{name} is neither a config file nor a recipe ({', '.join(recipe_names())}).{suggestion(name, recipe_names())}"
    )


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 MiB for a config. Data goes after --prompt-data.")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    return parse_yaml(text, str(path))


def _check_events(text: str, origin: str) -> None:
    """Before anything is built: only here are a value's spelling and line still known."""
    import yaml

    size, anchored = Size(), dict[str, Counter[str]]()
    # For each collection that is open, its anchor and the size before it.
    opened: list[tuple[str | None, Counter[str]]] = []
    # The same parser as OmegaConf's, since the two differ on tabs.
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        place = f"{origin}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, Counter(vars(size))))
            check_depth(place, len(opened))
            size.add(place, nodes=1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor or ""] = Counter(vars(size)) - before
        elif isinstance(event, yaml.AliasEvent):
            size.add(f"{place}: the alias", **anchored.get(event.anchor or "", Counter()))
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor or ""] = _size_of(event.value, place)
            size.add(place, **anchored[event.anchor or ""])
        if isinstance(event, yaml.ScalarEvent) and not event.style and not event.tag:
            if _MISREAD_NUMBER.fullmatch(event.value):
                raise InputError(
                    f"{place}: YAML reads {event.value} in base 8 or 60. Write a plain number, or quote it."
                )
            if not event.value and len(opened) > 1:
                logger.warning("{} has no value, so the setting is unset. If that is meant, write null.", place)


def _size_of(text: str, place: str) -> Counter[str]:
    count, depth = text.count("${"), 0
    for bracket in re.findall(r"[][{}]", text) if count else ():
        depth = depth + 1 if bracket in "[{" else max(0, depth - 1)
        check_depth(place, depth)
    return Counter(nodes=1, characters=len(text), interpolations=count, interpolated_characters=count and len(text))


def _pasted(text: str) -> str:
    for pattern, problem in _PASTED.items():
        if found := re.search(pattern, text, re.MULTILINE):
            return f" Line {len(text[: found.end()].splitlines())} {problem}."
    return ""


def parse_yaml(text: str, origin: str) -> dict[str, Any]:
    """Read a config. A value that `${oc.env:...}` went into comes as a `FromEnvironment`."""
    # Imported here, as `miles --help` does without them.
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    from miles_core.config.interpolation import resolve_interpolations

    try:
        _check_events(text, origin)
        content = resolve_interpolations(OmegaConf.create(text), origin)
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        detail = re.sub(r'in "<(unicode string|file)>", ', "in ", str(error))
        raise InputError(f"{origin} is not valid YAML.{_pasted(text)} {detail}") from None
    except OmegaConfBaseException as error:
        if unset := re.search(r"Environment variable '(.*)' not found", str(error)):
            raise InputError(f"{origin} reads the environment variable {unset[1]}, which is not set.") from None
        raise InputError(f"{origin}: {str(error).splitlines()[0]}. For a literal ${{, write \\${{.") from None
    except (AssertionError, OSError, ValueError):
        content = None
    if not isinstance(content, dict):
        raise InputError(
            f"{origin} must hold sections of keys and values, such as `optim: {{lr: 1e-6}}`.{_pasted(text)}"
        )
    return {str(key): value for key, value in content.items()}


def to_yaml(content: Mapping[str, Any]) -> str:
    from omegaconf import OmegaConf

    return OmegaConf.to_yaml(escaped(content))
