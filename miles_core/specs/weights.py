"""What the providers of the slot `transport` build, and are given."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from miles_core.specs.rollout import Engine

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
RunSender = Callable[[Any], Awaitable[tuple[Any, list[str]]]]


class Weights:
    """This is one version of the trainer's weights, wherever they live."""

    version: int
    names: list[str]
    """After `send`, it holds the name of each of the trainer's weights."""
    launch: int
    """It rises when the trainer is restarted, which loses whatever a sender kept in its process."""

    def __init__(self, version: int, run_sender: RunSender, launch: int = 1) -> None:
        self.version, self.launch = version, launch
        self.names = []
        self._run_sender = run_sender

    async def send(self, sender: Callable[[Iterator[tuple[str, Tensor]]], T]) -> T:
        """Run `sender` on the named tensors, in the trainer's first rank. It must pickle, and not change them."""
        result: T
        result, self.names = await self._run_sender(sender)
        return result


class Transport(Protocol):
    """A transport carries the weights to the paused engine, and returns the names that the engine applied."""

    async def __call__(self, weights: Weights, engine: Engine, /) -> Collection[str]: ...
