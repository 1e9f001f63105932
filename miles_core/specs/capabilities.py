"""A capability is what a provider's object may have besides its slot's protocol. Having the members is enough.

Inherit a capability, as in `class MyEngine(capabilities.OffloadingEngine)`, to have mypy check it.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeGuard, TypeVar

from miles_core.specs.launcher import Launcher
from miles_core.specs.optimizer import WeightKind
from miles_core.specs.providers import Provider
from miles_core.specs.roles import StepBatches
from miles_core.specs.rollout import Policy
from miles_core.specs.trainer import Gap, SequenceLoss, Trace, Trainer, Update
from miles_core.types.episodes import Group, Prompt, Segment
from miles_core.types.sequences import TrainingSequence

if TYPE_CHECKING:
    from torch import Tensor

C = TypeVar("C")


def implements(value: object, capability: type[C]) -> TypeGuard[C]:
    """Say whether the object has all the members of a capability, even if only through `__getattr__`."""
    return all(has_member(value, name) for name in members(capability))


def has_member(value: object, name: str) -> bool:
    """The empty method that a class inherits from a protocol does not count, nor one that needs an instance."""
    if isinstance(value, type) and inspect.isfunction(inspect.getattr_static(value, name, None)):
        return False
    return hasattr(value, name) and not str(getattr(getattr(value, name), "__module__", "")).startswith(
        f"{__package__}."
    )


def members(capability: type) -> list[str]:
    return [name for name in (*capability.__annotations__, *vars(capability)) if not name.startswith("_")]


class Stateful(Protocol):
    """Checkpoints keep its state, which must be JSON with text keys."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class Reporting(Protocol):
    """Its numbers are logged with each step."""

    def step_metrics(self) -> Mapping[str, float]: ...


class Closing(Protocol):
    """It is closed when the run ends, also after an error."""

    def close(self) -> Awaitable[None] | None: ...


class OutcomeWatching(Protocol):
    """This source is told what became of each prompt that it gave, as a curriculum needs."""

    def on_outcome(self, group: Group, outcome: Literal["trained", "filtered", "failed"], /) -> None:
        """The group has been played and settled. If it is to be trained on, that has yet to happen."""


class PromptChecking(Protocol):
    """This reward vets each row before the run starts."""

    def check_prompt(self, prompt: Prompt, /) -> None:
        """Raise ValueError for a row that it could never score."""


class ReadingInputs(Protocol):
    """This loss provider names the loss inputs that it reads of a sequence."""

    @property
    def inputs(self) -> Collection[str]: ...


class GivingReturns(Protocol):
    """This advantage also says what a critic is to learn. It is asked right after its advantages."""

    def returns(self, sequences: Sequence[TrainingSequence], /) -> list[float] | list[Tensor]: ...


class SkippingObjective(Protocol):
    """If this is true, the objective or loss term has no loss or gradient where all advantages are zero.

    Such sequences are skipped if that holds for the whole loss.
    """

    vanishes_with_advantages: bool


class ApplyingTerms(Protocol):
    """This objective applies the loss terms that it names, such as `kl`, in its own way. The core does not add them."""

    own_terms: Collection[str]


class ShapingRewards(Protocol):
    """This shaping changes the rewards."""

    def rewards(self, sequences: Sequence[TrainingSequence], /) -> list[float]: ...


class ShapingAdvantages(Protocol):
    """This shaping changes the advantages."""

    def advantages(self, sequences: Sequence[TrainingSequence], /) -> list[float] | list[Tensor]: ...


class BySequence(Protocol):
    """This correction says whether a sequence's weights depend on nothing else, which can save a forward pass."""

    by_sequence: bool


class ProbingModel(Protocol):
    """This kind of model serves --weights-probe, although it has no tokenizer."""

    async def sample_probe(self, policy: Policy, /) -> Segment:
        """Sample a few positions of a fixed input, which the trainer then scores too."""


class EstimatingModel(Protocol):
    """This kind of model answers `miles estimate` itself."""

    def estimate(self) -> Iterator[str]:
        """Yield the lines to print, and then raise `InputError` if the run does not fit."""


class LearningRole(Protocol):
    """This role changes with each step."""

    def learn(self, trainer: Trainer, step: StepBatches, /) -> Mapping[str, float]:
        """Update it after the actor, and return metrics. A restarted trainer is given the same call again."""


class SavedRole(Protocol):
    """Checkpoints keep this role's own tensors. All ranks are given the same folder, which is the role's alone."""

    def save(self, folder: Path, /) -> None: ...

    def load(self, folder: Path, /) -> None: ...


class CheckedRole(Protocol):
    """This role is checked before each checkpoint, as the actor is."""

    def fault(self, trainer: Trainer, sequences: list[TrainingSequence], /) -> str | None:
        """Say how its outputs on recent samples show that it has diverged, as in "values are not finite"."""


class RecordingRole(Protocol):
    """Whether this role needs a record depends on the model or the backends. It is asked even while it is idle."""

    def records(self, engine: Provider, trainer: Provider, /) -> Collection[str]:
        """Return those of the engine's records that this run needs, or raise `InputError`. No weights are loaded."""


class WeightsRole(Protocol):
    """This role is other weights for the actor's model. They are checked, and exported under the role's name."""

    def swapped_in(self, trainer: Trainer, /) -> AbstractContextManager[None]:
        """Within the block, the trainer scores, names and exports these weights."""


