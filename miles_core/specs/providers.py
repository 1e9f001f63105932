"""What a hook returns, and the slots that providers fill."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Collection
from dataclasses import KW_ONLY, dataclass
from typing import Any

from miles_core.specs.context import RunContext


def names_in(declared: Collection[str]) -> set[str]:
    """Take a lone name for what was meant, not for its letters."""
    return {declared} if isinstance(declared, str) else set(declared)


@dataclass(frozen=True)
class Provider:
    """A provider is one way to fill a slot.

    The factory is called with the provider's settings (None without a class) and the `RunContext`. What it builds
    has the slot's protocol, and may have capabilities such as `state_dict`, `step_metrics` and `close`.
    """

    name: str
    factory: Callable[[Any, RunContext], Any]
    _: KW_ONLY
    slot: str | None = None
    """It is needed where the hook has several slots."""
    settings: type | None = None
    """This is a frozen dataclass. Its section is its class variable `section`, or else the provider's name."""
    reads: tuple[type, ...] = ()
    """It reads these further settings classes, each with a `section`, through `Config.section`."""
    default: bool = False
    """Take the slot when the plugin is loaded, unless the config names another provider."""
    enabled_by: str | tuple[str, ...] | None = None
    """Take the slot when this key, such as `my_section.path`, or one of these is set."""
    help: str = ""
    lacks: Callable[[], list[str]] | None = None
    """It tells `miles doctor` what the provider misses on this machine, in a sentence each."""
    features: tuple[str, ...] = ()
    """A trainer lists those of its protocol's optional features that it has. A run that needs another is refused."""
    records: tuple[str, ...] = ()
    """An engine lists what it can record, and any other provider what it needs. A mismatch is refused."""
    attachments: tuple[str, ...] = ()
    """An engine or a trainer lists the kinds of attachment that it reads. It is never given another."""
    records_unasked: Callable[[RunContext], Collection[str]] | None = None
    """An engine returns those of its records that are sure to work in this run. Unset: all of them."""
    gives_way: bool = False
    """It is withdrawn, with its settings, if a later plugin takes its name, its section or one of its flags."""
    check_attachments: Callable[[str, RunContext], None] | None = None
    """`RunContext.check_attachments` calls it, and it raises `InputError` if this run cannot take that kind."""

    def __post_init__(self) -> None:
        for name in ("features", "records", "attachments"):
            object.__setattr__(self, name, tuple(sorted(names_in(getattr(self, name)))))

    @property
    def enabling_keys(self) -> list[str]:
        return sorted(names_in(self.enabled_by or ()))

    @classmethod
    def of(cls, function: Callable[..., Any], *, slot: str | None = None, default: bool = True) -> Provider:
        """Make a provider that is just this function, under the function's name."""
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        name = getattr(function, "__name__", type(function).__name__.lower())
        return cls(name, lambda settings, context: function, slot=slot, default=default, help=summary)


@dataclass(frozen=True)
class Command:
    """A command runs as `miles NAME ARGUMENTS... [flags]`."""

    name: str
    run: Callable[..., Awaitable[None]]
    """It is given the positional arguments and the `RunContext`."""
    _: KW_ONLY
    help: str = ""
    arguments: tuple[str, ...] = ()
    """These name its positional arguments, all required. A last one that ends in `...` takes one or more."""
    reads: tuple[type, ...] = ()
    """It takes the flags of these settings classes."""
    scores: bool = False
    """It uses `RunContext.rewards`, and so takes the flags of rewards."""
    plans: bool = False
    """It takes the config and flags of `miles train`. They need not make a whole run, as it starts none."""
    samples: bool = False
    """Its one argument is a run folder or a model. `run` gets a `Policy` that serves it, as a third parameter."""
    gives_way: bool = False
    """It is withdrawn, with the first of its `reads`, as a provider that gives way is."""
    main_flags: tuple[str, ...] = ()
    """`--help` lists these first, and then the flags of `reads`."""


@dataclass(frozen=True)
class Slot:
    """A slot is a place in a run that providers fill. A plugin adds its own in `MILES_SLOTS`."""

    hook: str
    key: str
    """This setting names its providers."""
    methods: tuple[str, ...]
    """The built object must have these."""
    many: bool = False
    plain: bool = False
    """Its methods are not awaited."""


SLOTS = {
    "source": Slot("miles_rollout", "rollout.source", ("draw",), plain=True),
    "episode": Slot("miles_rollout", "rollout.episode", ("__call__",)),
    "schedule": Slot("miles_rollout", "rollout.schedule", ("collect",)),
    "reward": Slot("miles_reward", "reward.type", ()),
    "filter": Slot("miles_filter", "filter.names", ("__call__",), many=True),
    "advantage": Slot("miles_loss", "loss.advantage", ("__call__",), plain=True),
    "objective": Slot("miles_loss", "loss.objective", ("__call__",), plain=True),
    "loss_term": Slot("miles_loss", "loss.terms", ("__call__",), many=True, plain=True),
    "shaping": Slot("miles_loss", "loss.shapings", (), many=True, plain=True),
    "correction": Slot("miles_loss", "loss.corrections", ("__call__",), many=True, plain=True),
    "evaluator": Slot("miles_eval", "eval.evaluators", ("__call__",), many=True),
    "transport": Slot("miles_weight_sync", "weights.transport", ("__call__",)),
    "model": Slot(
        "miles_model",
        "model.kind",
        ("info", "sampling", "admit", "files", "logprob_fault", "finish_export", "export_fault"),
        plain=True,
    ),
    "renderer": Slot("miles_model", "model.renderer", ("text", "tokenize", "parse"), plain=True),
    "role": Slot("miles_model", "model.roles", ("plan", "start", "score"), many=True, plain=True),
    "engine": Slot("miles_backend", "rollout.engine", ("start", "generate", "pause", "resume", "load_weights")),
    "trainer": Slot(
        "miles_backend",
        "train.backend",
        ("start", "score", "update", "named_weights", "save", "load", "export"),
        plain=True,
    ),
    "optimizer": Slot("miles_backend", "optim.optimizer", ("__call__",), plain=True),
    "launcher": Slot("miles_backend", "train.launcher", ("launch",)),
    "numerics": Slot("miles_backend", "model.numerics", ("adapt", "attention", "log_softmax"), plain=True),
    "observer": Slot("miles_observer", "run.observers", ("__call__",), many=True, plain=True),
}
