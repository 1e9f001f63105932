"""A grading process: reads `[label, answer]` lines and writes true or false. Its argument is the time limit."""

import ctypes
import json
import os
import resource
import signal
import sys
from contextlib import suppress

from miles_bundled_graders.equivalence import equivalent

_MEMORY_BYTES = 4 << 30
_PR_SET_PDEATHSIG = 1


def serve(seconds: float) -> None:
    if sys.platform == "linux":
        # Die with the run, even in the middle of an answer. Elsewhere the time limit sees to that.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # SymPy imports more of itself in the first call, which must not count against an answer.
    equivalent(r"\frac{1}{2} + x", r"\sqrt{x}")
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    sys.set_int_max_str_digits(0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    print("ready", file=replies)
    for line in sys.stdin:
        # The kernel ends the process at the limit, even inside C code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = False
        # An answer can make SymPy raise nearly anything, such as MemoryError and RecursionError.
        with suppress(Exception):
            verdict = equivalent(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies)


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        serve(float(sys.argv[1]))
