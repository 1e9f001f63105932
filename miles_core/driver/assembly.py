"""Building a run from its plan, and starting it. What can be checked without loading weights comes first."""

from __future__ import annotations

import asyncio
import math
import tempfile
from collections.abc import AsyncIterator, Sized
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core.driver.context import Context
from miles_core.evaluation.dispatch import Evaluation
from miles_core.evaluation.runners import EvalRunners
from miles_core.plugins.parts import Part
from miles_core.plugins.plan import Plan
from miles_core.rollout.collector import Collector
from miles_core.rollout.policy import PolicyHandle
from miles_core.rollout.runner import EpisodeRunner
from miles_core.specs.capabilities import CheckingEngine, GapWatching, ProbingModel, implements
from miles_core.specs.model import ModelSource
from miles_core.specs.reporting import Observer
from miles_core.specs.rollout import Schedule
from miles_core.storage.checkpoints import Checkpoint
from miles_core.storage.identities import FrozenModels, Identities
from miles_core.training.agreement import Exactness
from miles_core.training.cell import TrainerCell
from miles_core.training.controller import TrainerController
from miles_core.training.loss import StepLoss
from miles_core.training.roles import Roles
from miles_core.training.soundness import Diverged
from miles_core.types.errors import InputError, MilesError
from miles_core.weights.exporter import Exporter
from miles_core.weights.offloader import Offloader
from miles_core.weights.probe import Probe, fixed_sequence
from miles_core.weights.publisher import Publisher

_NO_EPISODE: Part[Any] = Part(None, "none", "A command that plays no episodes")


