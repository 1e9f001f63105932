"""The `miles` command: choosing what to do, and turning errors into an exit status."""

import io
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

from loguru import logger

from miles_core.cli.doctor import examine
from miles_core.cli.editors import SHELLS, completion_script, schema
from miles_core.cli.listing import list_plugins
from miles_core.cli.new_plugin import new_plugin
from miles_core.cli.tasks import CORE_TASKS, OPTIONS, Task, perform
from miles_core.config.flags import CommandLine
from miles_core.config.request import Given
from miles_core.plugins.discovery import PluginSet
from miles_core.runtime.terminal import log_to_terminal
from miles_core.types.errors import InputError, describe, foreign_cause, suggestion, with_memory_advice
from miles_core.version import __version__

_REPORTS = {
    "plugins": "List the installed plugins and what they provide.",
    "doctor": "Report devices, package versions and what each backend lacks here.",
    "new-plugin": "Write a plugin package that works and has tests.",
    "completion": "Print a script that completes commands and flags in a shell.",
    "schema": "Print the JSON Schema of a config file, for an editor.",
}
_EXIT_SECONDS = 5


def entry_point() -> NoReturn:
    signal.signal(signal.SIGTERM, _raise_interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Configs and rows are UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    status = main(sys.argv[1:])
    if status != 0 and threading.active_count() > 1:
        # A thread may still be in a long computation, which Python would wait for or crash under.
        _exit_now(status)
    if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.current_thread()):
        # Python waits for these, and one may be in a reward that never returns.
        watchdog = threading.Timer(_EXIT_SECONDS, _exit_now, [status])
        watchdog.daemon = True
        watchdog.start()
    sys.exit(status)


def _exit_now(status: int) -> NoReturn:
    for stream in (sys.stderr, sys.stdout):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def _raise_interrupt(signal_number: int, _: Any) -> None:
    raise KeyboardInterrupt(signal_number)


def main(words: list[str]) -> int:
    log_to_terminal()
    try:
        return _dispatch(words)
    except InputError as error:
        logger.error("{}", with_memory_advice(str(error), error))
        return 2
    except KeyboardInterrupt as interrupt:
        logger.warning("Interrupted.")
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        logger.opt(exception=foreign_cause(error)).error("{}", with_memory_advice(describe(error), error))
        return 1


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["--version"]:
        print(f"miles-core {__version__}")
        return 0
    if words[:1] == ["new-plugin"]:
        new_plugin(words[1:])
        return 0
    line = CommandLine.split(words)
    name = line.arguments.pop(0) if line.arguments else None
    if name in ("plugins", "doctor"):
        return _report(name, line)
    if name == "new-plugin":
        raise InputError("The command goes first, as in `miles new-plugin NAME --hook reward`.")
    if name in CORE_TASKS:
        return perform(CORE_TASKS[name], line)
    plugins = PluginSet(Given(plugin) for plugin in line.plugins)
    if name in plugins.commands:
        return perform(Task.of(plugins.commands[name]), line)
    if name in ("completion", "schema"):
        return _report(name, line)
    commands = {own: task.help for own, task in CORE_TASKS.items()} | _REPORTS
    commands |= {command.name: command.help for command in plugins.commands.values()}
    if name is not None:
        raise InputError(f"There is no command {name}.{suggestion(name, commands)} `miles --help` lists them.")
    if line.setting_names:
        raise InputError(f"The command goes first, as in `miles train {line.setting_names[0]} ...`.")
    listing = "\n".join(f"  {command:<12}{summary}" for command, summary in commands.items())
    print(f"usage: miles COMMAND {OPTIONS}\n\n{listing}\n\n`miles COMMAND --help` lists a command's flags.")
    return 0 if line.help else 2


def _report(name: str, line: CommandLine) -> int:
    shells = f" {{{','.join(SHELLS)}}}" if name == "completion" else ""
    usage = f"miles {name}{shells} [--plugin NAME]..."
    shell = line.arguments.pop(0) if shells and line.arguments else None
    if extra := line.arguments + line.setting_names:
        raise InputError(f"`miles {name}` takes only {'a shell and ' * bool(shells)}--plugin, not {extra[0]}.")
    if line.help:
        print(f"usage: {usage}\n\n{_REPORTS[name]}")
    elif name == "plugins":
        list_plugins(line.plugins)
    elif name == "schema":
        print(schema(line.plugins))
    elif name == "doctor":
        return 0 if examine(line.plugins) else 1
    elif shell in SHELLS:
        print(completion_script(shell, line.plugins, _REPORTS))
    else:
        raise InputError(f"Name the shell: {usage}")
    return 0
