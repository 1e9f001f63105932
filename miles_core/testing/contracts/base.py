"""What all contract suites share."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, ClassVar, TypeVar

from miles_core.driver.assembly import Assembly
from miles_core.driver.context import Context
from miles_core.runtime.deadlines import deadline
from miles_core.runtime.seeding import seed_global_generators
from miles_core.testing.bench import Bench, stand_ins
from miles_core.testing.tiny import shared_model

C = TypeVar("C", bound="Contract")


def check(test: Callable[[C], Coroutine[Any, Any, None]]) -> Callable[[C], None]:
    """It makes an async test a plain one, with the suite's deadline."""

    async def in_time(suite: C) -> None:
        async with deadline(suite.timeout, test.__name__, "the suite's `timeout`"):
            await test(suite)

    return functools.wraps(test)(lambda suite: asyncio.run(in_time(suite)))


class Contract:
    """Inherit a slot's suite in a class named `Test...`, and set `plugins`."""

    slot: ClassVar[str]
    plugins: Sequence[Any] = ()
    """These are names, files or modules, as for `miles_core.train`."""
    settings: Mapping[str, Any] = {}
    """These go on top of those of a tiny run."""
    name: str | None = None
    """This is the provider to test, if the plugins have several in the slot."""
    repeatable: bool = True
    """Make it false for a provider whose results depend on timing or on the outside world."""
    timeout: float = 300
    """Each test may take this many seconds."""

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[tuple[Any, Context]]:
        bench = Bench(self.plugins, self.settings)
        try:
            yield bench.part(self.slot, self.name).value, bench.context
        finally:
            await bench.context.parts.close()

    @asynccontextmanager
    async def _assembled(self, settings: Mapping[str, Any], **parts: Any) -> AsyncIterator[Assembly]:
        """All the parts of a run, with these standing in for their slots."""
        shared_model()
        plugin, choices = stand_ins(**parts)
        plugins = [self.plugins] if isinstance(self.plugins, str) else self.plugins
        bench = Bench([*plugins, plugin], self.settings, choices, settings)
        bench.name_in(self.slot, self.name)
        async with Assembly.built(bench.plan) as run:
            yield run


class CalledContract(Contract):
    """It serves a slot whose part can be called on its own."""

    async def _call(self, part: Any, context: Context, turn: int) -> Any:
        """One use of the part, and a result that can be compared."""
        raise NotImplementedError

    async def _results(self, part: Any, context: Context, turns: range) -> list[Any]:
        results = []
        for turn in turns:
            seed_global_generators(turn)
            results.append(await self._call(part, context, turn))
        return results

    @check
    async def test_goes_on_from_its_saved_state(self) -> None:
        """After a resume it gives what it would have given without one."""
        async with self._opened() as (part, context):
            await self._results(part, context, range(3))
            state = context.parts.state_dict()
            unbroken = await self._results(part, context, range(3, 6)), context.parts.state_dict()
        async with self._opened() as (part, context):
            context.parts.load_state_dict(state)
            assert context.parts.state_dict() == state, "load_state_dict did not restore what state_dict gave."
            resumed = await self._results(part, context, range(3, 6)), context.parts.state_dict()
        assert resumed == unbroken or not self.repeatable, (
            f"After a resume it gave {resumed!r:.300}, not {unbroken!r:.300}. Keep what it remembers in state_dict and "
            "load_state_dict. If its results cannot repeat, set `repeatable = False`."
        )
