"""A kit for testing plugins. Importing it loads neither torch nor a model."""

from miles_core.testing.bench import build, score
from miles_core.testing.builders import make_episode, make_group, make_prompt, make_sequence
from miles_core.testing.contracts.backends import EngineContract, LauncherContract, TrainerContract
from miles_core.testing.contracts.loss import (
    AdvantageContract,
    CorrectionContract,
    LossTermContract,
    ObjectiveContract,
    ShapingContract,
)
from miles_core.testing.contracts.model import ModelContract, RendererContract, RoleContract
from miles_core.testing.contracts.numerics import NumericsContract
from miles_core.testing.contracts.optimizer import OptimizerContract
from miles_core.testing.contracts.other_models import OtherModelContract
from miles_core.testing.contracts.reporting import EvaluatorContract, ObserverContract
from miles_core.testing.contracts.rollout import EpisodeContract, ScheduleContract, SourceContract
from miles_core.testing.contracts.scoring import FilterContract, RewardContract
from miles_core.testing.contracts.transport import TransportContract
from miles_core.testing.scripted import ScriptedEngine, ScriptedPolicy
from miles_core.testing.short_runs import FinishedRun, train_tiny
from miles_core.testing.tiny import make_tiny_model

__all__ = [
    "AdvantageContract",
    "CorrectionContract",
    "EngineContract",
    "EpisodeContract",
    "EvaluatorContract",
    "FilterContract",
    "FinishedRun",
    "LauncherContract",
    "LossTermContract",
    "ModelContract",
    "NumericsContract",
    "ObjectiveContract",
    "ObserverContract",
    "OptimizerContract",
    "OtherModelContract",
    "RendererContract",
    "RewardContract",
    "RoleContract",
    "ScheduleContract",
    "ScriptedEngine",
    "ScriptedPolicy",
    "ShapingContract",
    "SourceContract",
    "TrainerContract",
    "TransportContract",
    "build",
    "make_episode",
    "make_group",
    "make_prompt",
    "make_sequence",
    "make_tiny_model",
    "score",
    "train_tiny",
]
