"""Every hook. A hook is synchronous and runs once per process.

A provider hook returns a `Provider`, or a list of them. The slot's protocol says what the provider's factory builds.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import pluggy

from miles_core.config.schema import Config
from miles_core.config.translation import Flags
from miles_core.specs.providers import Command, Provider

hookspec = pluggy.HookspecMarker("miles")
hookimpl = pluggy.HookimplMarker("miles")


@hookspec
def miles_rollout() -> Provider | list[Provider]:
    """Offer a `source` of prompts, an `episode` that plays one trajectory, or a `schedule` that decides when."""


@hookspec
def miles_reward() -> Provider | list[Provider]:
    """Offer a `reward` for an episode or a group. The chosen ones are summed by weight."""


@hookspec
def miles_reward_function(path: str) -> Provider | None:
    """Offer the `reward` that a function's dotted path stands for, under that name. A later plugin's offer wins."""


@hookspec
def miles_filter() -> Provider | list[Provider]:
    """Offer a `filter` that keeps, drops or retries a scored group. The first refusal wins."""


@hookspec
def miles_loss() -> Provider | list[Provider]:
    """Offer an `advantage`, a `shaping` of it, an importance `correction`, an `objective`, or a `loss_term` beside it.

    Each names what it reads of a sequence in an attribute `inputs`: `entropy`, `old_logprobs`, `importance`, or
    what a role provides, such as `ref_logprobs`, `teacher_logprobs` and `values`.
    """


@hookspec
def miles_eval() -> Provider | list[Provider]:
    """Offer an `evaluator` of the live policy or of a snapshot."""


@hookspec
def miles_weight_sync() -> Provider | list[Provider]:
    """Offer a `transport` that carries named tensors from the trainer to the engine."""


@hookspec
def miles_model() -> Provider | list[Provider]:
    """Offer a kind of `model`, a `renderer` of chats, or a `role` that stands beside the actor."""


@hookspec
def miles_backend() -> Provider | list[Provider]:
    """Offer an `engine` that samples, a `trainer` that learns, its `optimizer`, or a `launcher` of its ranks.

    `numerics` replaces the arithmetic of the engine `torch` and the trainers `torch` and `fsdp`.
    """


@hookspec
def miles_observer() -> Provider | list[Provider]:
    """Offer an `observer` of the run's events. One that fails does not stop the run."""


@hookspec
def miles_commands() -> Command | list[Command]:
    """Add commands to `miles`."""


@hookspec
def miles_flags(flags: Flags) -> None:
    """Translate, accept, refuse or advise on the flags of a command line. Later plugins go first.

    If one adds a `--plugin`, that is loaded, and all are called again with the line as it then is.
    """


@hookspec
def miles_defaults(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return other defaults for any settings, by key. `given` has those that the user or the recipe set, which win.

    A later plugin's go before an earlier one's, and those of `@hookimpl(trylast=True)` before both.
    """


@hookspec
def miles_check_config(config: Config) -> Iterable[str] | None:
    """Refuse a config that this plugin cannot work with: raise `InputError`, or yield a message for each problem.

    It runs before any model loads, and even if other problems were found, so that all are reported at once.
    """


@hookspec
def miles_worker_setup(config: Config) -> None:
    """Prepare a process of the run, the driver included, before its providers are built."""
