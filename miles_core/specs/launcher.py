"""What the providers of the slot `launcher` build."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Rank:
    """It tells a worker where it is."""

    index: int = 0
    count: int = 1
    host: str = "127.0.0.1"
    """The others reach it at this address."""
    gpus: tuple[int, ...] = ()
    """These are its CUDA devices, as its process numbers them."""


class WorkerHandle(Protocol):
    """The driver reaches one rank's worker through this."""

    async def call(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        """Run `function(worker, *arguments)`, after earlier calls and on their thread. It may raise `WorkerLost`.

        Function, arguments, result and any `MilesError` can be pickled.
        """


class Launcher(Protocol):
    """A launcher places the trainer's `config.train.rank_count` ranks. Its `close()` ends the workers."""

    async def launch(self, build: Callable[[Rank], Any], /) -> Sequence[WorkerHandle]:
        """Make each rank's worker with `build`, which can be pickled. A restart calls it again."""
