"""`miles completion` and `miles schema`: the settings of all installed plugins, for a shell and for an editor."""

import argparse
import json
from collections.abc import Iterator, Mapping

from miles_core.cli.listing import each_plugin
from miles_core.cli.new_plugin import HOOKS
from miles_core.cli.tasks import CORE_TASKS, Task, sections_of
from miles_core.config.json_schema import json_schema
from miles_core.config.settings import Setting
from miles_core.plugins.discovery import PluginSet
from miles_core.types.errors import InputError

SHELLS = ("bash", "zsh", "fish")


def _plugin_sets(requested: list[str]) -> Iterator[PluginSet]:
    for name, loaded in each_plugin(requested):
        if not isinstance(loaded, InputError):
            yield loaded[1]
        elif name in requested:
            raise loaded


def schema(requested: list[str]) -> str:
    sections = {name: own for plugins in _plugin_sets(requested) for name, own in plugins.catalog.sections.items()}
    return json.dumps(json_schema(sections.values()), indent=2)


def completion_script(shell: str, requested: list[str], other_commands: Mapping[str, str]) -> str:
    """shtab writes it from an argparse parser, which is made only for this."""
    import shtab

    sets = list(dict.fromkeys(_plugin_sets(requested)))
    names = sorted({plugin.name for own in sets for plugin in own.requested if not plugin.file})
    tasks = CORE_TASKS | {name: Task.of(command) for own in sets for name, command in own.commands.items()}
    parser = argparse.ArgumentParser("miles")
    commands = parser.add_subparsers()
    for name, summary in other_commands.items():
        if name not in tasks:
            commands.add_parser(name, help=summary)
    commands.choices["new-plugin"].add_argument("--hook", choices=HOOKS)
    commands.choices["completion"].add_argument("shell", choices=SHELLS)
    for name, task in tasks.items():
        own = commands.add_parser(name, help=(task.help or name).replace("%", "%%"))
        vars(own.add_argument("argument", nargs="*"))["complete"] = shtab.FILE
        own.add_argument("--plugin", action="append", choices=names or None)
        own.add_argument("--dry-run", action="store_true")
        sections = (plugins.catalog.sections[name] for plugins in sets for name in sections_of(task, plugins))
        read = (setting for section in sections for setting in section.settings)
        for setting in {setting.flag: setting for setting in read if not setting.is_open}.values():
            _add_flag(own, setting, shtab.FILE)
    return str(shtab.complete(parser, shell))


def _add_flag(parser: argparse.ArgumentParser, setting: Setting, files: object) -> None:
    help = setting.help.replace("%", "%%")
    if setting.is_switch:
        parser.add_argument(setting.flag, action="store_true", help=help)
        return
    count = "+" if setting.container else None
    flag = parser.add_argument(setting.flag, nargs=count, choices=setting.choices or None, help=help)
    if setting.kind in ("input_path", "output_path"):
        vars(flag)["complete"] = files
