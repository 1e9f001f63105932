"""Runs in SGLang's environment, which need not have Miles. It reads its options from standard input.

So the key is in no process listing, and the end of that input says that the driver is gone.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path


def watch_the_driver(scratch: str) -> None:
    """Watch from a process of its own, which acts even if the server is stuck."""
    server = os.getpid()
    if os.fork():
        return
    os.setpgid(0, 0)
    os.close(1)
    os.close(2)
    while os.read(0, 1024):
        pass
    with suppress(ProcessLookupError):
        os.killpg(server, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def prepare(model: Path | None = None) -> None:
    import without_kernels

    without_kernels.adapt_if_needed(model)


def main() -> None:
    order = json.loads(sys.stdin.readline())
    watch_the_driver(order["scratch"])
    prepare(Path(dict(word.partition("=")[::2] for word in order["words"])["--model-path"]))
    from sglang.launch_server import load_plugins, prepare_server_args, run_server

    load_plugins()
    run_server(prepare_server_args(order["words"]))


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    # SGLang spawns its scheduler and its detokenizer, and each runs this file before it imports SGLang.
    prepare()
