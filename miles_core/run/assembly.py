"""Building a run from its plan. What can be checked without loading weights is built first."""

from __future__ import annotations

import asyncio
import dataclasses
import math
import tempfile
from collections.abc import AsyncIterator, Sized
from contextlib import asynccontextmanager
from pathlib import Path

from loguru import logger

from miles_core.errors import InputError, MilesError
from miles_core.evaluation.dispatch import Evaluation
from miles_core.evaluation.players import EvalPlayers
from miles_core.plugins.plan import Plan
from miles_core.rollout.episodes import Group, Prompt, Segment
from miles_core.rollout.policy import Policy
from miles_core.rollout.rollouts import Player, Rollouts
from miles_core.run.checkpoints import Checkpoint
from miles_core.run.context import RunContext
from miles_core.run.identities import FrozenModels, Identities
from miles_core.run.write_errors import writing
from miles_core.training.agreement import Exactness
from miles_core.training.cell import TrainerCell
from miles_core.training.controller import TrainerController
from miles_core.training.loss import StepLoss
from miles_core.training.protocols import Trace
from miles_core.training.roles import check_vocabularies
from miles_core.training.sequences import sequences_of
from miles_core.training.soundness import Diverged
from miles_core.weights.handover import Handover
from miles_core.weights.publisher import Publisher

# Nonsense, since a token that a model is sure of has a log-prob of 0 under any weights.
_PROBE_TEXT, _PROBE_TOKENS = "zq 84 kv, the", 3


