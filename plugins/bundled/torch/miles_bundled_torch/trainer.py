"""The built-in trainer: one device, and every role."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch
from loguru import logger
from miles_bundled_vision import vision_settings
from torch import Tensor

from miles_bundled_torch import colocation, preparing
from miles_bundled_torch.arithmetic import Work, best_rate
from miles_bundled_torch.comparison import choose_path
from miles_bundled_torch.exporting import adapter_scales, plain_weights, write_adapter_alone, write_model
from miles_bundled_torch.logprobs import KeptSetFinder, TokenScorer, ValueScorer
from miles_bundled_torch.memory.fitting import check_fit
from miles_bundled_torch.models import CausalModel, Prepare, stored_buffers
from miles_bundled_torch.optimizer import MasterOptimizer, Optimizer, in_text_only_class
from miles_bundled_torch.optimizer_needs import try_optimizer
from miles_bundled_torch.placement import choose_device, choose_dtype, return_cached_memory
from miles_bundled_torch.prefix_tree import PrefixTree
from miles_bundled_torch.recomputation import recompute_layers
from miles_bundled_torch.routes import RoutingTally, route_shape
from miles_bundled_torch.settings import TorchSettings
from miles_bundled_torch.tracing import tracing
from miles_core import (
    Config,
    InputError,
    KeptSets,
    Numerics,
    RunContext,
    SequenceLoss,
    Tally,
    Trainer,
    TrainingSequence,
    Update,
    balanced,
    capabilities,
)

T = TypeVar("T")
_HOST, _SCALES, _WITH_TOWER = torch.device("cpu"), "adapter-scales.json", "with-vision-tower"


class TorchTrainer(
    Trainer,
    capabilities.AdapterTrainer,
    capabilities.BackgroundSavingTrainer,
    capabilities.CriticTrainer,
    capabilities.EmaTrainer,
    capabilities.FrozenModelTrainer,
    capabilities.OffloadingTrainer,
    capabilities.TracingTrainer,
):
    saves_on_any_thread = True

    def __init__(self, settings: TorchSettings, context: RunContext) -> None:
        config, self._context, self._numerics = context.config, context, context.numerics
        assert config.model.path is not None
        self._config, self._path = config, config.model.path
        self._dtype = choose_dtype(config)
        self._scorers: dict[str, TokenScorer] = {}
        """It holds the scorer of each input that is not the actor's."""
        self._on_host: set[CausalModel] = set()
        self._critic_optimizer: Optimizer | None = None

    def start(self, inputs: frozenset[str]) -> None:
        config, self._with_entropy = self._config, "entropy" in inputs
        try_optimizer(self._context, _HOST if config.optim.cpu_offload else choose_device(config))
        check_fit(self._context, "trainer", inputs)
        self._actors_inputs = {"old_logprobs", "entropy", KeptSets.RECORD}
        # The frozen ones first, so that those which wait on the host have left when the actor arrives.
        for name, role in (("ref_logprobs", config.ref), ("teacher_logprobs", config.teacher)):
            if name == "ref_logprobs" and config.reference_mode == "lora_base":
                self._actors_inputs.add(name)
            elif name in inputs:
                self.add_frozen(
                    name, role.load or self._path, adapter=role.lora_adapter_path, cpu_offload=role.cpu_offload
                )
        self._model, self._optimizer = self._start_trained(self._path, preparing.as_actor, self._numerics)
        self._actor = TokenScorer(self._model, config)
        colocation.lend(config, self._model.module)
        self._rate = best_rate(self._model.device, self._dtype, torch.get_num_threads())
        if config.ema.enabled:
            self._optimizer.keep_average()
        if "values" in inputs:
            critic, self._critic_optimizer = self._start_trained(
                config.critic.load or self._path, preparing.as_critic, None
            )
            self._scorers["values"] = ValueScorer(critic, config)

    def add_frozen(self, name: str, path: str, /, *, adapter: str | None = None, cpu_offload: bool = False) -> None:
        # With the actor's arithmetic, a reference that equals the actor has no divergence from it.
        numerics = self._numerics if name == "ref_logprobs" else None
        model = self._load(path, numerics, partial(preparing.as_frozen, adapter), all_trained=False)
        choose_path(model, "trainer", self._config.rollout.max_context_len)
        if adapter is None and numerics is self._numerics:
            model.tower.share_features()
        self._scorers[name] = TokenScorer(model, self._config)
        if cpu_offload:
            self._on_host.add(model)
            model.move(_HOST)

    def _start_trained(
        self, path: str, role: Callable[[Config, Any, Any], None], numerics: Numerics | None
    ) -> tuple[CausalModel, Optimizer]:
        model = self._load(path, numerics, partial(role, self._config), all_trained=not self._config.lora.rank)
        optimizer = self._optimizer_of(model)
        choose_path(model, "trainer", self._config.rollout.max_context_len)
        if numerics is self._numerics:
            model.tower.share_features()
        recompute_layers(model, self._config, optimizer.lacking_gradient_bytes)
        return model, optimizer

    def _load(self, path: str, numerics: Numerics | None, prepare: Prepare, all_trained: bool) -> CausalModel:
        dtype = torch.float32 if all_trained else self._dtype
        return CausalModel(path, self._context, dtype, numerics, prepare=prepare)

    def _optimizer_of(self, model: CausalModel) -> Optimizer:
        return MasterOptimizer(model.module, self._dtype, self._context)

    def _scores(
        self, scorer: TokenScorer, sequences: list[TrainingSequence], with_entropy: bool
    ) -> Iterator[dict[int, Tensor]]:
        """This rank's micro-batches, by index."""
        for batch in scorer.micro_batches(sequences, balanced(sequences, 1)[0]):
            yield dict(zip(batch, scorer.score([sequences[index] for index in batch], with_entropy), strict=True))

    @property
    def _is_first_rank(self) -> bool:
        return True

    def _from_all_ranks(self, own: T) -> list[T]:
        return [own]

    @torch.no_grad()
    def score(self, sequences: list[TrainingSequence], name: str) -> list[Tensor]:
        if name not in self._scorers and name not in self._actors_inputs:
            raise InputError(f"The trainer has no model that gives the input {name!r}.")
        scorer, wants_entropy, tally = self._scorers.get(name, self._actor), name == "entropy", Tally(sequences)
        if finds := name == KeptSets.RECORD:
            scorer = KeptSetFinder(self._model, self._config)
        scorer.route_shape = route_shape(sequences) if finds or name in ("old_logprobs", "entropy") else None
        with ExitStack() as afterwards:
            if scorer.model in self._on_host:
                afterwards.callback(scorer.model.move, _HOST)
                scorer.model.move(scorer.model.device)
            if name == "ref_logprobs" and scorer is self._actor:
                from miles_bundled_torch.lora import switched_off

                afterwards.enter_context(switched_off(self._model.module))
            for batch in self._scores(scorer, sequences, wants_entropy):
                for index, rows in batch.items():
                    tally.add(index, rows.T if finds else rows[int(wants_entropy)])
        return tally.finish(self._from_all_ranks)[0]

    def _backward(
        self, scorer: TokenScorer, sequences: list[TrainingSequence], loss: SequenceLoss, names: tuple[str, ...]
    ) -> tuple[list[Tensor], dict[str, float], list[Tensor]]:
        """`loss` gets the scorer's rows under those names. Return the first, the metrics, and any whole log-probs."""
        tally, whole = Tally(sequences), Tally(sequences)
        for batch in self._scores(scorer, sequences, "entropy" in names):
            shares = []
            for index, rows in batch.items():
                given = dict(zip(names, rows, strict=False))
                if "logprobs" in given and KeptSets.RECORD in sequences[index].records:
                    given["whole_logprobs"] = rows[2]
                share, metrics = loss(sequences[index].replace(**given))
                shares.append(share)
                tally.add(index, rows[0], metrics)
                whole.add(index, rows[2])
            torch.stack(shares).sum().backward()
        has_sets = any(KeptSets.RECORD in own.records for own in sequences)
        return *tally.finish(self._from_all_ranks), whole.finish(self._from_all_ranks)[0] if has_sets else []

    def update(self, sequences: list[TrainingSequence], loss: SequenceLoss, lr: float) -> Update:
        names = ("logprobs", "entropy") if self._with_entropy else ("logprobs",)
        work = self._actor.work = Work()
        self._actor.route_shape, self._actor.routing = route_shape(sequences), RoutingTally()
        seen, sums, whole = self._backward(self._actor, sequences, loss, names)
        pairs = [(s, own) for s, own in zip(sequences, seen, strict=True) if s.must_match is not None]
        if any((own != sequence.rollout_logprobs)[sequence.must_match].any() for sequence, own in pairs):
            return Update(math.nan, sums, seen)
        if self._model.routers:
            sums |= self._actor.routing.metrics(self._from_all_ranks, self._actor.route_shape is not None)
        tokens, ideal = zip(*self._from_all_ranks((work.tokens, work.flops(self._model) / self._rate)), strict=True)
        return Update(self._optimizer.step(lr), sums, seen, sum(tokens), fmean(ideal), whole)

    def update_critic(self, sequences: list[TrainingSequence], loss: SequenceLoss, lr: float) -> Update:
        assert self._critic_optimizer is not None
        seen, sums, _ = self._backward(self._scorers["values"], sequences, loss, ("new_values",))
        return Update(self._critic_optimizer.step(lr), sums, seen)

    def update_average(self, decay: float) -> None:
        self._optimizer.update_average(decay)

    def swap_average(self) -> None:
        self._optimizer.swap_average()

    @torch.no_grad()
    def trace(self, keys: list[int]) -> dict[str, list[int]]:
        self._model.routers.replayed = None
        with tracing(self._model.module) as trace:
            self._model.with_full_weights(lambda: PrefixTree([keys], self._model).hidden_states([keys]))
        return trace

    def _full_weights(self, as_masters: bool, wanted: Callable[[str], object] = bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the actor's parameters on the first rank: as float32 masters, or as it computes with them."""
        masters, named = self._optimizer.masters if as_masters else {}, self._model.module.named_parameters()
        return ((name, masters.get(name, own).detach()) for name, own in named if wanted(name))

    def named_adapter(self) -> Iterator[tuple[str, Tensor]]:
        from miles_bundled_torch import lora

        model = self._model
        own = self._full_weights(True, partial(lora.is_in_adapter, model.module))
        for name, weight in lora.as_published(model.module, own):
            yield model.checkpoint_name(name) if ".lora_" in name else name, weight.to(self._dtype)

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        model = self._model
        # Adapters are merged as for an export, so that the two round alike.
        weights = plain_weights(model.module, self._full_weights(as_masters=self._config.lora.rank > 0))
        yield from model.in_checkpoint_form((name, weight.to(self._dtype)) for name, weight in weights)
        yield from model.in_checkpoint_form(stored_buffers(model.module).items())

    def offload(self) -> None:
        self._move(_HOST)
        return_cached_memory(self._model.device)

    def onload(self) -> None:
        self._move(self._model.device)

    def _move(self, device: torch.device) -> None:
        for scorer in (self._actor, *self._scorers.values()):
            if scorer.model not in self._on_host:
                scorer.model.move(device)
        for optimizer in filter(None, (self._optimizer, self._critic_optimizer)):
            optimizer.move(device)

    def save(self, folder: Path) -> None:
        self._optimizer.save(folder)
        if vision_settings(self._config).train_tower:
            (folder / _WITH_TOWER).touch()
        if self._config.lora.rank:
            (folder / _SCALES).write_text(json.dumps(adapter_scales(self._model.module)))
        if self._critic_optimizer is not None:
            (folder / "critic").mkdir(exist_ok=True)
            self._critic_optimizer.save(folder / "critic")

    def load(self, folder: Path, *, weights_only: bool) -> None:
        if (has_tower := (folder / _WITH_TOWER).exists()) != vision_settings(self._config).train_tower:
            raise InputError(
                f"The checkpoint {folder} was trained with{'' if has_tower else 'out'} --vision-train-tower."
            )
        self._optimizer.load(folder, weights_only)
        if self._config.lora.rank:
            own, stored = adapter_scales(self._model.module), json.loads((folder / _SCALES).read_text())
            if {name: stored.get(name) or stored.get(in_text_only_class(name)) for name in own} != own:
                raise InputError(
                    f"The adapter in {folder} has another scale. Give its --lora-alpha and --lora-adapter-path."
                )
        if self._critic_optimizer is not None and (folder / "critic").is_dir():
            self._critic_optimizer.load(folder / "critic", weights_only)
        elif self._critic_optimizer is not None:
            logger.warning("The checkpoint has no critic, so that starts untrained.")

    def export(self, folder: Path) -> None:
        weights = self._full_weights(as_masters=True)
        try:
            if self._is_first_rank:
                write = write_adapter_alone if self._config.export.adapter_only else write_model
                write(folder, self._model, weights)
        finally:
            # Sharded trainers gather as they go, so every rank must go all the way.
            for _ in weights:
                pass