class AskingEngine(Protocol):
    """This engine can lose a part, whose replacement has no weights."""

    async def needs_weights(self) -> None:
        """Return when that has happened. The core then publishes the current version again."""


class ReloadingEngine(Protocol):
    """One such engine serves all snapshot evaluations."""

    async def load_folder(self, folder: Path, /) -> None:
        """Take the weights of a Hugging Face folder."""


class AdapterEngine(Protocol):
    """This engine can apply a LoRA adapter beside the starting weights, where rounding cannot swallow an update."""

    async def load_adapter(self, tensors: Mapping[str, Tensor], /) -> bool:
        """Take it while paused, as an `AdapterTrainer` names it, or return False to be sent merged weights."""


class StreamingEngine(Protocol):
    """This engine can take a version's weights a few at a time, so that no process holds a second copy of all."""

    async def load_some_weights(self, tensors: Mapping[str, Tensor], /) -> Collection[str]:
        """Do as `load_weights` does. The other weights come in further calls, before `resume`."""


class TurnTakingEngine(Protocol):
    """If this is true, the engine is paused for each training, and stays so until it has the new weights."""

    takes_turns: bool


class OffloadingEngine(Protocol):
    """This engine serves --offload-rollout."""

    async def offload(self) -> None:
        """Free its memory, while paused."""

    async def onload(self) -> None:
        """Make room for weights again. `resume` restores the rest."""


class CheckingEngine(Protocol):
    """This engine serves --check-weight-update-equal. Both calls come while it is paused."""

    async def begin_check(self, folder: Path, /) -> None:
        """Note what the folder's weights are to it, and overwrite its own."""

    async def end_check(self) -> Collection[str]:
        """Name the tensors that now differ from the folder's."""


class TracingEngine(Protocol):
    """This engine helps to find the layer behind a gap."""

    async def trace(self, prompt: list[int], response: list[int], /) -> Trace:
        """Compute a sequence, given as its `prefix_key`, in the way that it was sampled."""


class DistributedTrainer(Protocol):
    """If this is true, the trainer may have several ranks.

    It finds torch.distributed's default group formed and its GPU current when it starts. Its weights are read from
    the first rank, though all ranks go through `named_weights`.
    """

    distributed: bool


class AdapterTrainer(Protocol):
    """This trainer can publish its LoRA adapter without the weights."""

    def named_adapter(self) -> Iterator[tuple[str, Tensor]]:
        """Yield `LAYER.lora_A.weight` and `LAYER.lora_B.weight`, scaled so that B @ A is added to `LAYER.weight`.

        Any weights that the starting adapter replaces come too.
        """


class OffloadingTrainer(Protocol):
    """This trainer serves --offload-train. While offloaded, it is still asked to save, export and name its weights."""

    def offload(self) -> None: ...

    def onload(self) -> None: ...


class BackgroundSavingTrainer(Protocol):
    """If this is true, `save` may be called on another thread, so that an engine in its process samples meanwhile."""

    saves_on_any_thread: bool


class TracingTrainer(Protocol):
    """This trainer helps to find the layer behind a gap."""

    def trace(self, keys: list[int], /) -> Trace:
        """Compute a sequence, given as its `prefix_key`, in the way that it is trained on."""


class CriticTrainer(Protocol):
    """This trainer has the feature `critic`: started with the input `values`, it scores them with `config.critic`."""

    def update_critic(self, sequences: list[TrainingSequence], loss: SequenceLoss, lr: float, /) -> Update:
        """Do as `update` does, but give the loss `new_values`."""


class EmaTrainer(Protocol):
    """This trainer has the feature `ema`: it keeps an EMA of the trained weights if `config.ema.enabled`."""

    def update_average(self, decay: float, /) -> None: ...

    def swap_average(self) -> None:
        """Exchange the EMA with the weights, bit for bit."""


class FrozenModelTrainer(Protocol):
    """This trainer has the feature `frozen_models`: it holds further models for any role."""

    def add_frozen(self, name: str, path: str, /, *, adapter: str | None = None, cpu_offload: bool = False) -> None:
        """Load a model as it starts. `score(sequences, name)` then gives that model's log-probs."""


class SplittingOptimizer(Protocol):
    """This optimizer's work can be divided, which saves memory. Any other runs on one rank, with all the weights."""

    def splits_into(self, kind: WeightKind, /) -> Literal["rows", "weights"]:
        """Say which parts of such weights get the same update alone: each whole weight, or any slice `weight[a:b]`."""


class GapWatching(Protocol):
    """These numerics are told of any difference between engine and trainer."""

    async def on_gap(self, gap: Gap, /) -> None:
        """Raise an error that describes it, as the update was left out."""


class ClusterLauncher(Protocol):
    """This launcher also places other workers, such as an engine's servers."""

    def reserve(self, name: str, gpus: int, beside: int | None = None, /) -> Launcher:
        """Return the launcher of one worker with that many GPUs, which is the same for the same name.

        With `beside`, the worker shares the GPUs of the trainer from that rank on.
        """


class ThreadedWorker(Protocol):
    """This worker shares its thread with other parts of the run."""

    async def call_beside(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        """Do as `call` does, but on a thread of its own."""


class RestartableWorker(Protocol):
    """This worker is a process of its own. Only such workers are restarted when they die or hang."""

    async def end(self) -> None:
        """Kill the process."""
