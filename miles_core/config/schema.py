"""The core's settings. Providers bring sections of their own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from miles_core.config.models import CriticSettings, EmaSettings, LoraSettings, ReferenceSettings, TeacherSettings
from miles_core.config.settings import Condition, FrozenDict, setting
from miles_core.types.errors import InputError
from miles_core.types.redaction import redact

S = TypeVar("S")

_WITH_ADAM: Condition = ("--optimizer is adam or muon", lambda config: config.optim.optimizer in ("adam", "muon"))
_WITH_DECAY: Condition = ("--lr-decay-style is not constant", lambda config: config.optim.decay_style != "constant")
_TRUNCATING: Condition = ("--rollout-top-p or --rollout-top-k is set", lambda config: config.rollout.is_truncated)
_IN_TRAINING: Condition = ("training", lambda config: "objective" in config.providers)
_WITH_EVAL: Condition = (
    "there is something to evaluate, such as --eval-prompt-data",
    lambda config: bool(config.providers.get("evaluator")),
)
_WITH_LOAD: Condition = ("--load is given", lambda config: config.run.load is not None)
_KEEPING_BEST: Condition = ("--keep-best is given", lambda config: config.run.keep_best is not None)
_ON_SNAPSHOTS: Condition = ("--eval-mode is snapshot", lambda config: config.eval.mode == "snapshot")


@dataclass(frozen=True)
class ModelSettings:
    """The model to train."""

    path: str | None = setting(
        None, "A Hugging Face model or LoRA adapter: a folder or a hub name.", flag="--hf-checkpoint", kind="input_path"
    )
    dtype: str = setting(
        "auto",
        "The type to compute in. auto is bfloat16 on CUDA and float32 on a CPU. Master weights are always float32.",
        flag="--dtype",
        choices=("auto", "float32", "bfloat16"),
    )
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", flag="--device")
    chat_template: str | None = setting(
        None, "A Jinja file that replaces the model's chat template.", flag="--chat-template", kind="input_path"
    )
    kind: str | None = setting(None, "The provider that says what kind of policy it is. Unset: language.", fixed=True)
    renderer: str | None = setting(None, "The provider that turns chats into tokens, and replies into their parts.")
    roles: tuple[str, ...] = setting((), "Roles to add: models beside it, or other sources of loss inputs.")
    numerics: str | None = setting(None, "The provider of the model's arithmetic. Unset: torch's own.")
    trust_remote_code: bool = setting(False, "Run Python code that comes with the model.", flag="--trust-remote-code")


@dataclass(frozen=True)
class RolloutSettings:
    """How episodes are collected."""

    source: str | None = setting(None, "The provider of prompts.", fixed=True)
    episode: str | None = setting(None, "The provider that plays one episode.")
    schedule: str | None = setting(None, "The provider that decides when to generate.")
    engine: str | None = setting(None, "The provider that samples from the model.")
    batch_size: int = setting(8, "Prompts per step. Each makes one group.", minimum=1, fixed=True)
    n_samples: int = setting(8, "Episodes per group.", flag="--n-samples-per-prompt", minimum=1, fixed=True)
    max_response_len: int = setting(1024, "Most tokens sampled in one episode.", minimum=1)
    max_context_len: int | None = setting(
        None, "Most tokens of prompt and response. Unset: the model's limit.", minimum=2
    )
    temperature: float = setting(1.0, "Sampling temperature. The trainer uses it too. 0 is greedy.", minimum=0)
    top_p: float = setting(1.0, "Sample from the likeliest tokens that make up this share.", above=0, maximum=1)
    top_k: int = setting(-1, "Sample from this many likeliest tokens. -1 is all.", minimum=-1)
    stop: tuple[str, ...] = setting((), "Texts that end a response. They stay in it.")
    stop_token_ids: tuple[int, ...] = setting((), "Tokens that end a response, besides the model's own.", minimum=0)
    skip_special_tokens: bool = setting(
        True, "Leave special tokens out of the text that rewards see.", flag="--rollout-keep-special-tokens"
    )
    seed: int = setting(42, "Seed of data order and sampling, together with --seed.", fixed=True)
    max_staleness: int = setting(
        0,
        "Most steps by which a trained token's weights may lag. 0 is on-policy. Schedules that run ahead default to 2.",
        flag="--max-weight-staleness",
        minimum=0,
    )
    episode_timeout: float = setting(
        3600.0, "Seconds an episode may spend outside the engine before it fails.", above=0
    )
    engine_timeout: float = setting(
        3600.0, "Seconds a request may take, not counting a queue that moves, before the run fails.", above=0
    )
    max_failed_groups: int = setting(16, "The run fails when this many groups in a row have failed.", minimum=1)

    @property
    def is_truncated(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


@dataclass(frozen=True)
class RewardSettings:
    """How episodes are scored."""

    type: str | None = setting(
        None,
        "The reward: one that `miles plugins` lists, or a function's dotted path.",
        flag="--rm-type",
        kind="reward",
    )
    terms: Mapping[str, float] = setting(
        {}, "Several rewards and their weights, to be summed.", kind="reward", replaces="reward.type"
    )
    timeout: float = setting(
        600.0,
        "Seconds a reward or filter may take, not counting a queue that moves. A late reward gives no verdict.",
        above=0,
    )


@dataclass(frozen=True)
class FilterSettings:
    """Which scored groups are trained on."""

    names: tuple[str, ...] = setting((), "Filters, in order. The first refusal wins.", flag="--filters")


@dataclass(frozen=True)
class LossSettings:
    """What is minimised."""

    advantage: str | None = setting(None, "The provider of advantages.", flag="--advantage-estimator")
    objective: str | None = setting(None, "The provider of the loss per token.", flag="--loss-type")
    terms: tuple[str, ...] = setting((), "Providers of terms that are added to the objective's loss.")
    shapings: tuple[str, ...] = setting((), "Providers that change the rewards or the advantages, in order.")
    corrections: tuple[str, ...] = setting((), "Providers of importance weights, which are multiplied.")
    per_token: bool = setting(
        False, "Average the loss over all tokens, not within each episode first.", flag="--calculate-per-token-loss"
    )
    fixed_length: int | None = setting(
        None, "Divide each episode's loss by this, not by its own length, as Dr. GRPO does.", minimum=1
    )
    kept_sets: bool = setting(
        True,
        "Under top-p or top-k, take log-probs within the tokens that were kept, so that training is on-policy.",
        flag="--disable-kept-set-replay",
        only_if=_TRUNCATING,
    )

    def __post_init__(self) -> None:
        if self.per_token and self.fixed_length:
            raise InputError("--loss-fixed-length and --calculate-per-token-loss are two ways to average. Keep one.")


@dataclass(frozen=True)
class OptimizerSettings:
    """The optimizer and its learning rate. An update is one optimizer step."""

    optimizer: str = setting(
        "adam", "The provider of the optimizer: adam (AdamW), muon, sgd, or a plugin's.", flag="--optimizer", fixed=True
    )
    lr: float = setting(1e-6, "Peak learning rate.", flag="--lr", minimum=0)
    decay_style: str = setting(
        "constant",
        "How the rate falls after warm-up.",
        flag="--lr-decay-style",
        choices=("constant", "linear", "cosine"),
    )
    min_lr: float = setting(0.0, "The rate at the end of the decay.", flag="--min-lr", minimum=0, only_if=_WITH_DECAY)
    decay_iters: int | None = setting(
        None,
        "The update at which decay ends. Unset: the run's end.",
        flag="--lr-decay-iters",
        minimum=1,
        only_if=_WITH_DECAY,
    )
    warmup_iters: int = setting(
        0, "Updates over which the rate rises to its peak.", flag="--lr-warmup-iters", minimum=0
    )
    weight_decay: float = setting(0.0, "Weight decay, on matrices only.", flag="--weight-decay", minimum=0)
    beta1: float = setting(
        0.9, "Adam's first-moment decay.", flag="--adam-beta1", minimum=0, maximum=0.999999, only_if=_WITH_ADAM
    )
    beta2: float = setting(
        0.95, "Adam's second-moment decay.", flag="--adam-beta2", minimum=0, maximum=0.999999, only_if=_WITH_ADAM
    )
    eps: float = setting(1e-8, "Adam's epsilon.", flag="--adam-eps", above=0, only_if=_WITH_ADAM)
    clip_grad: float = setting(1.0, "Largest gradient norm. 0 turns clipping off.", flag="--clip-grad", minimum=0)
    cpu_offload: bool = setting(
        False,
        "Keep master weights and optimizer state in host memory, and update there.",
        flag="--optimizer-cpu-offload",
    )


@dataclass(frozen=True)
class TrainSettings:
    """The trainer's ranks, the length of the run, and how a step is divided."""

    backend: str | None = setting(None, "The provider of the trainer.", fixed=True)
    launcher: str | None = setting(None, "The provider that starts the trainer's ranks.")
    nodes: int = setting(1, "Machines of the trainer.", flag="--actor-num-nodes", minimum=1)
    ranks_per_node: int = setting(
        1,
        "Its ranks on each. A rank has one GPU, or is a process on a CPU.",
        flag="--actor-num-gpus-per-node",
        minimum=1,
    )
    max_restarts: int = setting(
        3, "How often a lost trainer is restarted without finishing a step.", flag="--trainer-max-restarts", minimum=0
    )
    steps: int | None = setting(
        None,
        "Steps to run. A step collects, trains and publishes.",
        flag="--num-rollout",
        minimum=1,
        only_if=_IN_TRAINING,
    )
    epochs: int | None = setting(
        None,
        "Passes over the prompts. With --num-rollout too, the first limit ends the run.",
        flag="--num-epoch",
        minimum=1,
        only_if=_IN_TRAINING,
    )
    updates_per_step: int | None = setting(
        None,
        "Optimizer updates per step. Unset: one, or up to four for GSPO, CISPO and the clip flags.",
        flag="--num-steps-per-rollout",
        minimum=1,
        fixed=True,
        sticky=True,
        only_if=_IN_TRAINING,
    )
    global_batch_size: int | None = setting(
        None,
        "Episodes per update. Unset: the whole step.",
        flag="--global-batch-size",
        minimum=1,
        fixed=True,
        only_if=_IN_TRAINING,
    )
    max_tokens: int = setting(
        4096,
        "Token budget of a micro-batch. A longer sequence runs alone.",
        flag="--max-tokens-per-gpu",
        minimum=1,
        only_if=_IN_TRAINING,
    )
    micro_batch_size: int | None = setting(
        None, "Most sequences in a micro-batch.", flag="--micro-batch-size", minimum=1, only_if=_IN_TRAINING
    )
    logprob_chunk_size: int = setting(
        512,
        "Tokens whose logits are held at once. -1 is all.",
        flag="--log-probs-chunk-size",
        minimum=-1,
        only_if=_IN_TRAINING,
    )
    recompute: str = setting(
        "auto",
        "Which layers to recompute in the backward pass, to save memory. auto: those that do not fit.",
        flag="--recompute-granularity",
        choices=("auto", "none", "full"),
        only_if=_IN_TRAINING,
    )
    skip_zero_advantages: bool = setting(
        True,
        "Leave out of the gradient pass what has no advantage, where that leaves the gradient as it is.",
        flag="--disable-zero-advantage-skipping",
        only_if=_IN_TRAINING,
    )
    timeout: float = setting(7200.0, "Seconds that one call to the trainer may take before it counts as lost.", above=0)

    @property
    def rank_count(self) -> int:
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True)
class WeightSettings:
    """How new weights reach the engine."""

    transport: str | None = setting(
        None, "The provider that carries the tensors.", flag="--update-weight-transfer-mode"
    )
    interval: int = setting(
        1, "Steps between publishes. An evaluation also brings one.", flag="--update-weights-interval", minimum=1
    )
    pause_mode: str = setting(
        "retract",
        "in_place lets running episodes go on with the keys and values of the old weights. The others rebuild them.",
        flag="--pause-generation-mode",
        choices=("retract", "in_place", "abort"),
    )
    probe: bool = setting(False, "After each publish, compare engine and trainer on a fixed prompt.")
    check_equal: bool = setting(
        False,
        "Overwrite the engine's weights before the first publish, and compare every tensor after it.",
        flag="--check-weight-update-equal",
    )


