"""A tracker's process. It sends metrics.jsonl from its first row, so the tracker agrees with it after any resume."""

import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from miles_bundled_monitoring.run_files import Log, metric_rows
from miles_bundled_monitoring.trackers.destinations import DESTINATIONS
from miles_bundled_monitoring.trackers.observer import FAULT, FINISH_SECONDS, NOTE

_POLL_SECONDS = 1.0


class Driver:
    """It says with a line on standard input that the run is over, unless it is killed."""

    def __init__(self, pid: int) -> None:
        self.is_done, self.was_killed = threading.Event(), False
        threading.Thread(target=self._watch, args=(pid,), daemon=True).start()

    def _watch(self, pid: int) -> None:
        # A fork of the driver may hold the pipe open.
        while not (readable := select.select([0], [], [], _POLL_SECONDS)[0]) and os.getppid() == pid:
            pass
        self.was_killed = not (readable and os.read(0, 1))
        self.is_done.set()
        # Nobody may be left to end this process if it hangs.
        time.sleep(FINISH_SECONDS + 5)
        os.killpg(0, signal.SIGKILL)


def follow(name: str, folder: Path, resumed_step: int, settings: dict[str, str | None], driver: Driver) -> None:
    with Log(folder / "metrics.jsonl") as log:
        destination = DESTINATIONS[name](folder, resumed_step, settings)
        print(f"{NOTE}{destination.whereabouts}", flush=True)
        is_last = False
        while not is_last:
            is_last = driver.is_done.wait(_POLL_SECONDS)
            for step, metrics in metric_rows(log):
                destination.send(step, metrics)
        destination.finish(driver.was_killed)


if __name__ == "__main__":
    name, folder, step, settings, pid = sys.argv[1:]
    try:
        follow(name, Path(folder), int(step), json.loads(settings), Driver(int(pid)))
    except Exception as error:
        traceback.print_exc()
        print(f"{FAULT}{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
        # Without the library's exit handlers, which may hang.
        os._exit(1)
