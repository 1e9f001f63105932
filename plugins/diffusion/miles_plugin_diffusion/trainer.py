"""The trainer `diffusion`: the pipeline's transformer on one device. The engine has encoded the prompts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy
import torch
from miles_bundled_torch import lora
from miles_bundled_torch.optimizer import MasterOptimizer, Optimizer
from miles_bundled_torch.optimizer_needs import try_optimizer
from miles_bundled_torch.placement import choose_device, choose_dtype, choose_threads, return_cached_memory
from torch import Tensor

from miles_core import InputError, RunContext, SequenceLoss, Tally, Trainer, TrainingSequence, Update, capabilities
from miles_plugin_diffusion import exporting, positions
from miles_plugin_diffusion.adapter import add_adapter
from miles_plugin_diffusion.kind import DiffusionModel
from miles_plugin_diffusion.memory import Estimate
from miles_plugin_diffusion.pipeline_files import PipelineFiles
from miles_plugin_diffusion.positions import NEGATIVE, PROMPT, Step
from miles_plugin_diffusion.prediction import predict

T = TypeVar("T")
_HOST = torch.device("cpu")
_OF_THE_REFERENCE = {"ref_logprobs", "ref_velocity"}


class DiffusionTrainer(Trainer, capabilities.AdapterTrainer, capabilities.EmaTrainer, capabilities.OffloadingTrainer):
    def __init__(self, context: RunContext) -> None:
        self._context, self._config = context, context.config
        self._kind: DiffusionModel = context.built("model")[0]
        self._dtype = choose_dtype(context.config)
        self._reference: Any = None

    def start(self, inputs: frozenset[str]) -> None:
        config, self._device = self._config, choose_device(self._config)
        if "entropy" in inputs:
            raise InputError("The loss reads the entropy, but that of a denoising step does not depend on the weights.")
        torch.set_num_threads(choose_threads(config, "trainer"))
        try_optimizer(self._context, _HOST if config.optim.cpu_offload else self._device)
        self._inputs = {"old_logprobs", "old_velocity", *(inputs & _OF_THE_REFERENCE)}
        if inputs & _OF_THE_REFERENCE and config.reference_mode != "lora_base":
            files = PipelineFiles(config.ref.load, "--ref-load") if config.ref.load else self._kind.pipeline
            self._reference = self._placed(files.load_transformer(self._dtype))
            if config.ref.cpu_offload:
                self._reference.to(_HOST)
        self._actor = self._placed(self._load_actor())
        self._optimizer = self._optimizer_of(self._actor)
        if config.ema.enabled:
            self._optimizer.keep_average()

    def _load_actor(self) -> Any:
        config = self._config
        actor = self._kind.pipeline.load_transformer(self._dtype if config.lora.rank else torch.float32)
        parameters = dict(actor.named_parameters())
        self._buffers = exporting.on_the_host(own for own in actor.state_dict().items() if own[0] not in parameters)
        for name in self._buffers:
            # The engine computes with them in this type, and exports get them as they were.
            actor.get_buffer(name).data = actor.get_buffer(name).to(self._dtype)
        if config.lora.rank:
            add_adapter(actor, self._kind.family, config, config.lora.alpha)
        else:
            actor.requires_grad_(True)
        if Estimate.recomputes_in(self._kind, self._context):
            actor.enable_gradient_checkpointing()
        # The optimizer tells the head from the other matrices by this.
        actor.get_output_embeddings = lambda: getattr(actor, "proj_out", None)
        return actor

    def _placed(self, transformer: Any) -> Any:
        for weight in transformer.parameters():
            # Copied, or it would go on reading the checkpoint's file.
            weight.data = weight.data.to(self._device, copy=True)
        return transformer.to(self._device)

    def _optimizer_of(self, transformer: Any) -> Optimizer:
        return MasterOptimizer(transformer, self._dtype, self._context)

    def _from_all_ranks(self, own: T) -> list[T]:
        return [own]

    def _micro_batches(self, sequences: list[TrainingSequence], indices: list[int]) -> list[list[int]]:
        """Only prompts of one length share a pass, so that none needs padding."""
        alike, size = defaultdict(list), self._config.train.micro_batch_size or max(1, len(indices))
        for index in indices:
            alike[tuple((name, own.shape) for name, own in _texts_of(sequences[index]).items())].append(index)
        return [some[start : start + size] for some in alike.values() for start in range(0, len(some), size)]

    def _passes(self, model: Any, sequences: list[TrainingSequence]) -> Iterator[dict[int, tuple[Tensor, Tensor]]]:
        """Yield this rank's micro-batches, with the log-prob and the velocity of each sequence by its index."""
        for batch in self._micro_batches(sequences, trained_indices(sequences)):
            yield self._forward(model, sequences, batch)

    def _forward(
        self, model: Any, sequences: list[TrainingSequence], batch: list[int]
    ) -> dict[int, tuple[Tensor, Tensor]]:
        chosen = [sequences[index] for index in batch]
        latents, targets, rows = (
            torch.cat([own.recorded(name) for own in chosen]).to(self._device) for name in positions.RECORDS
        )
        encoded = list(map(_texts_of, chosen))
        texts = {name: torch.from_numpy(numpy.concatenate([own[name] for own in encoded])) for name in encoded[0]}
        velocities = predict(self._kind.family, model, self._dtype, latents, step := Step(*rows.T), texts)
        results = step.logprob(latents, velocities, targets).cpu().split(1), velocities.cpu().split(1)
        return dict(zip(batch, zip(*results, strict=True), strict=True))

    @torch.no_grad()
    def score(self, sequences: list[TrainingSequence], name: str) -> list[Tensor]:
        if name not in self._inputs:
            raise InputError(f"The trainer has no model that gives the input {name!r}.")
        model, tally = self._actor, Tally(sequences)
        with ExitStack() as afterwards:
            if name in _OF_THE_REFERENCE and self._reference is None:
                afterwards.enter_context(lora.switched_off(model))
            elif name in _OF_THE_REFERENCE:
                model = self._reference
                if self._config.ref.cpu_offload:
                    afterwards.callback(model.to, _HOST)
                    model.to(self._device)
            for batch in self._passes(model, sequences):
                for index, (logprob, velocity) in batch.items():
                    tally.add(index, velocity if name.endswith("_velocity") else logprob)
        return tally.finish(self._from_all_ranks)[0]

    def update(self, sequences: list[TrainingSequence], loss: SequenceLoss, lr: float) -> Update:
        tally = Tally(sequences)
        for batch in self._passes(self._actor, sequences):
            shares = []
            for index, (logprob, velocity) in batch.items():
                share, metrics = loss(sequences[index].replace(logprobs=logprob, velocity=velocity))
                shares.append(share)
                tally.add(index, logprob, metrics)
            torch.stack(shares).sum().backward()
        seen, sums = tally.finish(self._from_all_ranks)
        return Update(self._optimizer.step(lr), sums, seen)

    def update_average(self, decay: float) -> None:
        self._optimizer.update_average(decay)

    def swap_average(self) -> None:
        self._optimizer.swap_average()

    def _masters(self, wanted: Callable[[str], object] = bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the actor's whole parameters on the first rank. Those that are trained are float32."""
        masters, named = self._optimizer.masters, self._actor.named_parameters()
        return ((name, masters.get(name, own).detach()) for name, own in named if wanted(name))

    def _factors(self) -> Iterator[tuple[str, Tensor]]:
        return lora.as_published(self._actor, self._masters(lambda name: ".lora_" in name))

    def _merged(self) -> Iterator[tuple[str, Tensor]]:
        return lora.merged(self._actor, self._masters())

    def named_adapter(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.to(self._dtype)) for name, weight in self._factors())

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.to(self._dtype)) for name, weight in self._merged())

    def offload(self) -> None:
        self._move(_HOST)
        return_cached_memory(self._device)

    def onload(self) -> None:
        self._move(self._device)

    def _move(self, device: torch.device) -> None:
        self._actor.to(device)
        if self._reference is not None and not self._config.ref.cpu_offload:
            self._reference.to(device)
        self._optimizer.move(device)

    def save(self, folder: Path) -> None:
        self._optimizer.save(folder)

    def load(self, folder: Path, *, weights_only: bool) -> None:
        self._optimizer.load(folder, weights_only)

    def export(self, folder: Path) -> None:
        # Every rank must go through the weights, as sharded ones are gathered on the way. Only the first gets any.
        if factors := exporting.on_the_host(self._factors()):
            exporting.write_adapter(folder, factors)
        if not self._config.export.adapter_only and (weights := exporting.on_the_host(self._merged())):
            exporting.write_transformer(folder, self._kind.pipeline, weights | self._buffers)


def trained_indices(sequences: list[TrainingSequence]) -> list[int]:
    for sequence in (own for own in sequences if len(own.mask) > 1):
        raise InputError(f"A segment of group {sequence.group} has several positions. Make them with `segments_of`.")
    return [index for index, own in enumerate(sequences) if own.mask.any()]


def _texts_of(sequence: TrainingSequence) -> dict[str, Any]:
    return {name: own[0].values for name, own in sequence.records.items() if name.startswith((PROMPT, NEGATIVE))}
