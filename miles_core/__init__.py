"""Miles Core's public API. Plugins import from here and nowhere else. Importing it does not import torch."""

from miles_core.api import RunResult, evaluate, train
from miles_core.config.schema import Config
from miles_core.config.settings import setting
from miles_core.errors import InputError, MilesError, PluginError, WorkerLost
from miles_core.evaluation.dispatch import EvalPoint, EvalResult, EvalSkip, Evaluator
from miles_core.hookspecs import hookimpl
from miles_core.plugins.importing import load_function
from miles_core.plugins.provider import Command, Provider, Slot
from miles_core.rollout.context_length import position_limit
from miles_core.rollout.episodes import Episode, Group, Prompt, Refusal, Sampling, Segment, derive_seed
from miles_core.rollout.model import ModelInfo, loading_model
from miles_core.rollout.policy import Policy, Turn
from miles_core.rollout.protocols import (
    Engine,
    EpisodeFunction,
    Filter,
    Generation,
    GenerationRequest,
    GroupReward,
    Reward,
    Schedule,
    Source,
)
from miles_core.rollout.rollouts import Player, Rollouts
from miles_core.rollout.statistics import describe_rewards
from miles_core.rollout.verdicts import NoVerdict, is_outage
from miles_core.run.context import RunContext
from miles_core.run.events import EvalFinished, Event, GroupsCollected, Observer, PhaseStarted, RunStarted, StepFinished
from miles_core.training.protocols import (
    Advantage,
    Correction,
    Gap,
    Launcher,
    Numerics,
    Objective,
    Rank,
    SequenceLoss,
    Shaping,
    TokenLoss,
    Trainer,
    Update,
    WorkerHandle,
)
from miles_core.training.sequences import TrainingSequence, balanced
from miles_core.training.tally import Tally
from miles_core.version import __version__
from miles_core.weights.publisher import Transport, Weights

__all__ = [
    "Advantage",
    "Command",
    "Config",
    "Correction",
    "Engine",
    "Episode",
    "EpisodeFunction",
    "EvalFinished",
    "EvalPoint",
    "EvalResult",
    "EvalSkip",
    "Evaluator",
    "Event",
    "Filter",
    "Gap",
    "Generation",
    "GenerationRequest",
    "Group",
    "GroupReward",
    "GroupsCollected",
    "InputError",
    "Launcher",
    "MilesError",
    "ModelInfo",
    "NoVerdict",
    "Numerics",
    "Objective",
    "Observer",
    "PhaseStarted",
    "Player",
    "PluginError",
    "Policy",
    "Prompt",
    "Provider",
    "Rank",
    "Refusal",
    "Reward",
    "Rollouts",
    "RunContext",
    "RunResult",
    "RunStarted",
    "Sampling",
    "Schedule",
    "Segment",
    "SequenceLoss",
    "Shaping",
    "Slot",
    "Source",
    "StepFinished",
    "Tally",
    "TokenLoss",
    "Trainer",
    "TrainingSequence",
    "Transport",
    "Turn",
    "Update",
    "Weights",
    "WorkerHandle",
    "WorkerLost",
    "__version__",
    "balanced",
    "derive_seed",
    "describe_rewards",
    "evaluate",
    "hookimpl",
    "is_outage",
    "load_function",
    "loading_model",
    "position_limit",
    "setting",
    "train",
]
