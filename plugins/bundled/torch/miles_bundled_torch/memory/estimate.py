"""The memory of one device, by part and phase, when a sequence is as long as it can be."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from miles_bundled_torch.decoders import PREFILL_TOKENS, QUERIES_PER_CALL
from miles_bundled_torch.kv_cache import PAGE_SIZE
from miles_bundled_torch.memory.shapes import Shape
from miles_bundled_torch.memory.workload import GIB, Workload
from miles_bundled_torch.scheduler import pool_shape
from miles_core import WeightKind

GENERATION, TRAINING, KV_CACHE, RESERVE = "generation", "training", "KV cache", "reserve"
CPU_CACHE = 2 * GIB
# For the CUDA context or the interpreter, and on a GPU this share for what the allocator cannot use.
_RESERVE, _FRAGMENTED = GIB, 0.04
# For each value of a weight that is stepped whole: Muon's temporaries, and under FSDP2 the weight and its gradient.
_STEPPING, _GATHERED = 12, 8
Parts = dict[str, dict[str, float]]
"""It holds each part's bytes in each phase."""


def logit_bytes(vocabulary: int, rows: int, with_entropy: bool) -> int:
    """A chunk's log-probs and two gradients of that size are alive at once, in float32."""
    return rows * vocabulary * (24 if with_entropy else 12)


