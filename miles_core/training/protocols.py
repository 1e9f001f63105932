"""What the providers on the training side build."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from miles_core.training.sequences import TrainingSequence

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Advantage(Protocol):
    """Sees the whole step. Returns, per sequence, a number or one per response token.

    One that reads `values` also has `returns(sequences)`, which gives in the same way what the critic is to learn.
    """

    def __call__(self, sequences: Sequence[TrainingSequence], /) -> list[float] | list[Tensor]: ...


class Shaping(Protocol):
    """Sees the whole step, and has one or both of these methods. Filters and logs keep the plain reward."""

    def rewards(self, sequences: Sequence[TrainingSequence], /) -> list[float]:
        """New rewards, for the advantage to start from."""

    def advantages(self, sequences: Sequence[TrainingSequence], /) -> list[float] | list[Tensor]:
        """New advantages, from the sequences' `advantages`."""


class Correction(Protocol):
    """Sees the whole step. Returns, per sequence, an importance weight or one per response token.

    `by_sequence = True` says that a sequence's weights depend on nothing else. That can save a forward pass.
    """

    def __call__(self, sequences: Sequence[TrainingSequence], /) -> list[float] | list[Tensor]: ...


@dataclass(frozen=True)
class TokenLoss:
    """One value per response token. The core masks and averages the loss, and the metrics in the same way."""

    loss: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)


class Objective(Protocol):
    """A pure function of one sequence. Its tensors are on the CPU, and hold zeros at masked positions."""

    def __call__(self, sequence: TrainingSequence, /) -> TokenLoss: ...


class SequenceLoss(Protocol):
    """What a trainer minimises the plain sum of: one sequence's share of the update's loss, and of its metrics."""

    def __call__(self, sequence: TrainingSequence, /) -> tuple[Tensor, dict[str, Tensor]]: ...


@dataclass(frozen=True)
class Update:
    grad_norm: float
    """Before clipping."""
    metrics: dict[str, float]
    """Summed over the sequences."""
    logprobs: list[Tensor]
    """Per sequence, from before the update, on the CPU. Of a critic, its values."""
    computed_tokens: int = 0
    """How many went through the model, on all ranks. 0 if they are not counted."""
    ideal_seconds: float = 0.0
    """What the model's arithmetic would take at the devices' best rate. 0 if it is not known."""


class Trainer(Protocol):
    """One rank. Every rank gets each call with the same arguments, and returns the result of all of them.

    With `distributed = True` it may have several ranks, and finds torch.distributed's default group formed and its
    GPU current when it starts. Its weights are then read from the first rank, though all go through `named_weights`.

    For --offload-train it has `offload()` and `onload()`. Between them it is still asked to save, export and name
    its weights.

    Its provider names in `features` what else it does:
    `teacher`: it scores `teacher_logprobs` with `config.teacher`.
    `role_adapters`, `role_offload`: it heeds `lora_adapter_path`, or `cpu_offload`, of the reference and the teacher.
    `lora`: it heeds `config.lora`, names and exports merged weights, and knows the reference `lora_base`.
    `critic`: it scores `values`, and has `update_critic`, which is like `update` but gives the loss `new_values`.
    `ema`: it keeps an average if `config.ema.enabled`. `update_average(decay)` advances it, and `swap_average()`
    exchanges it with the weights, bit for bit.
    """

    def start(self, inputs: frozenset[str], /) -> None:
        """Load the models that these loss inputs need, or raise `InputError`."""

    def score(self, sequences: list[TrainingSequence], name: str, /) -> list[Tensor]:
        """An input such as `old_logprobs`, without gradient, on the CPU."""

    def update(self, sequences: list[TrainingSequence], loss: SequenceLoss, lr: float, /) -> Update:
        """One optimizer step. `loss` is given each sequence with `logprobs`, and `entropy` if that is an input.

        An error of `loss`, or a `MilesError` such as for a gradient that is not finite, must leave the weights and
        the optimizer as they were, since the core then saves them.
        """

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """What the engine must hold, under the names that a Hugging Face checkpoint has."""

    def save(self, folder: Path, /) -> None: ...

    def load(self, folder: Path, /, *, weights_only: bool) -> None: ...

    def export(self, folder: Path, /) -> None:
        """Write the model as transformers loads it."""


Trace = dict[str, list[int]]
"""By module, in the order in which they finish: a digest of its output at each position."""


@dataclass(frozen=True)
class Gap:
    """The first token to which the engine and the trainer, with the same version, gave different log-probs."""

    sequence: TrainingSequence
    place: int
    """In the response."""
    trainer_logprob: float
    count: int
    """Of all such tokens."""
    traces: Callable[[], Awaitable[tuple[Trace, Trace]]]
    """The engine's and the trainer's, as each computes this sequence again, alone, up to that token."""


class Numerics(Protocol):
    """Arithmetic that gives a token the same bits in any batch. SGLang answers it with its deterministic mode.

    With `async on_gap(gap)`, it is told of any difference between engine and trainer, and must raise.
    """

    def adapt(self, module: Any, device: torch.device, dtype: torch.dtype, /) -> None:
        """Replace operations in a transformers model that is yet to be moved there, or raise `InputError`."""

    def attention(self, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, scale: float, /) -> Tensor:
        """Without gradient. All are [sequence, head, token, width], and a query sees the keys up to its position.

        `positions` is [sequence, token], and does not fall along a sequence. Query heads may share key heads.
        """

    def log_softmax(self, logits: Tensor, /) -> Tensor:
        """Of float32 rows."""


@dataclass(frozen=True)
class Rank:
    """Where a worker is."""

    index: int = 0
    count: int = 1
    host: str = "127.0.0.1"
    """The address at which the others reach it."""
    gpus: tuple[int, ...] = ()
    """Its CUDA devices, as its process numbers them."""


class WorkerHandle(Protocol):
    """One in another process also has `async end()`, which kills it. Only those can be restarted."""

    async def call(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        """Run `function(worker, *arguments)`, after earlier calls and on their thread. It may raise `WorkerLost`.

        Function, arguments, result and any `MilesError` can be pickled.
        """


class Launcher(Protocol):
    """Places the trainer's `config.train.rank_count` ranks. Its `close()` ends the workers.

    One that manages a cluster also has `reserve(name, gpus, beside=None)`, which returns the launcher of one worker
    with that many GPUs, the same for the same name. With `beside`, it shares those of the trainer from that rank on.
    """

    async def launch(self, build: Callable[[Rank], Any], /) -> Sequence[WorkerHandle]:
        """Make each rank's worker with `build`, which can be pickled. A restart calls it again."""
