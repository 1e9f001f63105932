"""What runs in each rank of the trainer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miles_core.errors import InputError, MilesError, PluginError
from miles_core.plugins.plan import Plan
from miles_core.run.context import RunContext
from miles_core.run.seeding import seed_global_generators
from miles_core.training.exports import what_is_missing
from miles_core.training.loss import ReducedObjective, value_loss
from miles_core.training.process_group import ProcessGroup
from miles_core.training.protocols import Rank, Update
from miles_core.training.sequences import TrainingSequence

if TYPE_CHECKING:
    from torch import Tensor


class Worker:
    def __init__(self, plan: Plan, folder: Path | None, rank: Rank) -> None:
        if folder is not None and not folder.is_dir():
            raise InputError(f"Rank {rank.index}, on {rank.host}, does not see {folder}. --save to a shared folder.")
        self._config = plan.config
        self._rank, self._group = rank, ProcessGroup(rank, plan.config.train.timeout)
        self._parts = RunContext(plan, folder=folder).parts
        self._trainer = self._parts.one("trainer")
        self._is_distributed = getattr(self._trainer.value, "distributed", False)
        if rank.count > 1 and not self._is_distributed:
            raise InputError(f"{self._trainer.label} has one rank, not {rank.count}. Use --train-backend fsdp.")
        if rank.gpus:
            import torch

            torch.cuda.set_device(rank.gpus[0])
        if plan.config.offload.train:
            self._trainer.require("--offload-train", "offload", "onload")
        corrections = partial(self._parts.all, "correction")
        self._losses = [ReducedObjective(objective, corrections) for objective in self._parts.all("objective")]
        self._is_between_steps = True

    def listen(self) -> tuple[str, int] | None:
        return self._group.listen() if self._is_distributed else None

    def join(self, host: str, port: int) -> None:
        self._group.join(host, port)

    def forward(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Only the first rank's result is sent back."""
        with self._trainer.blame():
            result = getattr(self._trainer.value, method)(*arguments, **keywords)
        return None if self._rank.index else result

    def forward_on(self, averaged: bool, method: str, *arguments: Any) -> Any:
        with self._holding(averaged):
            return self.forward(method, *arguments)

    @contextmanager
    def _holding(self, averaged: bool) -> Iterator[None]:
        if averaged:
            self.forward("swap_average")
        try:
            yield
        finally:
            if averaged:
                self.forward("swap_average")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """A `MilesError`, from the trainer or from its loss, refuses a change. Any other may come half way."""
        before, self._is_between_steps = self._is_between_steps, False
        try:
            yield
        except (InputError, PluginError) as error:
            is_of_the_trainer = str(error).startswith(self._trainer.label)
            if not is_of_the_trainer or isinstance(error.__cause__, MilesError):
                self._is_between_steps = before
            raise

    def update_critic(self, sequences: list[TrainingSequence], lr: float) -> Any:
        with self._changing():
            return self.forward("update_critic", sequences, partial(value_loss, self._config.critic.value_clip), lr)

    def update(self, sequences: list[TrainingSequence], lr: float, seed: int | None = None) -> Update:
        if seed is not None:
            seed_global_generators(seed)
        with self._changing():
            update: Update = self.forward("update", sequences, self._losses[0], lr)
        return update

    def update_average(self, decay: float) -> None:
        with self._changing():
            self.forward("update_average", decay)

    def end_step(self) -> tuple[dict[str, float], dict[str, Any]]:
        """The metrics and the states of this rank's providers. The driver's corrections see the whole step."""
        report = self._parts.step_metrics(but_for="correction"), self.provider_states()
        self._is_between_steps = True
        return report

    def is_between_steps(self) -> bool:
        """Whether nothing has changed the trainer since the last step ended."""
        return self._is_between_steps

    def provider_states(self) -> dict[str, Any]:
        return self._parts.state_dict()

    def load_provider_states(self, states: dict[str, Any]) -> None:
        self._parts.load_state_dict(states)

    def send_weights(self, sender: Callable[[Iterator[tuple[str, Tensor]]], Any]) -> tuple[Any, list[str]]:
        """The sender's result on rank 0, and the name of every weight, whether or not the sender took it."""
        names, averaged = [], self._config.ema.is_published

        def weights() -> Iterator[tuple[str, Tensor]]:
            with self._trainer.blame(), self._holding(averaged):
                for name, tensor in self._trainer.value.named_weights():
                    names.append(name)
                    # A sender may keep a view until after the actor is back.
                    yield name, tensor.clone() if averaged else tensor

        stream = weights()
        try:
            result = None if self._rank.index else sender(stream)
        finally:
            # Sharded trainers gather as they go, so every rank must go all the way.
            for _ in stream:
                pass
        return result, names

    def load(self, folder: Path, weights_only: bool) -> None:
        self.forward("load", folder, weights_only=weights_only)

    def what_export_lacks(self, folder: Path) -> str | None:
        return None if self._rank.index else what_is_missing(folder, self._config.model.trust_remote_code)

    def close(self) -> None:
        asyncio.run(self._parts.close())
        self._group.leave()
        # An error may still refer to this worker, while another needs the memory.
        del self._trainer, self._losses
