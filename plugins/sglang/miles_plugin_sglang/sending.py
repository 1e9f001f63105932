"""What the senders share."""

import asyncio
import base64
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor

from miles_plugin_sglang.endpoint import ServerError
from miles_plugin_sglang.layout import Layout
from miles_plugin_sglang.server import Receiver

Bucket = dict[str, Tensor]
Failures = dict[str, ServerError]
"""It holds each failure under the receiver's id."""


def buckets(tensors: Iterable[tuple[str, Tensor]], layout: Layout, limit: int) -> Iterator[Bucket]:
    """Yield buckets of one type and device each, and of at most that many bytes unless one tensor is larger."""
    bucket: Bucket = {}
    size, kind = 0, None
    for name, tensor in tensors:
        layout.check(name, tensor)
        if bucket and (size + tensor.nbytes > limit or kind != (tensor.dtype, tensor.device)):
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor.detach()
        size, kind = size + tensor.nbytes, (tensor.dtype, tensor.device)
    if bucket:
        yield bucket


def flattened(bucket: Bucket) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in bucket.values()])


def on_the_host(bucket: Bucket) -> Bucket:
    """Make copies with storage of their own, since a pickle of a view holds all of it and safetensors refuses one."""
    return {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in bucket.items()}


def shard_in(folder: Path, number: int) -> Path:
    return folder / f"weights-{number:05d}.safetensors"


@contextmanager
def posting(path: str, bodies: Mapping[Receiver, Any], failures: Failures) -> Iterator[None]:
    """The calls run while the block does, and have been answered when it ends."""

    def post(receiver: Receiver) -> None:
        try:
            asyncio.run(receiver.endpoint.call(path, bodies[receiver]))
        except ServerError as error:
            failures.setdefault(receiver.id, error)

    with ThreadPoolExecutor(max(1, len(bodies))) as pool:
        calls = pool.map(post, bodies)
        yield
        list(calls)


def post_tensors(receivers: Sequence[Receiver], pickled: Callable[[], bytes], failures: Failures) -> None:
    """Each rank gets a pickle of its own, since handles to shared memory are counted."""
    bodies = {
        receiver: {
            "serialized_named_tensors": [base64.b64encode(pickled()).decode() for _ in range(receiver.ranks)],
            "flush_cache": False,
        }
        for receiver in receivers
        if receiver.id not in failures
    }
    with posting("/update_weights_from_tensor", bodies, failures):
        pass


def send_inline(receivers: Sequence[Receiver], parts: Iterable[Bucket]) -> Failures:
    failures: Failures = {}
    for bucket in parts:
        post_tensors(receivers, partial(pickle.dumps, list(on_the_host(bucket).items())), failures)
    return failures


def address_towards(url: str) -> tuple[socket.AddressFamily, str]:
    """This host's address on the way to the server. Connecting a datagram socket sends nothing."""
    host = urlsplit(url).hostname
    family, _, _, _, address = socket.getaddrinfo("127.0.0.1" if host == "localhost" else host, 9)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]
