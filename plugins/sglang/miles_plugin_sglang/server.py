"""One server, from when it is first reached until it is lost."""

import asyncio
import dataclasses
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from miles_core import InputError
from miles_plugin_sglang.endpoint import Endpoint, OutOfDescriptors, Refused, ServerError, Silent, Unreachable
from miles_plugin_sglang.kept import mask_limit
from miles_plugin_sglang.settings import ServerSettings

# Less than the 5 s after which SGLang closes an idle connection.
_KEEP_ALIVE_SECONDS = 2
_BRIEF_SECONDS = 5
_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class Receiver:
    """This is what a transport's sender knows of a server."""

    id: str
    endpoint: Endpoint
    ranks: int
    on_gpu: bool
    is_launched: bool


class Server:
    def __init__(self, endpoint: Endpoint, info: dict[str, Any], settings: ServerSettings, is_launched: bool) -> None:
        _refuse_unfit(endpoint.url, info)
        self.endpoint, self._interval = endpoint, settings.health_interval
        self.receiver = Receiver(uuid.uuid4().hex, endpoint, info["tp_size"], info["device"] == "cuda", is_launched)
        self.info = info
        """These are its options, as /server_info gives them."""
        self.context_length: int = info["max_req_input_len"]
        """Prompt and response have at most this many tokens. A prompt must be shorter than this."""
        self.overrides_config = info.get("json_model_override_args") not in (None, "{}")
        self.takes_seeds = bool(info.get("enable_deterministic_inference"))
        self.frees_memory = info["device"] != "cuda" or bool(info.get("enable_memory_saver"))
        self.records_routes = bool(info.get("enable_return_routed_experts"))
        self.mask_limit = mask_limit(info)
        self.adapter_rank: int = (info.get("enable_lora") and info.get("max_lora_rank")) or 0
        self.adapted_kinds: list[str] = info.get("lora_target_modules") or []
        self.adapter: str | None = None
        """This is the name of the run's adapter, once it has one."""
        self.holds: Path | None = None
        """This is the folder whose weights it has, if it is known to have a folder's."""
        self.is_serving = self.has_answered = False
        self.load = 0
        self.turns = asyncio.Semaphore(settings.server_concurrency)
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._released: set[str] = set()
        self._checking: asyncio.Task[None] | None = None
        self._aborts: set[asyncio.Task[None]] = set()
        self._with_adapter: set[asyncio.Task[Any]] = set()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
        )

    async def generate(self, body: dict[str, Any]) -> Any:
        if self.lost.done():
            raise Unreachable(self.lost.result())
        if self.adapter:
            # SGLang can never unload an adapter once it has aborted a queued request for it, so none is aborted.
            self._with_adapter.add(call := asyncio.create_task(self.endpoint.call_on(self._session, "/generate", body)))
            call.add_done_callback(self._forget)
            return await asyncio.shield(call)
        # Of one length, as an abort ends every request whose id begins with the given one.
        id = uuid.uuid4().hex
        try:
            return await self.endpoint.call_on(self._session, "/generate", body | {"rid": id})
        except asyncio.CancelledError:
            self._aborts.add(task := asyncio.create_task(self._try("/abort_request", {"rid": id})))
            task.add_done_callback(self._aborts.discard)
            raise

    def _forget(self, call: asyncio.Task[Any]) -> None:
        self._with_adapter.discard(call)
        if not call.cancelled():
            call.exception()  # Its caller may have left.

    async def _drain(self, timeout: float | None = None) -> None:
        if self._with_adapter:
            await asyncio.wait(self._with_adapter, timeout=timeout)

    def lose(self, reason: str) -> None:
        self.is_serving = False
        if not self.lost.done():
            self.lost.set_result(reason)

    async def watch(self) -> str:
        """Returns why it was lost."""
        while await self.is_alive():
            await asyncio.wait([self.lost], timeout=self._interval)
        return self.lost.result()

    async def is_alive(self) -> bool:
        if not self.lost.done():
            if self._checking is None or self._checking.done():
                self._checking = asyncio.create_task(self._check())
            either: list[asyncio.Future[Any]] = [self._checking, self.lost]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return not self.lost.done()

    async def _check(self) -> None:
        """/server_info goes through the scheduler as /health does, but is also answered during a pause."""
        try:
            # Once may be our own event loop's fault.
            with suppress(Silent):
                await self.endpoint.call("/server_info")
                return
            await self.endpoint.call("/server_info")
        except OutOfDescriptors:
            pass
        except ServerError as error:
            self.lose(str(error))

    async def pause(self, mode: str) -> None:
        # A request keeps the adapter that it began with, so it must end before the next comes.
        await self._drain()
        await self.endpoint.call("/pause_generation", {"mode": mode})

    async def resume(self, label: str, flush: bool) -> None:
        if flush:
            await self._flush()
        await self.endpoint.call("/update_weight_version", {"new_version": label, "abort_all_requests": False})
        await self.endpoint.call("/continue_generation", {"torch_empty_cache": False})
        self.is_serving = not self.lost.done()

    async def _flush(self) -> None:
        """Flush the cache on its own, since a flush that fails as part of an update kills the server."""
        end = asyncio.get_running_loop().time() + self.endpoint.timeout
        while True:
            try:
                await self.endpoint.call("/flush_cache", {})
                return
            except Refused:
                if asyncio.get_running_loop().time() > end:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)

    async def load_folder(self, folder: Path) -> None:
        self.holds = None
        await self.endpoint.call("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False})

    async def load_adapter(self, request: dict[str, Any]) -> None:
        await self._unload_adapter()
        copies = {"serialized_named_tensors": request["serialized_named_tensors"] * self.receiver.ranks}
        await self.endpoint.call("/load_lora_adapter_from_tensors", request | copies)
        self.adapter = request["lora_name"]

    async def _unload_adapter(self) -> None:
        name, self.adapter = self.adapter, None
        if name is not None:
            await self.endpoint.call("/unload_lora_adapter", {"lora_name": name})

    async def release_memory(self) -> None:
        # Only a flush shows that it is idle, and a release while it is not kills it.
        await self._flush()
        self.is_serving, self.holds = False, None
        if tags := sorted({"cuda_graph", "kv_cache", "weights"} - self._released):
            await self.endpoint.call("/release_memory_occupation", {"tags": tags})
            self._released.update(tags)

    async def restore_memory(self, *tags: str) -> None:
        """Restore only what was released, since more kills the server. Without tags, restore all of that."""
        if wanted := sorted(self._released.intersection(tags or self._released)):
            self._released.difference_update(wanted)
            await self.endpoint.call("/resume_memory_occupation", {"tags": wanted})

    async def reset(self) -> None:
        """Undo what a run may have left half done."""
        await self.endpoint.call("/abort_request", {"abort_all": True})
        await self.restore_memory()
        await self.drop_update()
        await self.endpoint.call("/continue_generation", {"torch_empty_cache": False})
        await self._unload_adapter()

    async def drop_update(self) -> None:
        await self._try("/end_weight_update", {})

    async def _try(self, path: str, body: Any) -> None:
        with suppress(ServerError):
            await dataclasses.replace(self.endpoint, timeout=_BRIEF_SECONDS).call(path, body)

    async def close(self) -> None:
        """End the requests that are open."""
        leave_usable = not self.lost.done() and not self.receiver.is_launched
        self.lose("the run has closed it")
        await self._drain(4 * _BRIEF_SECONDS if leave_usable else 0)
        await self._session.close()
        pending = [*self._aborts, *self._with_adapter, *filter(None, [self._checking])]
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        if leave_usable:
            with suppress(ServerError, TimeoutError):
                await asyncio.wait_for(self.reset(), 4 * _BRIEF_SECONDS)


def _refuse_unfit(url: str, info: Any) -> None:
    if not isinstance(info, dict) or not {"tp_size", "device", "max_req_input_len"} <= info.keys():
        raise InputError(f"{url} does not answer as an SGLang server does. Give the servers, not a router.")
    faults = {
        "--pp-size, whose later stages get no weights": info.get("pp_size", 1) > 1,
        "--dp-size without --enable-dp-attention. Use more servers": (
            info.get("dp_size", 1) > 1 and not info.get("enable_dp_attention")
        ),
        "--preferred-sampling-params, which would change the policy": info.get("preferred_sampling_params"),
    }
    for fault in filter(faults.get, faults):
        raise InputError(f"The SGLang server at {url} cannot be used, as it runs with {fault}.")
