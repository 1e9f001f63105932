"""Runs in processes of their own. Most are forked from a server that has imported torch once."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from miles_core.cli.main import entry_point

_PATIENCE_SECONDS = 120
# Long enough for servers to start.
_SPAWNED_PATIENCE_SECONDS = 400
_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"}
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.tokenization_auto",
        "pytest",
    ]
)


def _main(words, folder, watched, kill_at, events, terminal):
    def count_file_events(event, arguments):
        # Inside rmtree, paths are relative to a descriptor.
        if event in _FILE_EVENTS and (event in ("os.remove", "os.rmdir") or str(arguments[0]).startswith(watched)):
            events.value += 1
            if events.value == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(folder)
    if terminal:
        # A session's leader is sent SIGHUP when the first terminal that it opened is closed.
        os.setsid()
    with open(terminal or "output.txt", "r+b" if terminal else "ab", buffering=0) as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if watched:
        sys.addaudithook(count_file_events)
    sys.argv[1:] = words
    entry_point()


@contextmanager
def started(words, watched="", kill_at=None, terminal=None):
    """`miles WORDS`, writing to output.txt. It can kill itself at its nth file operation in the watched folder."""
    events = _context.RawValue("i", 0)
    arguments = list(map(str, words)), os.getcwd(), str(watched), kill_at, events, terminal
    process = _context.Process(target=_main, args=arguments)
    process.start()
    process.file_events = events
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextmanager
def spawned(words, folder):
    """`miles WORDS` in a new interpreter, as a psutil process with `output()`, and `reach(condition)` to wait by."""

    def fail_if_ended():
        assert process.poll() is None, process.output()

    command = [sys.executable, "-m", "miles_core", *map(str, words)]
    with (
        (folder / "output.txt").open("w") as output,
        psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT) as process,
    ):
        process.output = (folder / "output.txt").read_text
        process.reach = lambda condition: wait_until(lambda: condition() or fail_if_ended(), _SPAWNED_PATIENCE_SECONDS)
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def exit_status(process):
    process.join(_PATIENCE_SECONDS)
    return process.exitcode


def wait_until(condition, seconds=_PATIENCE_SECONDS):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.01)
    return result
