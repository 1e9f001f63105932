"""The `RunContext` of one process."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miles_core.plugins.parts import Part, Parts
from miles_core.plugins.plan import Plan
from miles_core.rollout.rewards import RewardSum
from miles_core.specs.capabilities import RecordingRole, implements
from miles_core.specs.context import RunContext
from miles_core.specs.launcher import Launcher, Rank
from miles_core.specs.model import ModelKind
from miles_core.specs.optimizer import Stepper, WeightKind
from miles_core.specs.text import ModelInfo, Renderer
from miles_core.specs.trainer import Numerics
from miles_core.storage.blobs import BLOBS, BlobStore
from miles_core.training.loss import StepLoss
from miles_core.training.stepper import OptimizerStepper
from miles_core.training.truncation import replays_kept_sets
from miles_core.training.worker import Worker
from miles_core.types.attachments import check_kind
from miles_core.types.episodes import Sampling
from miles_core.types.errors import InputError, blame
from miles_core.types.kept_sets import KeptSets

if TYPE_CHECKING:
    from torch import Tensor


class Context(RunContext):
    def __init__(
        self,
        plan: Plan,
        started: datetime | None = None,
        folder: Path | None = None,
        for_evaluation: bool = False,
        blobs: BlobStore | None = None,
    ) -> None:
        self.config, self.folder, self.for_evaluation = plan.config, folder, for_evaluation
        self.started, self.parts = started or datetime.now(), Parts(plan, self)
        self._plan, self._blobs = plan, blobs or (BlobStore(folder / BLOBS) if folder else BlobStore.temporary())

    @property
    def kind(self) -> Part[ModelKind]:
        return self.parts.one("model")

    @cached_property
    def model(self) -> ModelInfo:
        with self.kind.blame():
            info = self.kind.value.info()
        if info is None:
            raise InputError(f"{self.kind.label} has no tokenizer, but a part of this run works on text or tokens.")
        return info

    @cached_property
    def sampling(self) -> Sampling:
        with self.kind.blame():
            return self.kind.value.sampling()

    @property
    def renderer(self) -> Renderer:
        renderer: Renderer = self.parts.one("renderer").value
        return renderer

    @property
    def blobs(self) -> BlobStore:
        return self._blobs

    def check_attachments(self, kind: str) -> None:
        unused = {"engine": self.config.train_only, "trainer": self.for_evaluation or self.config.debug.rollout_only}
        for slot in (slot for slot in unused if slot in self.config.providers and not unused[slot]):
            (own,) = self._plan.chosen(slot)
            check_kind(kind, own.provider.attachments, f"The {own}")
            if own.provider.check_attachments is not None:
                with blame(f"The {own}"):
                    own.provider.check_attachments(kind, self)

    @cached_property
    def records(self) -> frozenset[str]:
        names, config = set(self._plan.records), self.config
        if "objective" in config.providers and not (config.train_only or self.for_evaluation):
            (engine,), (trainer,) = self._plan.chosen("engine"), self._plan.chosen("trainer")
            for role in self.parts.all("role"):
                with role.blame():
                    if implements(role.value, RecordingRole):
                        names.update(role.value.records(engine.provider, trainer.provider))
            if (
                config.rollout.is_truncated
                and KeptSets.RECORD in engine.provider.records
                and replays_kept_sets(self._plan)
            ):
                names.add(KeptSets.RECORD)
        return frozenset(names)

    @cached_property
    def trainer_inputs(self) -> frozenset[str]:
        return StepLoss(self.parts).roles.trainer_inputs if "objective" in self.config.providers else frozenset()

    @cached_property
    def launcher(self) -> Launcher:
        launcher: Launcher = self.parts.one("launcher").value
        return launcher

    @property
    def numerics(self) -> Numerics | None:
        return next((part.value for part in self.parts.all("numerics")), None)

    def built(self, slot: str) -> list[Any]:
        return [part.value for part in self.parts.all(slot)]

    def stepper(self, weights: Mapping[str, Tensor], kinds: Mapping[str, WeightKind]) -> Stepper:
        return OptimizerStepper(self.parts.one("optimizer"), self.config.optim, weights, kinds)

    @cached_property
    def rewards(self) -> RewardSum:
        return RewardSum(self.parts.all("reward"), self.config)

    @property
    def flags(self) -> dict[str, Any]:
        values = self._plan.actual_values
        return {
            setting.flag: values.get(setting.key, setting.default) != setting.default
            if setting.is_switch
            else values.get(setting.key, setting.default)
            for setting in self._plan.plugins.catalog
        }

    def evaluation_parts(self, model: Path | None) -> Parts:
        """Return new parts that serve evaluations alone, and load that model in place of the starting one."""
        plan = self._plan.on_model(str(model)) if model else self._plan
        own = Context(plan, self.started, self.folder, True, self._blobs)
        # A snapshot has the run's tokenizer and limits, and its servers the run's cluster.
        vars(own).update({name: value for name, value in vars(self).items() if name == "model"}, launcher=self.launcher)
        own.trainer_inputs = self.trainer_inputs
        return own.parts

    def new_worker(self, rank: Rank) -> Worker:
        """Build a rank's worker, whose parts are its own even in the driver's process."""
        return Worker(Context(self._plan, self.started, self.folder, False, self._blobs).parts, self.folder, rank)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._plan, self.started, self.folder, self.for_evaluation, self._blobs
        # The roles that decide them may be objects, which stay in this process.
        return _in_another_process, arguments, {"records": self.records, "trainer_inputs": self.trainer_inputs}


def _in_another_process(plan: Plan, *arguments: Any) -> Context:
    plan.prepare_process()
    return Context(plan, *arguments)