@dataclass(frozen=True)
class OffloadSettings:
    """How a trainer and an engine take turns on the same GPUs."""

    train: bool = setting(False, "Move the trainer to host memory while the engine samples.")
    rollout: bool = setting(False, "Free the engine's weights and caches while the trainer works.")


@dataclass(frozen=True)
class EvalSettings:
    """When to evaluate. The last step is always evaluated."""

    evaluators: tuple[str, ...] = setting((), "Evaluators to run.")
    interval: int | None = setting(None, "Steps between evaluations.", minimum=1, only_if=_WITH_EVAL)
    before_train: bool = setting(
        True, "Evaluate before the first step.", flag="--skip-eval-before-train", only_if=_WITH_EVAL
    )
    timeout: float = setting(14400.0, "Seconds an evaluator may take.", above=0, only_if=_WITH_EVAL)
    mode: str = setting(
        "shared",
        "shared: on the training engine, while training waits. snapshot: in the background, on a copy of the weights.",
        choices=("shared", "snapshot"),
        only_if=_WITH_EVAL,
    )
    max_in_flight: int = setting(2, "Most evaluations that are running or waiting.", minimum=1, only_if=_ON_SNAPSHOTS)
    overflow_policy: str = setting(
        "backpressure",
        "At that limit, wait for the oldest, or skip the new one unless it is the last.",
        choices=("backpressure", "skip"),
        only_if=_ON_SNAPSHOTS,
    )
    keep_snapshots: int = setting(
        2, "How many evaluated snapshots stay in the run's snapshots/ folder.", minimum=0, only_if=_ON_SNAPSHOTS
    )


