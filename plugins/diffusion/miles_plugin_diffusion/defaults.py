"""The defaults of a diffusion run, where they differ from a language model's."""

import math
from collections.abc import Mapping
from typing import Any

EPISODES = {"nft": "nft", "sft_loss": "ode"}
"""These objectives need their own episode. Any other trains on the noisy steps of `flow_grpo`."""
SHARDED = "diffusion_fsdp"
WITNESSES = 16
_UPDATES = 2


def for_run(given: Mapping[str, Any]) -> dict[str, Any]:
    objective = "custom_loss" if given.get("custom_loss.path") else given.get("loss.objective") or "policy_loss"
    found: dict[str, Any] = {
        "rollout.episode": EPISODES.get(objective, "flow_grpo"),
        "train.micro_batch_size": 8,
        # The core checks this many positions for signs of divergence before it saves or evaluates.
        "train.max_tokens": WITNESSES,
        "optim.lr": 3e-4 if given.get("lora.rank") else 1e-5,
    }
    if given.get("lora.rank"):
        found["lora.alpha"] = 64.0
    if given.get("eval_sets.paths") or given.get("eval_sets.sets"):
        found["eval_sets.temperature"] = 0.0
    if given.get("custom_rm.path"):
        found["custom_rm.by_group"] = True
    ranks = given.get("train.nodes", 1) * given.get("train.ranks_per_node", 1)
    if ranks > 1:
        found["train.backend"] = SHARDED
    if ranks > 1 or given.get("train.backend") == SHARDED:
        found["local.own_process"] = True
    return found | (_for_fine_tuning(given) if objective == "sft_loss" else _for_rl(given, objective))


def _for_fine_tuning(given: Mapping[str, Any]) -> dict[str, Any]:
    # The engine holds the text encoders and the VAE, so it runs even if nothing is evaluated.
    found = {"rollout.source": "images", "rollout.schedule": "images", "debug.train_only": False}
    return found | ({} if given.get("reward.terms") else {"reward.type": "none"})


def _for_rl(given: Mapping[str, Any], objective: str) -> dict[str, Any]:
    found: dict[str, Any] = {"loss.advantage": "flow_grpo"}
    images = given.get("rollout.batch_size", _UPDATES) * given.get("rollout.n_samples", _UPDATES)
    if size := given.get("train.global_batch_size"):
        several = size < given.get("rollout.batch_size", 8) * given.get("rollout.n_samples", 8)
    else:
        found["train.updates_per_step"] = math.gcd(images, _UPDATES)
        several = (given.get("train.updates_per_step") or found["train.updates_per_step"]) > 1
    if objective in ("policy_loss", "cispo") and (several or given.get("policy_loss.use_rollout_logprobs")):
        # A log-prob is a mean over the latent, so ratios stay this near to 1.
        found["policy_loss.eps_clip"] = 1e-4
    if objective == "nft":
        found["tis.enabled"] = False
        if given.get("ema.rollout_weights") != "actor" and given.get("ema.enabled") is not False:
            found |= {"ema.enabled": True, "ema.rollout_weights": "ema"}
            found["weights.probe"] = not given.get("offload.train")
    return found
