"""Real SGLang servers, from the environment that `make test-all` names."""

import asyncio
from contextlib import contextmanager

from miles_plugin_sglang.origins import origins_of
from processes import is_alive

from miles_core.testing.bench import Bench

GAP = 1e-3


@contextmanager
def running_server(log, settings=None):
    (origin,) = origins_of(Bench(["sglang"], settings).context)
    origin._log = log

    async def start():
        async with asyncio.timeout(400):
            await (await origin.open(True)).close()

    try:
        asyncio.run(start())
        yield origin._launcher.host.process
    finally:
        asyncio.run(origin.end())


def living(processes):
    return list(filter(is_alive, processes))


def largest(run, metric):
    """Of every step, each of which must have it."""
    return max(step[metric] for step in run.steps)