class Assembly:
    """The parts of a run, wired together. `miles eval` fills fewer slots, and gets fewer parts."""

    controller: TrainerController
    handover: Handover

    def __init__(self, plan: Plan, context: RunContext, checkpoint: Checkpoint | None) -> None:
        self.plan, self.config, self.parts = plan, plan.config, context.parts
        self._context, self._checkpoint = context, checkpoint
        self.identities: Identities = {}
        """Of the models that a resume must find again, once `start` has returned."""
        config, parts = self.config, self.parts
        self._loss = StepLoss(parts, plan) if "objective" in config.providers else None
        generates = not config.train_only
        rewards = context.rewards
        self.observers = parts.all("observer")
        replays = config.debug.load_rollout_data is not None
        self._source = None if replays else next(iter(parts.all("source")), None)
        self._engine = parts.one("engine") if generates else None
        if self._engine is not None and config.offload.rollout:
            self._engine.require("--offload-rollout", "offload", "onload")
        if self._engine is not None and config.weights.check_equal:
            self._engine.require("--check-weight-update-equal", "begin_check", "end_check")
        self.policy = Policy(self._engine, context.model, config.rollout.engine_timeout)
        player = Player(self.policy, parts.one("episode"), rewards, context)
        self.rollouts = Rollouts(player, self._source, parts.all("filter"), context)
        evaluators = parts.all("evaluator") if generates else []
        self._players = EvalPlayers(plan, context, self.policy)
        self.evaluation = Evaluation(evaluators, self._players.on, self.export, config.eval.timeout)
        self._sampling = player.sampling
        # Last, so that it is closed first and its episodes end while the engine is still there.
        self.schedules = parts.all("schedule")

    @classmethod
    @asynccontextmanager
    async def built(
        cls, plan: Plan, checkpoint: Checkpoint | None = None, folder: Path | None = None
    ) -> AsyncIterator[Assembly]:
        context = RunContext(plan, checkpoint.started if checkpoint else None, folder)
        assembly = None
        try:
            assembly = cls(plan, context, checkpoint)
            yield assembly
        finally:
            try:
                if assembly is not None:
                    await assembly._players.close()
                    if hasattr(assembly, "controller"):
                        await assembly.controller.close()
            except MilesError as error:
                logger.warning("{}", error)
            finally:
                await context.parts.close()

    def count_steps(self) -> int:
        """The most steps that the run can take. Filtered and failed prompts make an epoch shorter."""
        steps, epochs = self.config.train.steps, self.config.train.epochs
        source = self._source and self._source.value
        if epochs is not None and isinstance(source, Sized):
            by_epochs = math.ceil(epochs * len(source) / self.config.rollout.batch_size)
            return min(by_epochs, steps or by_epochs)
        if steps is None:
            raise InputError("--num-epoch needs a source of prompts with a length. Give --num-rollout.")
        return steps

    async def start(self, with_trainer: bool) -> None:
        """Load the models, and the checkpoint."""
        checkpoint = self._checkpoint
        if checkpoint is not None:
            await self._identify_models()
        cell, folder = None, self._context.folder
        if with_trainer:
            check_vocabularies(self.config, self.policy.model)
            timeout = self.config.train.timeout
            publisher = Publisher(self.parts.one("transport"), self._engine, timeout) if self._engine else None
            cell = TrainerCell(self.plan, folder, self.parts.one("launcher"), publisher)
        if checkpoint is not None and self._loss is not None:
            self.parts.load_state_dict(checkpoint.state["providers"])
            self.rollouts.ledger.load_state_dict(checkpoint.state["ledger"])
        self.controller = TrainerController(self.config, cell, self._loss, folder)
        for numerics in self.parts.all("numerics"):
            if hasattr(numerics.value, "on_gap"):
                self.controller.exactness = Exactness(numerics, self._traces)
        await self.controller.start()
        self.controller.witnesses = sequences_of([self._nonsense()]) if cell and self._loss else []
        if checkpoint is not None:
            await self._load(checkpoint)
        elif cell and self._loss and folder:
            # Only now, when the files have been downloaded and are in memory.
            await self._identify_models()
        self.handover = Handover(self.config, self.controller, self.policy, self._engine)
        await self.handover.make_room_for_engine()
        await self.policy.tell_engine("start")

    async def _identify_models(self) -> None:
        models = await asyncio.to_thread(FrozenModels, self.config, self._loss.inputs if self._loss else frozenset())
        if self._checkpoint is not None:
            await asyncio.to_thread(models.check_against, self._checkpoint.state, self._checkpoint.folder)
        self.identities = models.identities

    async def _load(self, checkpoint: Checkpoint) -> None:
        await self.controller.load(checkpoint.trainer_folder, checkpoint.step)
        try:
            await self.controller.check_weights()
        except Diverged as error:
            raise InputError(f"The checkpoint {checkpoint.folder} is of no use. {error} {checkpoint.remedy}") from None

    def _nonsense(self) -> Group:
        """A short text as an episode, for weights that have been trained on nothing in this process."""
        model = self.policy.model
        first, *rest = model.encode_prompt(_PROBE_TEXT)[: model.context_length]
        group = Group.start(0, Prompt(0, _PROBE_TEXT, [first]), 1, self._sampling, seed=0)
        group.episodes[0].segments = [Segment([first], rest, [0.0] * len(rest), [1] * len(rest), [-1] * len(rest))]
        group.episodes[0].reward = 0
        return group

    async def publish(self) -> None:
        await self.handover.publish()

    async def publish_first(self) -> None:
        if not (self.config.weights.check_equal and self._engine and self.controller.has_weights):
            return await self.publish()
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self._context.folder) as scratch:
            # The starting model is the better witness, as it has not been through the trainer.
            has_changed = self._checkpoint or self.config.lora.adapter_path
            folder = await self.export(Path(scratch)) if has_changed else self.policy.model.folder()
            await self.handover.publish(equal_to=folder)

    async def probe(self) -> dict[str, float]:
        """Engine against trainer on fresh tokens, for runs whose own tokens are stale. It needs equal versions."""
        if not self.handover.is_current:
            return {}
        model = self.policy.model
        prompt = Prompt(0, _PROBE_TEXT, model.encode_prompt(_PROBE_TEXT)[: model.context_length - 1])
        sampling = dataclasses.replace(self._sampling, max_tokens=_PROBE_TOKENS, stop=(), stop_token_ids=())
        group = Group.start(0, prompt, 1, sampling, seed=0)
        await self.handover.supplying(self.policy.generate(group.episodes[0], last=True))
        group.episodes[0].reward = 0
        (sequence,) = sequences_of([group])
        (logprobs,) = await self.controller.score([sequence])
        if self.controller.exactness:
            await self.controller.exactness.check([sequence], [logprobs], [sequence.mask])
        return {"weights/probe_logprob_max_diff": (logprobs - sequence.rollout_logprobs).abs().max().item()}

    async def _traces(self, prompt_ids: list[int], response_ids: list[int]) -> tuple[Trace, Trace]:
        sampled = await self.policy.tell_engine("trace", prompt_ids, response_ids)
        return sampled, await self.controller.trace(prompt_ids + response_ids)

    async def export(self, folder: Path) -> Path:
        """A Hugging Face folder of the weights that engines get: this one, or the starting model if nothing trains."""
        if not self.controller.has_weights:
            return Path(self.policy.model.path)
        await self._export(folder, self.config.ema.is_published)
        return folder

    async def export_all(self, folder: Path) -> None:
        """The actor and any average, each checked to be whole."""
        for part in ("", "ema") if self.config.ema.enabled else ("",):
            await self._export(folder / part, averaged=bool(part))
            await self.controller.check_export(folder / part)

    async def _export(self, folder: Path, averaged: bool) -> None:
        with writing(folder):
            await self.controller.export(folder, averaged)
            for each in filter(Path.is_dir, (folder, folder / "adapter")):
                self.policy.model.tokenizer.save_pretrained(each)
