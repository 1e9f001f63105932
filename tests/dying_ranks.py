"""A plugin that makes the trainer's last rank fail at the calls that files named `fault-METHOD-N` ask for.

They are in the run's folder's parent, and hold `die`, `hang` or `raise`. N counts that method's calls in a process.
"""

import os
import signal
import time
from collections import Counter
from functools import partial
from pathlib import Path

from miles_core import hookimpl

_calls = Counter()


@hookimpl
def miles_worker_setup(config):
    if os.environ.setdefault("MILES_TEST_DRIVER", str(os.getpid())) == str(os.getpid()):
        return
    from miles_core.training.worker import Worker

    def fail_if_asked(rank, method):
        _calls[method] += 1
        fault = Path(config.run.save).with_name(f"fault-{method}-{_calls[method]}")
        if rank.index == rank.count - 1 and fault.exists():
            kind, *always = fault.read_text().split()
            if not always:
                fault.unlink()
            if kind == "raise":
                raise ZeroDivisionError("as asked")
            time.sleep(600) if kind == "hang" else os.kill(os.getpid(), signal.SIGKILL)

    def failing(rank, name, method, *arguments, **keywords):
        fail_if_asked(rank, name)
        return method(*arguments, **keywords)

    def half_way(rank, named_weights):
        for count, entry in enumerate(named_weights()):
            if count == 12:
                fail_if_asked(rank, "send")
            yield entry

    def build(worker, parts, folder, rank, original=Worker.__init__):
        original(worker, parts, folder, rank)
        trainer = parts.one("trainer").value
        for name in ("start", "score", "update", "save", "load", "export"):
            setattr(trainer, name, partial(failing, rank, name, getattr(trainer, name)))
        trainer.named_weights = partial(half_way, rank, trainer.named_weights)

    Worker.__init__ = build