@dataclass(frozen=True)
class Estimate:
    load: Workload

    @cached_property
    def devices(self) -> dict[str, Parts]:
        load, kind = self.load, "GPU" if self.load.machine.is_gpu else "machine"
        engine = self._engine(self.cache) if load.engines else {}
        if load.machine.engine_is_apart and load.engines and load.has_trainer:
            named = {f"trainer's {kind}": self._trainer, f"engine's {kind}": engine}
        else:
            named = {kind: self._trainer | engine}
        return {name: parts | {RESERVE: _always(self._reserve)} for name, parts in named.items()}

    @property
    def peak(self) -> float:
        return max(total(parts, phase) for parts in self.devices.values() for phase in (GENERATION, TRAINING))

    @property
    def fits(self) -> bool:
        return self.peak <= self.load.machine.memory and self.on_host <= self.load.machine.host

    @property
    def _reserve(self) -> float:
        return _RESERVE + self.load.machine.is_gpu * _FRAGMENTED * self.load.machine.memory

    def _trained(self, shape: Shape) -> int:
        return self.load.lora_rank * shape.adapted_widths if self.load.lora_rank else shape.trained

    @property
    def on_host(self) -> float:
        """Each of the trainer's machines keeps this much of the optimizer in host memory."""
        load = self.load
        if not (load.offloads_optimizer and load.has_trainer):
            return 0
        if load.splitting.by_weight:
            return self._optimizer_bytes / load.nodes
        # The first machine has all the state, and all the gradients come to it at once.
        at_once = (_GATHERED if load.is_sharded else 4) * self._trained(load.actor) * load.trains
        return (self._optimizer_bytes - self._state) / load.nodes + self._state + at_once

    def _sizes(self, shape: Shape) -> Mapping[WeightKind, tuple[int, ...]]:
        return {"adapter": (self._trained(shape),)} if self.load.lora_rank else shape.sizes

    @property
    def _state(self) -> float:
        """The optimizer keeps this much beside the master weights."""
        load = self.load
        kinds = (own for shape in (load.actor, load.critic) if shape for own in self._sizes(shape).items())
        return load.trains * sum(load.state_bytes[kind] * sum(sizes) for kind, sizes in kinds)

    @property
    def _optimizer_bytes(self) -> float:
        load = self.load
        trained = sum(self._trained(shape) for shape in (load.actor, load.critic) if shape)
        return 4 * trained + self._state + 4 * load.with_ema * self._trained(load.actor)

    def _stepping(self, shape: Shape) -> float:
        """Return what a step needs for the weights that it takes whole, once the activations have gone."""
        load = self.load
        whole = [size for kind, sizes in self._sizes(shape).items() if kind in load.splitting.whole for size in sizes]
        if load.offloads_optimizer or not whole:
            return 0
        largest = load.lora_rank * shape.widest or max(whole)
        return _STEPPING * largest + load.is_sharded * _GATHERED * (largest if load.splitting.by_weight else sum(whole))

    @cached_property
    def _trainer(self) -> Parts:
        load, size = self.load, self.load.machine.itemsize
        if not load.has_trainer:
            return {}
        learning = [shape for shape in (load.actor, load.critic) if shape]
        trained = sum(map(self._trained, learning))
        others = sum(own.parameters - (0 if load.lora_rank else own.trained) for own in learning)
        # In float32, and in FSDP2's shards, the weights are their own masters.
        are_masters = size == 4 or load.is_sharded
        weights = others * size + trained * (4 if are_masters else size)
        optimizer = 0 if load.offloads_optimizer else self._optimizer_bytes - are_masters * 4 * trained
        if not (load.splitting.by_weight or load.offloads_optimizer) and load.machine.is_gpu:
            # The first rank's share is then all of the state.
            optimizer += self._state * (load.ranks - 1)
        resting = [own.parameters * size for own, waits in load.frozen.values() if not waits]
        visiting = max((own.parameters * size for own, waits in load.frozen.values() if waits), default=0)
        # Ranks on a CPU divide their shards, but all are in one machine's memory.
        beside = 1 if load.machine.is_gpu or load.machine.engine_is_apart else load.ranks
        held = {"weights": weights, "optimizer state": optimizer, "frozen models": sum(resting)}
        parts = {
            name: {GENERATION: 0.0 if load.offloads_trainer else own, TRAINING: own}
            for name, own in ((name, own * beside / load.ranks) for name, own in held.items())
        }
        if load.trains:
            gradients = 4 * max(map(self._trained, learning)) / load.ranks
            working = max(*map(self._activations, learning), *map(self._stepping, learning))
            parts["gradients"] = {GENERATION: 0, TRAINING: gradients * beside}
            # A frozen model that waits on the host comes only while there are no gradients.
            working = max(working, visiting / load.ranks - gradients)
            parts["activations"] = {GENERATION: self._checking * beside, TRAINING: working * beside}
        return {name: own for name, own in parts.items() if any(own.values())}

    @property
    def _checking(self) -> float:
        """A run that is stopped scores a micro-batch before it saves, beside the KV cache and while no pass runs."""
        load, shape = self.load, self.load.actor
        if not (load.engines and load.takes_turns) or load.offloads_trainer:
            return 0
        by_token = (3 + bool(load.lora_rank)) * shape.widest + 4 * shape.hidden
        return max(0, by_token * load.machine.itemsize * max(load.longest, load.micro_batch) - self.engine_working)

    def _activations(self, shape: Shape) -> float:
        """Return the least that a micro-batch needs. Where there is more, layers are kept instead of recomputed."""
        load, size = self.load, self.load.machine.itemsize
        tokens = max(load.longest, load.micro_batch)
        rows = min(tokens, load.logit_rows if load.logit_rows > 0 else tokens)
        # The head's gradient, as it adds up over the chunks and waits for that of an embedding that is tied to it.
        head = 0 if load.lora_rank else shape.vocabulary * shape.hidden * size
        logits = logit_bytes(shape.vocabulary, rows, load.with_entropy) + 2 * head + 3 * shape.hidden * size * tokens
        root = 2 * shape.vocabulary * shape.hidden + shape.tower
        gathered = load.is_sharded * (root + 4 * shape.largest_layer) * size
        backward = (2 * shape.widest + shape.hidden) * size * tokens + head
        if not load.recomputes:
            return gathered + sum(shape.activations) * size * tokens + max(logits, backward)
        inputs = len(shape.activations) * shape.hidden * size * tokens
        return gathered + inputs + max(logits, max(shape.activations) * size * tokens + backward)

    def _engine(self, cache: float) -> Parts:
        load, shape = self.load, self.load.actor
        copies = load.engines - (load.shares_weights and load.has_trainer)
        resting = load.engines - load.takes_turns
        parts = {"engine's weights": _always(copies * shape.parameters * load.machine.itemsize)} if copies else {}
        return parts | {
            name: {GENERATION: load.engines * own, TRAINING: resting * own}
            for name, own in {KV_CACHE: cache, "engine's activations": self.engine_working}.items()
        }

    @property
    def engine_working(self) -> float:
        """This is the most that a prefill or a decode pass needs, and the latter again for recorded passes."""
        load, shape, size = self.load, self.load.actor, self.load.machine.itemsize
        by_token = 3 * shape.widest + 4 * shape.hidden + shape.recurrent_working
        prefill = (by_token * PREFILL_TOKENS + 2 * shape.kv_of_a_layer * load.longest) * size
        scores = 12 * shape.unfused_heads * QUERIES_PER_CALL * load.longest
        sampling = (48 if load.ranks_vocabulary else 12) * shape.vocabulary
        decoding = max(sampling, 4 * shape.state_of_a_layer * size) * load.max_running
        return max(prefill + scores, decoding) + load.machine.is_gpu * decoding

    @property
    def _page(self) -> int:
        return PAGE_SIZE["cuda" if self.load.machine.is_gpu else "cpu"]

    @property
    def budget(self) -> float:
        """The KV cache is given this much."""
        load = self.load
        if load.cache_gib is not None or not load.machine.is_gpu:
            return CPU_CACHE if load.cache_gib is None else load.cache_gib * GIB
        parts = self._engine(0) | ({} if load.machine.engine_is_apart else self._trainer)
        left = {phase: load.machine.memory - self._reserve - total(parts, phase) for phase in (GENERATION, TRAINING)}
        resting = 0 if load.machine.engine_is_apart or not load.trains else load.engines - load.takes_turns
        # Beside a trainer that is at work, it leaves as much for activations as it takes.
        shares = [left[GENERATION] / load.engines, *([left[TRAINING] / (resting + 1)] if resting else [])]
        # Less a mebibyte, so that rounding cannot put the sum above the device's memory.
        return max(min(shares) - 2**20, self._one_sequence)

    @property
    def _one_sequence(self) -> int:
        shape, size = self.load.actor, self.load.machine.itemsize
        return ((self.load.longest // self._page + 3) * self._page * shape.kv + 3 * shape.state) * size

    @property
    def cache(self) -> float:
        """It takes no more than all running sequences can use, and no less than one of them."""
        load = self.load
        most = self.budget if load.machine.is_gpu else min(self.budget, load.max_running * self._one_sequence)
        return max(most, self._one_sequence)

    def sequences_at(self, length: int) -> int:
        """Return how many sequences of that length decode at once, if they share nothing."""
        load, size = self.load, self.load.machine.itemsize
        page_bytes, state_bytes = self._page * load.actor.kv * size, load.actor.state * size
        pages, states = pool_shape(self.cache, page_bytes, state_bytes, load.max_running)
        return max(1, min(load.max_running, states, pages // -(-length // self._page)))


def total(parts: Parts, phase: str) -> float:
    return sum(own[phase] for own in parts.values())


def _always(size: float) -> dict[str, float]:
    return {GENERATION: size, TRAINING: size}
