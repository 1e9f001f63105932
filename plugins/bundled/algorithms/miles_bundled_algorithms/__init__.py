"""Advantages, shapings, corrections, objectives and loss terms, and the rules for combining them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from loguru import logger

from miles_bundled_algorithms import group_baselines, importance, policy_loss, returns, shapings, supervised, terms
from miles_bundled_algorithms.idle import refuse_idle_settings
from miles_bundled_algorithms.kl import KlSettings
from miles_core import Config, Provider, hookimpl


def _advantage(name: str, factory: Any, settings: type | None, help: str) -> Provider:
    reads = (KlSettings,) if issubclass(factory, returns.TokenRewards) else ()
    return Provider(name, factory, slot="advantage", settings=settings, reads=reads, default=name == "grpo", help=help)


def _objective(name: str, factory: Any, help: str) -> Provider:
    settings, default = policy_loss.PolicyLossSettings, name == "policy_loss"
    return Provider(name, factory, slot="objective", settings=settings, reads=(KlSettings,), default=default, help=help)


def _optional(slot: str, key: str, factory: Any, settings: type, help: str) -> Provider:
    return Provider(key.partition(".")[0], factory, slot=slot, settings=settings, enabled_by=key, help=help)


_GRPO = group_baselines.GroupRelative, group_baselines.GrpoSettings
_PROVIDERS = [
    _advantage("grpo", *_GRPO, "The reward relative to its group."),
    _advantage("gspo", *_GRPO, "As grpo, with one ratio for each sequence."),
    _advantage("rloo", group_baselines.LeaveOneOut, None, "The reward less the mean of the group's others."),
    _advantage("reinforce_plus_plus", returns.ReinforcePlusPlus, returns.DiscountSettings, "The return, whitened."),
    _advantage(
        "reinforce_plus_plus_baseline", returns.ReinforcePlusPlusBaseline, None, "The centred reward, whitened."
    ),
    _advantage("ppo", returns.GeneralisedAdvantage, returns.DiscountSettings, "GAE, with a critic."),
    _optional(
        "shaping", "overlong.buffer_len", shapings.OverlongPenalty, shapings.OverlongSettings, "A penalty on length."
    ),
    _optional("shaping", "opd.enabled", shapings.Distillation, shapings.DistillationSettings, "Distillation."),
    _optional("shaping", "whiten.enabled", lambda *_: shapings.Whitening(), shapings.WhiteningSettings, "Whitening."),
    _optional("correction", "tis.enabled", importance.ImportanceWeights, importance.TisSettings, "Importance weights."),
    _optional(
        "correction", "rejection.enabled", importance.Rejection, importance.RejectionSettings, "Leaves outliers out."
    ),
    _objective("policy_loss", policy_loss.PolicyLoss, "The clipped policy loss."),
    _objective("cispo", policy_loss.Cispo, "Clips the ratio as a weight, so that every token keeps a gradient."),
    Provider.of(supervised.sft_loss, slot="objective", default=False),
    Provider(
        "entropy",
        terms.EntropyBonus,
        slot="loss_term",
        settings=policy_loss.PolicyLossSettings,
        enabled_by="policy_loss.entropy_coef",
        help="A bonus for entropy.",
    ),
    Provider(
        "kl",
        terms.KlTerm,
        slot="loss_term",
        settings=KlSettings,
        # By the others too, so that their refusal names the missing --use-kl-loss.
        enabled_by=("kl.use_loss", "kl.loss_coef", "kl.unbiased"),
        help="The KL divergence from the reference.",
    ),
    _optional(
        "loss_term",
        "opd.enabled",
        terms.KeptMassDistillation,
        shapings.DistillationSettings,
        "Under top-p or top-k, distillation of the kept set's probability.",
    ),
]
_WHITENED = ("reinforce_plus_plus", "reinforce_plus_plus_baseline")
_EVALUATION_KEYS = ("eval_sets.paths", "custom_eval.path", "eval.evaluators")
_OF_THE_RATIO = ("eps_clip", "eps_clip_high", "eps_clip_c", "ratio_level")
_UPDATES = 4


@hookimpl
def miles_loss() -> list[Provider]:
    return _PROVIDERS


@hookimpl
def miles_rollout() -> Provider:
    help = "The replies of the source demonstrations."
    return Provider("demonstrations", supervised.DemonstrationSchedule, slot="schedule", help=help)


@hookimpl
def miles_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if given.get("loss.advantage") == "gspo":
        found["policy_loss.ratio_level"] = "sequence"
    needs_ratio = given.get("loss.advantage") == "gspo" or given.get("loss.objective") == "cispo"
    plain = policy_loss.PolicyLossSettings()
    needs_ratio |= any(given.get(f"policy_loss.{name}") not in (None, getattr(plain, name)) for name in _OF_THE_RATIO)
    if needs_ratio and not (given.get("train.global_batch_size") or given.get("policy_loss.use_rollout_logprobs")):
        # With one update, each would be GRPO. The default sizes are multiples of _UPDATES.
        episodes = given.get("rollout.batch_size", _UPDATES) * given.get("rollout.n_samples", _UPDATES)
        found["train.updates_per_step"] = math.gcd(episodes, _UPDATES)
    if given.get("kl.loss_coef") and not given.get("kl.unbiased"):
        found["kl.estimator"] = "k2"
    if given.get("loss.advantage") in _WHITENED:
        found["whiten.enabled"] = True
    if given.get("opd.enabled") and not given.get("reward.terms"):
        found["reward.type"] = "none"
    if given.get("ema.rollout_weights") == "ema":
        found |= {"tis.enabled": not given.get("policy_loss.use_rollout_logprobs"), "weights.probe": True}
    if given.get("loss.objective") == "sft_loss" and given.get("rollout.schedule") in (None, "demonstrations"):
        found |= {"rollout.source": "demonstrations", "rollout.schedule": "demonstrations", "rollout.n_samples": 1}
        found |= {
            "tis.enabled": False,
            "grpo.normalize": False,
            "debug.train_only": not any(map(given.get, _EVALUATION_KEYS)),
        }
    return found


@hookimpl
def miles_check_config(config: Config) -> Iterator[str]:
    if "objective" not in config.providers:
        return
    (advantage,), (objective,) = config.providers["advantage"], config.providers["objective"]
    policy = config.sections["policy_loss"] if policy_loss.has_policy_loss(config) else None
    kl = config.sections.get("kl")
    corrections, against_sampled = config.providers["correction"], policy and policy.use_rollout_logprobs
    demonstrates = config.providers["schedule"] == ("demonstrations",)
    # The losses of another kind of model need not be estimated from the policy's own samples.
    is_language = config.providers["model"] == ("language",)
    faults = {
        "--advantage-estimator gspo needs --ratio-level sequence, in --loss-type policy_loss or cispo.": (
            advantage == "gspo" and not (policy and policy.ratio_level == "sequence")
        ),
        f"--kl-coef has no effect with the advantage {advantage}. Use --use-kl-loss with --kl-loss-coef.": (
            kl and kl.coef and advantage not in (*_WHITENED, "ppo")
        ),
        "--use-rollout-logprobs and --use-tis would correct twice. Keep one; --no-use-tis undoes a default.": (
            against_sampled and "tis" in corrections
        ),
        "--rollout-weights ema is off-policy. It needs --use-tis, another correction, or --use-rollout-logprobs.": (
            config.ema.is_published
            and (policy or is_language)
            and not (set(corrections) - {"rejection"} or against_sampled or demonstrates)
        ),
        "--loss-type sft_loss reads no advantage. Leave out --advantage-estimator and what shapes advantages.": (
            objective == "sft_loss" and (advantage != "grpo" or config.providers["shaping"])
        ),
        "The schedule demonstrations has no rewards, so it needs --loss-type sft_loss or a loss of your own.": (
            demonstrates and policy
        ),
        "--eval-prompt-data needs a reward to score with. Give --rm-type.": (
            config.providers["reward"] == ("none",) and "eval_sets" in config.providers["evaluator"]
        ),
        "Fine-tuning takes each row once: leave out --n-samples-per-prompt and --filters.": (
            demonstrates and (config.rollout.n_samples > 1 or config.providers["filter"])
        ),
        "Fine-tuning is at temperature 1. For evaluations, use --eval-temperature.": (
            demonstrates and config.rollout.temperature != 1
        ),
        "Fine-tuning starts no engine for this evaluator. Add --no-debug-train-only.": (
            demonstrates and config.train_only and config.providers["evaluator"]
        ),
    }
    yield from filter(faults.get, faults)
    refuse_idle_settings(config)
    if kl and kl.loss_coef and kl.estimator == "k1" and not kl.unbiased:
        logger.warning("The gradient of --kl-loss-type k1 is zero on average. k2 holds the policy back.")
    if kl and kl.use_loss and not (kl.loss_coef or kl.coef):
        logger.info("With --kl-loss-coef 0, --use-kl-loss only measures the divergence, as train/kl_loss.")
    if objective == "sft_loss" and is_language and not demonstrates:
        logger.warning(
            "Under --rollout-schedule {}, sft_loss imitates what that gives.", config.providers["schedule"][0]
        )
