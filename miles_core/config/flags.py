"""Reading a command line. The flags are known only once the plugins that it names are loaded."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from loguru import logger

from miles_core.config.catalog import Catalog
from miles_core.config.files import parse_yaml
from miles_core.config.problems import Problems
from miles_core.config.request import Given
from miles_core.config.schema import Config
from miles_core.config.settings import Setting
from miles_core.config.spelling import flag_for
from miles_core.types.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*(?:\.[\w-]+)+)=(.*)", re.DOTALL)
_TO_GIVE_SEVERAL = {
    "data.path": " To mix several, give them after one flag.",
    "reward.type": " To sum several rewards, use --reward-terms.",
    "remote_rm.url": "",
}


@dataclass
class CommandLine:
    arguments: list[str] = field(default_factory=list)
    help: bool = False
    dry_run: bool = False
    options: list[tuple[str, list[str]]] = field(default_factory=list)
    """It holds each flag or key, in order, with the words that follow it."""
    # What plugins have said of it.
    advice: dict[str, str] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)
    checks: list[Callable[[Config], Iterable[str] | None]] = field(default_factory=list)

    @classmethod
    def split(cls, words: list[str]) -> "CommandLine":
        line = cls()
        following = line.arguments
        remaining = iter(words)
        for word in remaining:
            flag, equals, attached = word.partition("=")
            if flag == "--plugin":
                name = attached if equals else next(remaining, "")
                if not name or name.startswith("--"):
                    raise InputError("--plugin needs a name, a module or a .py file.")
                line.options.append((flag, [name]))
            elif word in ("--help", "-h"):
                line.help = True
            elif word == "--dry-run":
                line.dry_run = True
            elif re.match(r"--[A-Za-z]", word):
                following = [attached] if equals else []
                line.options.append((flag, following))
                continue
            elif _ASSIGNMENT.fullmatch(word):
                line.options.append((flag, [attached]))
            else:
                following.append(word)
                continue
            following = line.arguments
        return line

    @property
    def plugins(self) -> list[str]:
        return [words[0] for name, words in self.options if name == "--plugin"]

    @property
    def setting_names(self) -> list[str]:
        return [name for name, _ in self.options if name != "--plugin"]

    def insert(self, place: int, words: list[str]) -> None:
        added = self.split(words)
        self.options[place:place] = added.options
        self.arguments += added.arguments

    def replace(self, flag: str, words: list[str]) -> None:
        if places := [place for place, (name, _) in enumerate(self.options) if name == flag]:
            self.options = [option for option in self.options if option[0] != flag]
            self.insert(places[-1] - len(places) + 1, words)

    def values(self, catalog: Catalog, problems: Problems) -> dict[str, Given]:
        """Return the given values by key, not yet converted, in the order in which each was last given."""
        values: dict[str, Given] = {}
        names: dict[str, str] = {}
        unknown: list[str] = []
        last_plugin = max((place for place, (name, _) in enumerate(self.options) if name == "--plugin"), default=None)
        for place, (name, words) in enumerate(self.options):
            follows_plugins = last_plugin is not None and place > last_plugin
            try:
                if (read := _read(name, words, catalog)) is None:
                    unknown.append(name)
                for key, value in (read or {}).items():
                    earlier = values.pop(key, None)
                    if earlier is not None and names[key] == name:
                        value = _repeated(name, catalog.by_flag.get(name), earlier.value, value)
                    values[key] = Given(value, is_flag=name.startswith("--"), follows_plugins=follows_plugins)
                    names[key] = name
            except InputError as error:
                problems.add(error)
                problems.doubt(name)
        for message in (*self._unknown_flags(unknown, catalog), *self.refusals):
            problems.add(message)
            # The settings that it points to are those that the user meant to set.
            problems.doubt(*(flag for flag in re.findall(r"--[\w-]+", message) if flag in catalog.by_flag))
        return values

    def _unknown_flags(self, flags: list[str], catalog: Catalog) -> list[str]:
        by_advice: dict[str, list[str]] = {}
        for flag in dict.fromkeys(flags):
            advice = self.advice.get(flag) or flag_for(flag.replace("_", "-"), catalog.by_flag)
            by_advice.setdefault(advice or "--help lists the flags.", []).append(flag)
        return [
            f"Unknown flag {first}{', and likewise ' * bool(others)}{', '.join(others)}. {advice}"
            for advice, (first, *others) in by_advice.items()
        ]


def _read(name: str, words: list[str], catalog: Catalog) -> dict[str, Any] | None:
    """Return what one option sets, by key, or None for an unknown flag."""
    if name == "--plugin":
        return {}
    if name.startswith("--"):
        return _read_flag(name, words, catalog)
    setting = catalog.by_key.get(name)
    if entry := catalog.entry_in(name):
        setting = entry[0].field_of(entry[1], entry[2]) if entry[2] else entry[0]
    return {name: _read_assignment(name, words[0], setting)}


def _repeated(name: str, setting: Setting | None, earlier: Any, later: Any) -> Any:
    """Return the value of a flag or a key that is given again. Only a declared flag comes with its setting."""
    # A list of numbers with a default, such as a range, is one value.
    is_range = setting and setting.default and setting.scalar is not str
    if setting and setting.container is tuple and not (is_range or setting.may_be_one):
        return earlier + later
    if setting and setting.container is dict and not setting.is_open:
        earlier, later = setting.entries(earlier), setting.entries(later)
        for entry in sorted(earlier.keys() & later.keys()):
            if earlier[entry] != later[entry]:
                _replace(f"{name} {entry}", setting)
        return {**earlier, **later}
    if earlier != later:
        _replace(name, setting)
    return later


def _replace(what: str, setting: Setting | None) -> None:
    """A second input looks as if it were added to the first, so it may not replace it."""
    if setting and (setting.kind in ("input_path", "dotted_path") or setting.key in _TO_GIVE_SEVERAL):
        raise InputError(
            f"{what} is given twice, but takes one value.{_TO_GIVE_SEVERAL.get(setting.key, '')} "
            f"To replace an earlier one, write {setting.key}=VALUE."
        )
    logger.info("{} is given again, so its later value counts.", what)


def _read_flag(flag: str, words: list[str], catalog: Catalog) -> dict[str, Any] | None:
    setting = catalog.by_flag.get(flag)
    if setting is None:
        negated = catalog.by_flag.get(flag.replace("--no-", "--", 1))
        if negated is not None and negated.is_switch and not words:
            return {negated.key: bool(negated.default)}
        if (taker := catalog.open_to(flag)) and (name := flag.removeprefix(taker.flag[:-1])):
            return {f"{taker.key}.{name}": words[0] if len(words) == 1 else words or True}
        return None
    if setting.is_switch:
        if words:
            raise InputError(f"{flag} takes no value, but is followed by {words[0]!r}. A config file goes first.")
        return {setting.key: not setting.default}
    if not words:
        raise InputError(f"{flag} needs a value.")
    if setting.container is None and len(words) > 1:
        raise InputError(f"{flag} takes one value, but is also followed by {words[1]!r}. A config file goes first.")
    return {setting.key: words if setting.container else words[0]}


def _read_assignment(key: str, text: str, setting: Setting | None) -> Any:
    if text == "null":
        return None
    if setting is not None and setting.container is not None and text.startswith(("[", "{")):
        return parse_yaml(f"value: {text}", f"The value of {key}")["value"]
    return text
