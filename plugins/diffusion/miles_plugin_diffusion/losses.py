"""The advantage, DiffusionNFT's objective, and the divergence from the reference. Flow-GRPO's is `policy_loss`.

Beside `logprobs`, the trainer gives a loss the transformer's `velocity`, with its gradient.
"""

from collections.abc import Sequence
from statistics import mean, stdev

from miles_bundled_algorithms.group_baselines import group_rewards, warn_of_lone_episodes
from miles_bundled_roles import Reference

from miles_core import RunContext, TokenLoss, TrainingSequence
from miles_plugin_diffusion.positions import SAMPLED_VELOCITY, TARGET, Step, by_row, row_means
from miles_plugin_diffusion.settings import AdvantageSettings, KlSettings, NftSettings


class ClampedAdvantage:
    def __init__(self, settings: AdvantageSettings, context: RunContext) -> None:
        self._settings = settings
        if not settings.global_mean:
            warn_of_lone_episodes(context)

    def __call__(self, sequences: Sequence[TrainingSequence]) -> list[float]:
        settings, groups = self._settings, group_rewards(sequences)
        everyone = _statistics([reward for rewards in groups.values() for reward in rewards])
        of_groups = {group: _statistics(rewards) for group, rewards in groups.items()}

        def advantage(sequence: TrainingSequence) -> float:
            centre, _ = everyone if settings.global_mean else of_groups[sequence.group]
            _, spread = everyone if settings.global_std else of_groups[sequence.group]
            return max(-settings.clip, min((sequence.reward - centre) / (spread + 1e-4), settings.clip))

        return list(map(advantage, sequences))


def _statistics(rewards: list[float]) -> tuple[float, float]:
    return mean(rewards), stdev(rewards) if len(rewards) > 1 else 1.0


class NftLoss:
    """It fits an implicit positive policy to the good images, and its mirror image to the bad ones."""

    def __init__(self, settings: NftSettings, context: RunContext) -> None:
        self._beta, self._clip = settings.beta, context.config.section(AdvantageSettings).clip

    def __call__(self, sequence: TrainingSequence) -> TokenLoss:
        old, true = sequence.recorded(SAMPLED_VELOCITY), sequence.recorded(TARGET)
        change, sigma = self._beta * (sequence.tensors["velocity"] - old), by_row(Step.of(sequence).sigma, old)
        # Each is how far the image that a policy predicts lies from the one that was drawn.
        misses = (sigma * (true - velocity) for velocity in (old + change, old - change))
        positive, negative = (row_means(e.square()) / row_means(e.detach().abs()).clamp(min=1e-5) for e in misses)
        goodness = sequence.advantages.clamp(-self._clip, self._clip) / (2 * self._clip) + 0.5
        loss = self._clip / self._beta * (goodness * positive + (1 - goodness) * negative)
        return TokenLoss(loss, {"nft_positive_loss": positive, "nft_negative_loss": negative})


class KlTerm:
    inputs = ("ref_velocity",)

    def __init__(self, settings: KlSettings, context: RunContext) -> None:
        self._beta = settings.beta

    def __call__(self, sequence: TrainingSequence) -> TokenLoss:
        difference = sequence.tensors["velocity"] - sequence.tensors["ref_velocity"]
        divergence = Step.of(sequence).kl_weight * row_means(difference.square())
        return TokenLoss(self._beta * divergence, {"kl_loss": divergence})


class ReferenceVelocity(Reference):
    provides = ("ref_velocity",)
    of_the_actor = "old_velocity"
