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

from miles_core import MilesError
from miles_plugin_sglang.endpoint import ServerError
from miles_plugin_sglang.layout import Layout
from miles_plugin_sglang.server import Receiver

Bucket = dict[str, Tensor]
Failures = dict[str, ServerError]
"""It holds each failure under the receiver's id."""
_JOINED = (".q_a_proj.", ".kv_a_proj_with_mqa.")


def buckets(tensors: Iterable[tuple[str, Tensor]], layout: Layout, limit: int) -> Iterator[Bucket]:
    """Yield buckets of one type and device each, and of at most that many bytes unless one tensor is larger."""
    bucket: Bucket = {}
    size, kind = 0, None
    for unit in _units(tensors, layout):
        first, nbytes = next(iter(unit.values())), sum(tensor.nbytes for tensor in unit.values())
        if bucket and (size + nbytes > limit or kind != (first.dtype, first.device)):
            yield bucket
            bucket, size = {}, 0
        bucket |= unit
        size, kind = size + nbytes, (first.dtype, first.device)
    if bucket:
        yield bucket


def _units(tensors: Iterable[tuple[str, Tensor]], layout: Layout) -> Iterator[Bucket]:
    """SGLang joins MLA's two down-projections as it loads them, and drops one that comes without the other."""
    waiting: Bucket = {}
    for name, tensor in tensors:
        layout.check(name, tensor)
        own, other = _JOINED if _JOINED[0] in name else _JOINED[::-1]
        if own not in name or (partner := name.replace(own, other)) not in layout.shapes:
            yield {name: tensor.detach()}
        elif partner in waiting:
            yield {partner: waiting.pop(partner), name: tensor.detach()}
        else:
            waiting[name] = tensor.detach()
    if waiting:
        raise MilesError(f"{next(iter(waiting))} came without the projection that SGLang joins it with.")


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
