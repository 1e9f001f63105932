"""The loop's only handle on training."""

from __future__ import annotations

import dataclasses
import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from miles_core.config.schema import Config
from miles_core.errors import MilesError
from miles_core.rollout.episodes import Group, derive_seed
from miles_core.training.agreement import Exactness, fresh_tokens, logprob_gap
from miles_core.training.cell import TrainerCell
from miles_core.training.learning_rate import learning_rate
from miles_core.training.loss import StepLoss
from miles_core.training.protocols import Trace, Update
from miles_core.training.recovery import Recovery
from miles_core.training.sequences import TrainingSequence, sequences_of, split_into_updates, with_each
from miles_core.training.soundness import Diverged, fault_of_logprobs, fault_of_values, within_budget
from miles_core.training.worker import Worker

if TYPE_CHECKING:
    from torch import Tensor

Batches = dict[int, list[TrainingSequence]]
"""By the number of their update."""
_PROVIDER_STATES = "providers.json"


class TrainerController:
    """Without a cell, as under --debug-rollout-only, nothing is trained, sent or written."""

    def __init__(self, config: Config, cell: TrainerCell | None, loss: StepLoss | None, folder: Path | None) -> None:
        self.version = 0
        """The training steps behind the trainer's weights."""
        self._config, self._cell, self._loss = config, cell, loss
        self.exactness: Exactness | None = None
        self.witnesses: list[TrainingSequence] = []
        """What `check_weights` scores: some of the last step's sequences."""
        self._checked_version = 0
        # Of the first rank's providers, as the last two steps ended and at the checkpoint.
        self._provider_states: dict[int, dict[str, Any]] = {}
        self._saved_version = 0
        if cell is not None:
            inputs = loss.inputs if loss else frozenset[str]()
            # To a trainer, the average is the actor with other weights.
            inputs -= {"ref_logprobs"} if config.ref.mode == "ema" else set()
            self._recovery = Recovery(cell, inputs, config.train.max_restarts, folder)

    @property
    def has_weights(self) -> bool:
        return self._cell is not None

    async def start(self) -> None:
        if self._cell is not None:
            await self._recovery.restore()
            self._provider_states[0] = await self._call("give its providers' state", Worker.provider_states)
            self._recovery.begin_at(0, None, self._provider_states[0])

    async def _call(self, purpose: str, function: Callable[..., Any], *arguments: Any) -> Any:
        assert self._cell is not None
        return await self._recovery.surviving(partial(self._cell.call, purpose, function, *arguments))

    async def _change(self, purpose: str, *call: Any) -> Any:
        """A call that a restarted trainer must be given again."""
        result = await self._call(purpose, *call)
        self._recovery.note_call(*call)
        return result

    async def load(self, folder: Path, version: int) -> None:
        if self._cell is not None:
            await self._call("load a checkpoint", Worker.load, folder, self._loss is None)
            states = json.loads((folder / _PROVIDER_STATES).read_bytes()) if self._loss else {}
            await self._call("load its providers' state", Worker.load_provider_states, states)
            self.version, self._provider_states = version, {version: states}
            self.restarts_from(folder)

    def restarts_from(self, folder: Path) -> None:
        """A checkpoint holds the trainer as it is now."""
        self._saved_version = self.version
        self._recovery.begin_at(self.version, (folder, self._loss is None), self._provider_states[self.version])

    async def holds(self, version: int) -> bool:
        """Whether the trainer is exactly as that step left it."""
        if self._cell is None or version != self.version or not self._recovery.is_ready:
            return False
        ask = partial(self._cell.call_all, "say where it is", Worker.is_between_steps)
        return all(await self._recovery.surviving(ask))

    async def go_back_to(self, version: int) -> None:
        """To one of the last two steps, or to the checkpoint's."""
        await self._recovery.go_back_to(version)
        self.version, self._checked_version = version, self._saved_version

    async def check_weights(self) -> None:
        """Raise `Diverged` unless all that is trained gives sound outputs. The trainer must not be offloaded."""
        if self._cell is None or self._loss is None or self._checked_version == self.version:
            return
        import torch

        temperature = self._config.rollout.temperature
        roles = {"actor": (False, "old_logprobs")}
        roles |= {"average": (True, "old_logprobs")} if self._config.ema.enabled else {}
        roles |= {"critic": (False, "values")} if "values" in self._loss.inputs else {}
        for role, (averaged, name) in roles.items():
            scores = await self._call(f"check the {role}", Worker.forward_on, averaged, "score", self.witnesses, name)
            found = torch.cat([own[sequence.mask] for own, sequence in zip(scores, self.witnesses, strict=True)])
            if fault := fault_of_values(found) if role == "critic" else fault_of_logprobs(found, temperature):
                raise Diverged(self.version, role, fault)
        self._checked_version = self.version

    async def train(self, groups: list[Group], total_steps: int) -> dict[str, float]:
        if self._cell is None or self._loss is None:
            return {}
        config, count = self._config, self._config.updates_per_step
        trains_actor = self.version >= config.critic.only_steps
        # Entropy comes with the gradient pass, and so do the old log-probs when there is only one.
        to_score = (self._loss.inputs - {"entropy", "old_logprobs"} | self._loss.early_inputs) - {"importance"}
        if count > 1 or not trains_actor:
            to_score |= {"old_logprobs"}
        sequences = sequences_of(groups)
        witnesses = within_budget(sequences, config.train.max_tokens)
        scores = {name: await self._input(sequences, name) for name in sorted(to_score)}
        sequences = self._loss.prepare(with_each(sequences, **scores))
        fresh = [fresh_tokens(sequence, self.version, config) for sequence in sequences]
        before = [sequence.old_logprobs for sequence in sequences] if "old_logprobs" in to_score else []
        if self.exactness:
            await self.exactness.check(sequences, before, fresh)

        parts = split_into_updates(sequences, count, config.loss)
        batches = {self.version * count + index: part for index, part in enumerate(parts) if part}
        metrics = await self._train_actor(batches, total_steps * count, before, fresh) if trains_actor else {}
        self._loss.review(sequences, before)
        if "values" in self._loss.inputs:
            metrics |= await self._train_critic(batches, total_steps * count)
        if config.ema.enabled:
            metrics["train/ema_decay"] = decay = config.ema.decay(self.version + 1)
            await self._change("update the average", Worker.update_average, decay)
        metrics |= logprob_gap(sequences, before, fresh)
        metrics |= await self._end_step(self._cell)
        self.witnesses = witnesses or self.witnesses
        if self._cell.is_apart:
            metrics["train/restarts"] = self._recovery.restarts
        return metrics

    async def _end_step(self, cell: TrainerCell) -> dict[str, float]:
        """Returns the metrics of the ranks' providers, each a mean over the ranks that report it."""
        reports = await self._recovery.surviving(partial(cell.call_all, "end a step", Worker.end_step))
        self.version, self._recovery.restarts_in_a_row = self.version + 1, 0
        self._recovery.note_call(Worker.end_step)
        self._recovery.note_end_of(self.version)
        needed = self._provider_states.keys() & {self._saved_version, self.version - 1}
        self._provider_states = {v: self._provider_states[v] for v in needed} | {self.version: reports[0][1]}
        rows = [metrics for metrics, _ in reports]
        return {name: fmean(row[name] for row in rows if name in row) for own in rows for name in own}

    async def _input(self, sequences: list[TrainingSequence], name: str) -> list[Tensor]:
        averaged = name == "ref_logprobs" and self._config.ref.mode == "ema"
        asked = "old_logprobs" if averaged else name
        scores: list[Tensor] = await self._call(
            f"compute {name}", Worker.forward_on, averaged, "score", sequences, asked
        )
        return scores

    async def _train_actor(
        self, batches: Batches, total_updates: int, before: list[Tensor], fresh: list[Tensor]
    ) -> dict[str, float]:
        """Where the gradient pass sees the sampling weights, its log-probs go into `before`."""
        assert self._cell is not None
        config, updates, started = self._config, list[Update](), time.perf_counter()
        # Its schedule begins when it does.
        skipped = config.critic.only_steps * config.updates_per_step
        for number, part in batches.items():
            if self.exactness and not updates:
                part = with_each(part, must_match=fresh[: len(part)])
            # Ranks in other processes must draw alike, and again after a restart.
            seed = derive_seed(config.run.seed, "update", number) if self._cell.is_apart else None
            rate = learning_rate(config.optim, number - skipped, total_updates - skipped)
            updates.append(await self._change("finish an update", Worker.update, part, rate, seed))
            if len(updates) == 1:
                before[: len(part)] = updates[0].logprobs
                if self.exactness:
                    await self.exactness.check(part, before, fresh)
        first_rate = learning_rate(
            config.optim, self.version * config.updates_per_step - skipped, total_updates - skipped
        )
        metrics = _means(updates, "train/") | {"train/lr": first_rate}
        if computed := sum(update.computed_tokens for update in updates):
            metrics["perf/train_computed_tokens"] = computed
        if ideal := sum(update.ideal_seconds for update in updates):
            metrics["perf/train_mfu"] = ideal / (time.perf_counter() - started)
        return metrics

    async def _train_critic(self, batches: Batches, total_updates: int) -> dict[str, float]:
        optim, peak = self._config.optim, self._config.critic.lr
        if peak is not None:
            optim = dataclasses.replace(optim, lr=peak, min_lr=min(peak, optim.min_lr))
        updates = [
            await self._change("update the critic", Worker.update_critic, part, learning_rate(optim, n, total_updates))
            for n, part in batches.items()
        ]
        return _means(updates, "train/value_")

    async def score(self, sequences: list[TrainingSequence]) -> list[Tensor]:
        """Log-probs under the weights that engines get."""
        call = Worker.forward_on, self._config.ema.is_published, "score", sequences, "old_logprobs"
        logprobs: list[Tensor] = await self._call("score a probe", *call)
        return logprobs

    async def trace(self, token_ids: list[int]) -> Trace:
        trace: Trace = await self._call("trace a sequence", Worker.forward, "trace", token_ids)
        return trace

    async def update_weights(self, again: bool = False) -> int | None:
        """The version that was sent to the engine, or None if nothing was. `again` repeats one that was sent."""
        if self._cell is None:
            return None
        return await self._recovery.surviving(partial(self._cell.update_weights, self.version, again))

    async def set_offloaded(self, offloaded: bool) -> None:
        if self._cell is not None and offloaded != self._recovery.is_offloaded:
            method = "offload" if offloaded else "onload"
            await self._call(method, Worker.forward, method)
            self._recovery.is_offloaded = offloaded

    async def save(self, folder: Path) -> None:
        if self._cell is not None:
            await self._write(folder, "save a checkpoint", Worker.forward, "save")
            (folder / _PROVIDER_STATES).write_text(json.dumps(self._provider_states[self.version]))

    async def export(self, folder: Path, averaged: bool) -> None:
        await self._write(folder, "export the model", Worker.forward_on, averaged, "export")

    async def check_export(self, folder: Path) -> None:
        if lacking := await self._call("check its export", Worker.what_export_lacks, folder):
            raise MilesError(f"The trainer's export is not a whole model, so it was not kept: {lacking}.")

    async def _write(self, folder: Path, purpose: str, *call: Any) -> None:
        if (cell := self._cell) is None:
            return
        earlier = set(folder.glob("*"))

        async def write() -> None:
            # What a lost trainer left half written.
            for path in set(folder.glob("*")) - earlier:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            await cell.call(purpose, *call, folder)

        await self._recovery.surviving(write)

    async def close(self) -> None:
        if self._cell is not None:
            self._recovery.close()
            await self._cell.close()


def _means(updates: list[Update], prefix: str) -> dict[str, float]:
    rows = [update.metrics | {"grad_norm": update.grad_norm} for update in updates]
    return {prefix + name: fmean(row.get(name, 0.0) for row in rows) for name in rows[0]}