class Assembly:
    """It holds the parts of a run, wired together. A command that does not train fills fewer slots, and gets fewer."""

    def __init__(self, context: Context, checkpoint: Checkpoint | None) -> None:
        self.context, self.plan, self.config, self.parts = context, context.parts.plan, context.config, context.parts
        self._checkpoint = checkpoint
        self.identities: Identities = {}
        """Once `start` has returned, it identifies the models that a resume must find again."""
        config, parts = self.config, self.parts
        self._loss = StepLoss(parts) if "objective" in config.providers else None
        self._roles = self._loss.roles if self._loss else Roles(parts, frozenset())
        self._prepare_model()
        self._build_rollout_side()
        self._build_training_side()
        self._eval_runners = EvalRunners(self._runner, context, parts, context.evaluation_parts)
        evaluators = [] if config.train_only else parts.all("evaluator")
        self.evaluation = Evaluation(evaluators, self._eval_runners.on, self.exporter.snapshot, config.eval.timeout)
        # Last, so that it is closed first and its episodes end while the engine is still there.
        self.schedules: list[Part[Schedule]] = parts.all("schedule")

    def _prepare_model(self) -> None:
        """This comes before the source, as a role's model may shorten the context."""
        with (kind := self.context.kind).blame():
            self._info = kind.value.info()
            for source in self._roles.models.values():
                kind.value.admit(source)
        self._sampling = self.context.sampling
        if self._info is None and self.config.weights.probe and not implements(kind.value, ProbingModel):
            raise InputError(f"{kind.label} has no tokens to probe with. Add --no-weights-probe.")

    def _build_rollout_side(self) -> None:
        config, context, parts = self.config, self.context, self.parts
        rewards = context.rewards
        self.observers: list[Part[Observer]] = parts.all("observer")
        self._source = None if config.debug.load_rollout_data else next(iter(parts.all("source")), None)
        engine = None if config.train_only else next(iter(parts.all("engine")), None)
        self._checking = None
        if engine is not None and config.weights.check_equal:
            self._checking = engine.require(CheckingEngine, "--check-weight-update-equal")
        self.policy = PolicyHandle(engine, context, context.records)
        episode = next(iter(parts.all("episode")), _NO_EPISODE)
        self._runner = EpisodeRunner(self.policy, episode, rewards, self._sampling, config.rollout.episode_timeout)
        self.rollouts = Collector(self._runner, self._source, parts.all("filter"), config)

    def _build_training_side(self) -> None:
        config, context, parts, cell, transport = self.config, self.context, self.parts, None, None
        # An evaluation needs a trainer only for weights that an engine cannot load by itself.
        needs_trainer = not config.debug.rollout_only if self._loss else self._checkpoint or config.lora.adapter_path
        if needs_trainer:
            transport = parts.one("transport") if self.policy.engine_part else None
            cell = TrainerCell(context.new_worker, parts.one("launcher"), config.train.timeout)
        self.controller = TrainerController(config, cell, self._loss, self._roles, context.kind, context.folder)
        self.offloader = Offloader(config.offload, self.controller, self.policy)
        self.publisher = Publisher(self.controller, self.policy, transport, self.offloader)
        self.exporter = Exporter(self.controller, context.kind, config.model.path)
        self.probe = Probe(self.controller, self.policy, self.publisher, self._sampling, context.kind)
        for numerics in (own for own in parts.all("numerics") if implements(own.value, GapWatching)):
            self.controller.exactness = Exactness(numerics, self.probe.traces)
        # A trainer that reads records can score only what an engine has sampled.
        if self._loss and self._info and not self.plan.records:
            self.controller.witnesses = [fixed_sequence(self._info)]

    @classmethod
    @asynccontextmanager
    async def built(
        cls, plan: Plan, checkpoint: Checkpoint | None = None, folder: Path | None = None
    ) -> AsyncIterator[Assembly]:
        context = Context(plan, checkpoint.started if checkpoint else None, folder)
        async with AsyncExitStack() as closing:
            closing.push_async_callback(context.parts.close)
            assembly = cls(context, checkpoint)
            closing.push_async_callback(assembly._close)
            yield assembly

    async def _close(self) -> None:
        try:
            await self._eval_runners.close()
            await self.controller.close()
        except MilesError as error:
            logger.warning("{}", error)

    def count_steps(self) -> int:
        """Return the most steps that the run can take. Filtered and failed prompts make an epoch shorter."""
        steps, epochs = self.config.train.steps, self.config.train.epochs
        source = self._source and self._source.value
        if epochs is not None and isinstance(source, Sized):
            by_epochs = math.ceil(epochs * len(source) / self.config.rollout.batch_size)
            return min(by_epochs, steps or by_epochs)
        if steps is None:
            raise InputError("--num-epoch needs a source of prompts with a length. Give --num-rollout.")
        return steps

    async def start(self) -> None:
        """Load the models, and the checkpoint."""
        if (checkpoint := self._checkpoint) is not None:
            await self._identify_models()
            if self._loss is not None:
                self.parts.load_state_dict(checkpoint.state["providers"])
                self.rollouts.ledger.load_state_dict(checkpoint.state["ledger"])
        await self.controller.start()
        if checkpoint is not None:
            await self._load(checkpoint)
        elif self.controller.has_weights and self._loss and self.context.folder:
            # Only now, when the files have been downloaded and are in memory.
            await self._identify_models()
        await self.offloader.make_room_for_engine()
        if (engine := self.policy.engine_part) is not None:
            await self.policy.call("start", engine.value.start)

    async def _identify_models(self) -> None:
        path, kind = self.config.model.path, self.context.kind
        sources = {"model": ModelSource(path, "--hf-checkpoint", is_trained=True)} if path else {}
        with kind.blame():
            accepted = self.config.run.accept_models
            models = await asyncio.to_thread(FrozenModels, sources | self._roles.models, kind.value, accepted)
        if self._checkpoint is not None:
            await asyncio.to_thread(models.check_against, self._checkpoint.state, self._checkpoint.folder)
        self.identities = models.identities

    async def _load(self, checkpoint: Checkpoint) -> None:
        await self.controller.load(checkpoint.trainer_folder, checkpoint.step)
        try:
            await self.controller.check_weights()
        except Diverged as error:
            raise InputError(f"The checkpoint {checkpoint.folder} is of no use. {error} {checkpoint.remedy}") from None

    async def publish_first(self) -> None:
        """Give the started engine the trainer's weights, and check them if --check-weight-update-equal asks."""
        if self._checking is None or not self.controller.has_weights:
            return await self.publisher.publish()
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.context.folder) as scratch:
            # The starting model is the better witness, as it has not been through the trainer.
            unchanged = None if self._checkpoint or self.config.lora.rank else self._info
            folder = unchanged.folder() if unchanged else await self.exporter.snapshot(Path(scratch))
            await self.publisher.publish_checked(self._checking, folder)
