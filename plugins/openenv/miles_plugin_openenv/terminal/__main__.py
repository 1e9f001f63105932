"""The terminal server's process: its argument is a socket. It ends with its input, and its enclosures with it."""

import json
import os
import socket
import sys
import threading
from pathlib import Path

import uvicorn

from miles_plugin_openenv.enclosure import Limits
from miles_plugin_openenv.terminal import OPTIONS_VARIABLE
from miles_plugin_openenv.terminal.tasks import load_tasks


def _end_with_input() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_end_with_input, daemon=True).start()
    # Optional parts of OpenEnv that take most of its import.
    sys.modules["gradio"] = None  # type: ignore[assignment]
    from miles_plugin_openenv.terminal.server import Suite, make_app

    options = json.loads(os.environ[OPTIONS_VARIABLE])
    tasks, limits = load_tasks(Path(options["folder"])), Limits(**options["limits"])
    suite = Suite(tasks, limits, options["variables"], options["command_seconds"], options["run_solutions"])
    app = make_app(suite, options["capacity"])
    config = uvicorn.Config(app, interface="asgi3", loop="asyncio", log_level="warning", ws_ping_interval=None)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


main()