@dataclass(frozen=True)
class RunSettings:
    """The run folder and the process."""

    save: str | None = setting(
        None,
        "The run folder. Unset: the --load folder, or a new one under runs/.",
        flag="--save",
        kind="output_path",
        only_if=_IN_TRAINING,
    )
    load: str | None = setting(None, "A run folder to resume from, or to evaluate.", flag="--load", kind="output_path")
    step: int | None = setting(
        None, "The step of its checkpoint to load. Unset: the newest.", flag="--step", minimum=1, only_if=_WITH_LOAD
    )
    best: bool = setting(False, "Load the checkpoint that --keep-best kept.", flag="--best", only_if=_WITH_LOAD)
    output: str | None = setting(
        None,
        "The folder of an export, or the JSON Lines file for the episodes of `miles eval`.",
        flag="--output",
        kind="output_path",
        only_if=("exporting or evaluating", lambda config: "objective" not in config.providers),
    )
    save_interval: int = setting(
        20,
        "Steps between checkpoints. The last step is always saved.",
        flag="--save-interval",
        minimum=1,
        only_if=_IN_TRAINING,
    )
    keep_checkpoints: int = setting(
        2, "How many of the newest checkpoints to keep.", flag="--keep-checkpoints", minimum=1, only_if=_IN_TRAINING
    )
    keep_best: str | None = setting(
        None,
        "Also keep the checkpoint with the best value of this evaluation: a set's name, or a metric eval/NAME.",
        flag="--keep-best",
        only_if=("training with evaluations", lambda config: _IN_TRAINING[1](config) and _WITH_EVAL[1](config)),
    )
    best_is: str = setting(
        "highest", "Which value is the best.", flag="--best-is", choices=("highest", "lowest"), only_if=_KEEPING_BEST
    )
    accept_models: tuple[str, ...] = setting(
        (), "Changed models to resume with all the same, as the refusal names them.", flag="--accept-models"
    )
    seed: int = setting(1234, "Seed of everything random.", flag="--seed", fixed=True)
    observers: tuple[str, ...] = setting((), "Observers to add.", flag="--observers", only_if=_IN_TRAINING)
    import_paths: tuple[str, ...] = setting(
        (),
        "Folders to import dotted paths from. Filled in as they are found.",
        flag="--import-paths",
        kind="input_path",
    )

    def __post_init__(self) -> None:
        if self.best and self.step is not None:
            raise InputError("--step and --best are two ways to choose a checkpoint. Keep one.")


