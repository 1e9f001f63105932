"""Forming torch.distributed's default group, for any launcher."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

from miles_core.specs.launcher import Rank


class ProcessGroup:
    def __init__(self, rank: Rank, timeout: float) -> None:
        self._rank, self._timeout = rank, timedelta(seconds=timeout)
        self._store: Any = None

    def listen(self) -> tuple[str, int] | None:
        """Return the address of the store, which the first rank opens."""
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        if self._rank.index:
            return None
        host = self._rank.host
        # Bound here, as a store that binds for itself listens on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = TCPStore(host, port, None, True, self._timeout, False, master_listen_fd=listener.detach())
        return host, port

    def join(self, host: str, port: int) -> None:
        import torch.distributed

        rank = self._rank
        if ipaddress.ip_address(host).is_loopback:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if rank.index:
            self._store = torch.distributed.TCPStore(host, port, timeout=self._timeout)  # type: ignore[attr-defined]
        torch.distributed.init_process_group(
            # gloo too, since an offloaded trainer gathers its weights in host memory.
            "cpu:gloo,cuda:nccl" if rank.gpus else "gloo",
            store=self._store,
            rank=rank.index,
            world_size=rank.count,
            timeout=self._timeout,
        )

    def leave(self) -> None:
        if self._store is not None:
            import torch.distributed

            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
            self._store = None
