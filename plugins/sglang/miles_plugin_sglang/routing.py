"""Which server gets a request."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from miles_core import GenerationRequest
from miles_plugin_sglang.server import Server

T = TypeVar("T")
_REMEMBERED = 100_000


class Recent(Generic[T]):
    """This is a mapping that forgets what was used longest ago."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: T) -> T:
        self._values[key] = value
        self._values.move_to_end(key)
        if len(self._values) > _REMEMBERED:
            self._values.popitem(last=False)
        return value


class Router:
    """A group, and so each of its episodes, stays with the server that has its prefix. New ones go to the idlest."""

    def __init__(self) -> None:
        self._homes = Recent[Server]()

    def choose(self, request: GenerationRequest, serving: Sequence[Server]) -> Server:
        key = ("conversation", request.seed) if request.group is None else request.group
        home = self._homes.get(key)
        if home is None or home not in serving:
            home = min(serving, key=lambda server: server.load)
        return self._homes.put(key, home)