@dataclass(frozen=True)
class ExportSettings:
    """What `miles export` writes."""

    dtype: str = setting(
        "float32",
        "The type of the weights, also given as --dtype. A narrower one rounds small updates away.",
        choices=("float32", "bfloat16", "float16"),
    )
    adapter_only: bool = setting(False, "Write the LoRA adapter without the merged model.", flag="--adapter-only")


@dataclass(frozen=True)
class DebugSettings:
    """Running one half of the loop. The other half's settings are kept, so one command line serves both."""

    rollout_only: bool = setting(False, "Collect and score, with no trainer and no checkpoints.", fixed=True)
    train_only: bool = setting(False, "Train with no engine and no evaluation.")
    load_rollout_data: str | None = setting(
        None,
        "Train on the files of --save-debug-rollout-data. Implies --debug-train-only.",
        flag="--load-debug-rollout-data",
        kind="output_path",
    )


# Each section, and the slot that makes a command read it (None: every command does; "": only one that names it).
CORE_SECTIONS: dict[str, tuple[type, str | None]] = {
    "model": (ModelSettings, None),
    "rollout": (RolloutSettings, "episode"),
    "reward": (RewardSettings, "reward"),
    "filter": (FilterSettings, "filter"),
    "loss": (LossSettings, "objective"),
    "ref": (ReferenceSettings, "objective"),
    "teacher": (TeacherSettings, "objective"),
    "critic": (CriticSettings, "objective"),
    "lora": (LoraSettings, "trainer"),
    "ema": (EmaSettings, "trainer"),
    "optim": (OptimizerSettings, "objective"),
    "train": (TrainSettings, "trainer"),
    "weights": (WeightSettings, "transport"),
    "offload": (OffloadSettings, "transport"),
    "eval": (EvalSettings, "evaluator"),
    "run": (RunSettings, None),
    "export": (ExportSettings, ""),
    "debug": (DebugSettings, "schedule"),
}


