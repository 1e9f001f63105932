"""Decoding by replaying CUDA graphs. Launching a pass's kernels one by one takes longer than running them."""

import time
from collections.abc import Callable
from functools import partial

import torch
from loguru import logger
from torch import Tensor

from miles_bundled_torch.decoders import BatchedDecoder
from miles_bundled_torch.models import CausalModel

Pass = Callable[[], Tensor]
Recorder = Callable[[Pass], Pass]
"""It gives a replay: the same operations on the same memory, and none of the Python."""


class CudaGraphs:
    """One recording runs at a time and its result is used at once, so all share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, work: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            # Around the recording too, since one that fails does not leave the stream by itself.
            with torch.cuda.stream(self._stream):
                # Libraries set themselves up on a stream's first use, which cannot be recorded.
                work()
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    result = work()

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return result

        return replay


def rounded_up(count: int, least: int) -> int:
    """Round up to one of four sizes per doubling, so that there are few shapes and little padding."""
    unit = max(least, 1 << max(0, (count - 1).bit_length() - 3))
    return -(-count // unit) * unit


class RecordedDecoder(BatchedDecoder):
    """A recording holds the cache's address, so the cache stays between steps, and growing it drops them all."""

    def __init__(
        self, model: CausalModel, new_recorder: Callable[[], Recorder], max_tokens: float, with_routes: bool = False
    ) -> None:
        super().__init__(model, with_routes)
        self._new_recorder, self._max_tokens = new_recorder, max_tokens
        self._recorder: Recorder | None = None
        self._replays: dict[tuple[int, int], tuple[Tensor, Pass]] = {}
        self._has_failed = False
        self.recording_seconds = 0.0

    def _release(self) -> None:
        pass

    def _capacity(self, slots: int, length: int) -> tuple[int, int]:
        self._replays, self._recorder = {}, None
        needed = rounded_up(slots, 8), rounded_up(length, 64)
        # Not smaller in either way if the budget allows, or each step's start and end would undo each other.
        both = max(needed[0], self.cache.capacity[0]), max(needed[1], self.cache.capacity[1])
        return both if both[0] * both[1] <= self._max_tokens else needed

    def _hidden_states(self, tokens: list[int], length: int) -> Tensor:
        if self._has_failed:
            return super()._hidden_states(tokens, length)
        shape = rounded_up(len(tokens), 8), rounded_up(length, 64)
        # The padding writes to the first position of slots that are free.
        padding = [0] * (shape[0] - len(tokens))
        given = torch.tensor([tokens + padding, self.cache.lengths + padding])
        if shape not in self._replays:
            return self._record(shape, given.to(self.model.device))[: len(tokens)]
        inputs, replay = self._replays[shape]
        inputs.copy_(given)
        return replay()[: len(tokens)]

    def _record(self, shape: tuple[int, int], inputs: Tensor) -> Tensor:
        """Running a pass again writes the same keys and values, so the replay can be checked against it."""
        started, work = time.perf_counter(), partial(self._decode, inputs, shape[1])
        expected = work()
        try:
            self._recorder = self._recorder or self._new_recorder()
            replay = self._recorder(work)
            if (replay() - expected).norm() > 8 * torch.finfo(expected.dtype).eps * expected.norm():
                raise RuntimeError("a replay gave another result")
            self._replays[shape] = inputs, replay
        except RuntimeError as error:
            logger.warning("The engine goes on without CUDA graphs, more slowly: {}", error)
            self._has_failed, self._replays = True, {}
            expected = work()
        self.recording_seconds += time.perf_counter() - started
        return expected
