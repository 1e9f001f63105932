"""Placement groups: one for the trainer and one for each server. They last the run, so a restart finds its room."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from loguru import logger

from miles_core import Config, InputError, MilesError, Rank, WorkerLost, capabilities
from miles_plugin_ray.actor import RayWorker, Whereabouts
from miles_plugin_ray.connection import Connection
from miles_plugin_ray.settings import RaySettings

T = TypeVar("T")
_RETRY_SECONDS = 2
Build = Callable[[Rank], Any]


@dataclass
class Reservation:
    launcher: "RayLauncher"
    name: str
    gpus: int
    """Each worker has this many GPUs."""
    nodes: int = 1
    per_node: int = 1
    beside: int | None = None
    group: Any = None
    workers: list[RayWorker] = field(default_factory=list)
    places: list[Whereabouts] = field(default_factory=list)

    async def launch(self, build: Build) -> Sequence[RayWorker]:
        return await self.launcher.fill(self, build)

    async def end(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers:
            await worker.end()


class RayLauncher(capabilities.ClusterLauncher):
    def __init__(self, settings: RaySettings, config: Config) -> None:
        self._timeout, self._device, self._connection = settings.timeout, config.model.device, Connection(settings)
        self._trainer = Reservation(self, "the trainer", 1, config.train.nodes, config.train.ranks_per_node)
        self._others: dict[str, Reservation] = {}
        self._resource = ""
        self._claiming = asyncio.Lock()

    def reserve(self, name: str, gpus: int, beside: int | None = None) -> Reservation:
        if beside is not None:
            if beside + gpus > self._trainer.nodes * self._trainer.per_node:
                raise InputError(
                    f"{name} is to share the trainer's GPUs, but it has too few. Lower --rollout-num-gpus."
                )
            if beside % self._trainer.per_node + gpus > self._trainer.per_node:
                raise InputError(f"{name} would span machines. Its {gpus} GPUs must divide --actor-num-gpus-per-node.")
        return self._others.setdefault(name, Reservation(self, name, gpus, beside=beside))

    async def launch(self, build: Build) -> Sequence[RayWorker]:
        return await self._trainer.launch(build)

    async def fill(self, reservation: Reservation, build: Build) -> Sequence[RayWorker]:
        await self._claim(reservation)
        count, environment = reservation.nodes * reservation.per_node, dict(self._connection.environment)
        places = await self._in_time(reservation, self._place(reservation, count, environment))
        workers = reservation.workers
        # Neighbouring ranks get neighbouring GPUs, which have the fastest links.
        nodes = [place.node for place in places]
        order = sorted(range(count), key=lambda i: (nodes.index(nodes[i]), [gpu.zfill(4) for gpu in places[i].gpus]))
        reservation.workers, reservation.places = [workers[i] for i in order], [places[i] for i in order]
        gpus = tuple(range(reservation.gpus)) if self._resource == "GPU" else ()

        async def start(index: int, worker: RayWorker) -> None:
            await worker.ask("prepare", [os.path.abspath(path) for path in sys.path], environment, index == 0)
            await worker.build(build, Rank(index, count, reservation.places[index].host, gpus))

        await _all([start(index, worker) for index, worker in enumerate(reservation.workers)])
        return reservation.workers

    async def _place(self, reservation: Reservation, count: int, environment: dict[str, str]) -> list[Whereabouts]:
        while True:
            await reservation.end()
            for index in range(count):
                name = f"rank {index} of {reservation.name}" if count > 1 else reservation.name
                options = self._options(reservation, index, environment)
                reservation.workers.append(RayWorker(self._connection.ray, name, **options))
            try:
                return await _all([worker.ask("where") for worker in reservation.workers])
            except WorkerLost as error:
                # Ray goes on choosing a dead machine until it has noticed.
                logger.warning("Placing again, as {}", error)
                await asyncio.sleep(_RETRY_SECONDS)

    def _options(self, reservation: Reservation, index: int, environment: dict[str, str]) -> dict[str, Any]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

        if reservation.beside is None:
            strategy = PlacementGroupSchedulingStrategy(reservation.group, index // reservation.per_node)
            return {"num_cpus": 0, f"num_{self._resource.lower()}s": reservation.gpus, "scheduling_strategy": strategy}
        shared = self._trainer.places[reservation.beside :][: reservation.gpus]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu for place in shared for gpu in place.gpus)
        return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(shared[0].node, soft=False)}

    async def _claim(self, first: Reservation) -> None:
        """Claim all that is known to be wanted, so that a run which cannot fit fails before any model loads."""
        async with self._claiming:
            wanted = sorted(self._others.values(), key=lambda other: -other.gpus)
            wanted = [first, *wanted] if first is self._trainer else wanted
            wanted = [reservation for reservation in wanted if reservation.beside is None]
            if not self._resource:
                # On one machine, processes may share its cores.
                await self._connection.open(sum(r.nodes * r.per_node * r.gpus for r in wanted))
                has_gpus = "GPU" in self._connection.ray.cluster_resources()
                self._resource = "GPU" if self._device == "cuda" or (self._device == "auto" and has_gpus) else "CPU"
            # In turn and largest first, as small ones could scatter over the machines that others need whole.
            for reservation in (reservation for reservation in wanted if reservation.group is None):
                bundles = [{self._resource: reservation.per_node * reservation.gpus}] * reservation.nodes
                reservation.group = self._connection.ray.util.placement_group(bundles, "STRICT_SPREAD")
                await self._in_time(reservation, reservation.group.ready())

    async def _in_time(self, reservation: Reservation, placing: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(asyncio.ensure_future(placing), self._timeout)
        except TimeoutError:
            ray, kind = self._connection.ray, self._resource
            sizes = [f"{node['Resources'].get(kind, 0):g}" for node in ray.nodes() if node["Alive"]]
            held = [r for r in (self._trainer, *self._others.values()) if r.group and r is not reservation]
            raise MilesError(
                f"after {self._timeout:g} s (--ray-timeout) there is no room for {reservation.name}, which wants "
                f"{reservation.nodes} machines with {reservation.per_node * reservation.gpus} {kind}s each. "
                f"The cluster's {len(sizes)} machines have {' + '.join(sizes)} {kind}s, of which "
                f"{ray.available_resources().get(kind, 0):g} are free and "
                f"{sum(r.nodes * r.per_node * r.gpus for r in held)} are for the rest of this run."
            ) from None

    async def close(self) -> None:
        try:
            for reservation in (self._trainer, *self._others.values()):
                await reservation.end()
                if reservation.group is not None:
                    await asyncio.to_thread(self._connection.ray.util.remove_placement_group, reservation.group)
        finally:
            await self._connection.close()


async def _all(awaitables: list[Awaitable[T]]) -> list[T]:
    """None is left running when one fails."""
    results: list[Any] = await asyncio.gather(*awaitables, return_exceptions=True)
    for error in (result for result in results if isinstance(result, BaseException)):
        raise error
    return results