@dataclass(frozen=True)
class Config:
    """A config holds everything that a run was asked to do."""

    model: ModelSettings
    rollout: RolloutSettings
    reward: RewardSettings
    filter: FilterSettings
    loss: LossSettings
    ref: ReferenceSettings
    teacher: TeacherSettings
    critic: CriticSettings
    lora: LoraSettings
    ema: EmaSettings
    optim: OptimizerSettings
    train: TrainSettings
    weights: WeightSettings
    offload: OffloadSettings
    eval: EvalSettings
    run: RunSettings
    export: ExportSettings
    debug: DebugSettings
    providers: Mapping[str, tuple[str, ...]]
    """It holds the names of the chosen providers, by slot."""
    sections: Mapping[str, Any]
    """It holds every section that this run reads, by name, the providers' included."""
    stored: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """It holds the settings of the checkpoint in --load, or else of a config that a run saved. A check can let these
    pass, so that a stored run goes on with what a new one is refused."""
    rewards_by_key: Mapping[str, Mapping[str, float]] = field(default_factory=dict, repr=False)
    """It holds the value of each setting of the kind `reward` that is set, by its key."""

    def __post_init__(self) -> None:
        # A plugin's default takes the slot unnamed, while trainers, saved configs and a resume go by the setting.
        if (chosen := self.providers.get("optimizer")) and chosen[0] != self.optim.optimizer:
            object.__setattr__(self, "optim", replace(self.optim, optimizer=chosen[0]))
            object.__setattr__(self, "sections", FrozenDict({**self.sections, "optim": self.optim}))

    typed: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """These keys were set on the command line or from Python, and not by a file or a default."""

    def reward_weights(self, key: str | None = None) -> Mapping[str, float]:
        """Return the rewards of a prompt with that `reward_key`, and their weights."""
        own = self.reward.terms or dict.fromkeys(self.providers.get("reward", ())[:1], 1.0)
        return self.rewards_by_key.get(key or "") or own

    @staticmethod
    def redact(text: str) -> str:
        """Remove the run's secrets from a text that a provider writes itself. Errors and the log need no call."""
        return redact(text)

    def section(self, settings_class: type[S]) -> S:
        """Return the section of that class. A provider names the classes of others in `reads`."""
        for section in self.sections.values():
            if type(section) is settings_class:
                return section
        raise InputError(f"No provider in this run declares the settings {settings_class.__name__}.")

    @property
    def updates_per_step(self) -> int:
        if self.train.global_batch_size is not None:
            return self.rollout.batch_size * self.rollout.n_samples // self.train.global_batch_size
        return self.train.updates_per_step or 1

    @property
    def reference_mode(self) -> str:
        """Under LoRA, the starting model needs no copy."""
        return self.ref.mode or ("lora_base" if self.lora.rank and self.ref.load is None else "ref")

    @property
    def train_only(self) -> bool:
        """It is never true under `miles eval`, which may be given the config of such a run."""
        return "schedule" in self.providers and (self.debug.train_only or self.debug.load_rollout_data is not None)
