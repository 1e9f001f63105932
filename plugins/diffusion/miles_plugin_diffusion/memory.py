"""The memory of a run, calculated from the pipeline's configs, and the flags that would make it fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod
from typing import Any

import torch
from miles_bundled_torch.memory.workload import GIB, Machine
from miles_bundled_torch.optimizer_needs import state_bytes
from miles_bundled_torch.placement import choose_device

from miles_core import Config, InputError, RunContext
from miles_plugin_diffusion.adapter import adapted_names
from miles_plugin_diffusion.kind import DiffusionModel
from miles_plugin_diffusion.pipeline_files import TRANSFORMER, PipelineFiles
from miles_plugin_diffusion.settings import EngineSettings

KEPT_PER_BLOCK = 32
"""For the backward pass, a block keeps about this many values for each token and each unit of its width."""
# The same for what a block holds at once without a gradient, and the values for each pixel in the VAE's last layers.
_WORKING, _DECODING = 12, 1024
_SAMPLING, _TRAINING = "sampling", "training"
_LORA_RANK, _MOST_GPUS = 32, 8


def engine_device(config: Config) -> torch.device:
    if (name := config.section(EngineSettings).device) is None:
        return choose_device(config)
    try:
        return choose_device(replace(config, model=replace(config.model, device=name)))
    except InputError as error:
        raise InputError(str(error).replace("--device", "--diffusion-engine-device")) from None


def _weights_in(model: Any) -> int:
    return sum(weight.numel() for weight in model.parameters())


@dataclass(frozen=True)
class Estimate:
    """Sizes count values, and `parts` turns them into bytes."""

    machine: Machine
    transformer: int
    adapter_per_rank: int
    blocks: int
    block_input: int
    """A block takes this many values for one image: its tokens and the prompt's, times the width."""
    encoders: int
    vae: int
    pixels: int
    group: int
    passes: int
    """A trained position takes this many."""
    reference: int
    optimizer_bytes: float
    has_ema: bool
    trains: bool
    overlaps: bool
    """The engine samples while the trainer works."""
    lora_rank: int
    ranks: int
    micro_batch: int
    recomputes: bool
    offloads_encoders: bool
    offloads_optimizer: bool
    offloads_reference: bool
    offloads_trainer: bool
    offloads_engine: bool

    @classmethod
    def of(cls, kind: DiffusionModel, context: RunContext, may_be_elsewhere: bool = False) -> "Estimate":
        """With `may_be_elsewhere`, --device-memory-gib describes GPUs that need not be on this machine."""
        config, files, engine = context.config, kind.pipeline, context.config.sections.get(EngineSettings.section)
        machine = Machine.described(config) if may_be_elsewhere else Machine.here(config, "trainer")
        is_apart = bool(engine and machine.is_gpu and engine.device not in (None, *_trainers_devices(config)))
        transformer, trains = files.without_weights(TRANSFORMER), "objective" in config.providers
        adapted = [transformer.get_submodule(name) for name in adapted_names(transformer, kind.family, config)]
        has_reference = (
            trains and config.reference_mode == "ref" and any("ref_" in own for own in context.trainer_inputs)
        )
        other = PipelineFiles(config.ref.load, "--ref-load") if config.ref.load else files
        is_regression = config.providers.get("objective") == ("sft_loss",)
        estimate = cls(
            machine=replace(machine, engine_is_apart=is_apart or config.providers["launcher"] != ("local",)),
            transformer=_weights_in(transformer),
            adapter_per_rank=sum(layer.in_features + layer.out_features for layer in adapted),
            blocks=sum(type(own).__name__ in transformer._no_split_modules for own in transformer.modules()),
            block_input=(kind.image_tokens + kind.prompt_tokens)
            * prod(transformer.config[key] for key in ("num_attention_heads", "attention_head_dim")),
            encoders=sum(_weights_in(files.without_weights(own)) for own in files.parts if "_encoder" in own),
            vae=_weights_in(files.without_weights("vae")),
            pixels=kind.settings.height * kind.settings.width,
            group=config.rollout.n_samples,
            passes=2 if kind.is_guided and not is_regression else 1,
            reference=_weights_in(other.without_weights(TRANSFORMER)) if has_reference else 0,
            optimizer_bytes=state_bytes(context)["adapter" if config.lora.rank else "matrix"],
            has_ema=config.ema.enabled,
            trains=trains and not config.debug.rollout_only,
            overlaps=config.rollout.max_staleness > 0 and not config.offload.rollout,
            lora_rank=config.lora.rank,
            ranks=config.train.rank_count,
            micro_batch=config.train.micro_batch_size or config.rollout.batch_size * config.rollout.n_samples,
            recomputes=config.train.recompute == "full",
            offloads_encoders=bool(engine and engine.offload_encoders),
            offloads_optimizer=config.optim.cpu_offload,
            offloads_reference=config.ref.cpu_offload,
            offloads_trainer=config.offload.train,
            offloads_engine=config.offload.rollout,
        )
        return (
            replace(estimate, recomputes=True) if config.train.recompute == "auto" and not estimate.fits else estimate
        )

    @classmethod
    def recomputes_in(cls, kind: DiffusionModel, context: RunContext) -> bool:
        if (choice := context.config.train.recompute) != "auto" or "objective" not in context.config.providers:
            return choice == "full"
        return cls.of(kind, context).recomputes

    def _engine(self) -> dict[str, tuple[float, float]]:
        size, stays = self.machine.itemsize, not (self.offloads_engine and self.machine.is_gpu)
        away = self.offloads_encoders and self.machine.is_gpu
        weights = (self.transformer + self.lora_rank * self.adapter_per_rank) * size
        frozen = (self.encoders + self.vae) * size
        decoded = self.pixels * _DECODING * (1 if self.machine.is_gpu else self.group)
        working = max(self.group * self.block_input * _WORKING, decoded) * size
        return {
            "engine's transformer": (weights, weights * stays),
            "text encoders and VAE": (frozen, frozen * (self.overlaps if away else stays)),
            "engine's activations": (working, working * self.overlaps),
        }

    def _trainer(self) -> dict[str, tuple[float, float]]:
        size, is_gpu = self.machine.itemsize, self.machine.is_gpu
        trained = self.lora_rank * self.adapter_per_rank or self.transformer
        # FSDP2 shards the float32 weights themselves. One rank has a narrow copy beside them.
        weights = self.transformer * size * bool(self.lora_rank or self.ranks == 1)
        masters = 4 * bool(self.lora_rank or self.ranks > 1 or size < 4)
        on_host = self.offloads_optimizer and is_gpu
        state = masters * (self.ranks > 1) if on_host else masters + self.optimizer_bytes + 4 * self.has_ema
        # On a CPU all ranks share one memory.
        share, copies = (self.ranks, 1) if is_gpu else (1, self.ranks)
        resting = not (self.offloads_trainer and is_gpu)
        kept = self.blocks * KEPT_PER_BLOCK
        per_pass = self.blocks * self.passes + KEPT_PER_BLOCK if self.recomputes else kept * self.passes
        reference = self.reference * size / share
        return {
            "trainer's transformer": (weights / share * resting, weights / share),
            "masters, optimizer, EMA": (trained * state / share * resting, trained * state / share),
            "gradients": (0, trained * 4 / share),
            "reference": (reference * resting * (not (self.offloads_reference and is_gpu)), reference),
            "trainer's activations": (0, self.micro_batch * self.block_input * per_pass * size * copies),
        }

    @property
    def devices(self) -> dict[str, dict[str, tuple[float, float]]]:
        """It holds each device's parts, with their bytes while sampling and while training."""
        trainer = self._trainer() if self.trains else {}
        if self.machine.engine_is_apart and trainer:
            return {"engine's device": self._engine(), "trainer's GPU": trainer}
        return {"GPU" if self.machine.is_gpu else "machine": self._engine() | trainer}

    @property
    def peak(self) -> float:
        return max(sum(phase) for parts in self.devices.values() for phase in zip(*parts.values(), strict=True))

    @property
    def fits(self) -> bool:
        return self.peak <= self.machine.memory

    def check(self) -> None:
        if self.fits:
            return
        ways = "".join(f"\n  {way}" for way in self._remedies())
        raise InputError(
            f"The run does not fit: it needs about {self.peak / GIB:.1f} GiB, and has {self.machine.memory / GIB:.1f}. "
            + (f"Any of these would fit:{ways}" if ways else "Use a smaller model or image, or more memory.")
        )

    def _remedies(self) -> list[str]:
        """Return the fewest flags that change no result if those suffice, and otherwise each with a larger change."""
        if harmless := self._fewest([]):
            return [harmless]
        lora = self._fewest([(f"--lora-rank {_LORA_RANK}", {"lora_rank": _LORA_RANK})]) if not self.lora_rank else None
        counts = range(self.ranks + 1, _MOST_GPUS + 1) if self.machine.is_gpu else ()
        sharded = (self._fewest([(f"--actor-num-gpus-per-node {count}", {"ranks": count})]) for count in counts)
        return list(filter(None, [lora, next(filter(None, sharded), None)]))

    def _fewest(self, needed: list[tuple[str, dict[str, Any]]]) -> str | None:
        optional: list[tuple[str, dict[str, Any]]] = [
            ("--recompute-granularity full", {"recomputes": True}),
            ("--micro-batch-size 1", {"micro_batch": 1}),
            ("--diffusion-offload-encoders", {"offloads_encoders": True}),
            ("--offload-train --offload-rollout", {"offloads_trainer": True, "offloads_engine": True}),
            ("--optimizer-cpu-offload", {"offloads_optimizer": True}),
        ]
        for chosen in (own for count in range(len(optional) + 1) for own in combinations(optional, count)):
            if replace(self, **{key: own for _, change in (*needed, *chosen) for key, own in change.items()}).fits:
                return " ".join(flags for flags, _ in (*needed, *chosen))
        return None

    def lines(self) -> Iterator[str]:
        dtype = "float32" if self.machine.itemsize == 4 else "bfloat16"
        own, others = self.transformer / 1e9, (self.encoders + self.vae) / 1e9
        yield f"{own:.2f} billion parameters in the transformer and {others:.2f} beside it, in {dtype}."
        for name, parts in self.devices.items():
            totals = tuple(map(sum, zip(*parts.values(), strict=True)))
            yield f"\n{f'GiB of the {name}':<28}{_SAMPLING:>12}{_TRAINING:>12}"
            for part, row in (*parts.items(), (f"total, of {self.machine.memory / GIB:.1f}", totals)):
                yield f"{part:<28}" + "".join(f"{size / GIB:>12.1f}" for size in row)
        yield "\nActivations are recomputed in the backward pass." if self.recomputes else ""
        self.check()
        yield "It fits. These figures are calculated, not measured."


def _trainers_devices(config: Config) -> list[str]:
    first = int(index) if (index := config.model.device.partition(":")[2]).isdecimal() else 0
    return [f"cuda:{first + rank}" for rank in range(config.train.ranks_per_node)] + ["cuda"] * (first == 0)
