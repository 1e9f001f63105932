"""Refusing what a diffusion run cannot do, or would pass over in silence."""

from collections.abc import Iterator

from miles_core import Config
from miles_plugin_diffusion import rewards
from miles_plugin_diffusion.defaults import EPISODES, SHARDED, WITNESSES
from miles_plugin_diffusion.settings import DiffusionSettings, SdeSettings

_FOR_TOKENS = {
    "model": ("chat_template", "numerics", "trust_remote_code"),
    "rollout": (
        *("max_response_len", "max_context_len", "temperature", "top_p", "top_k"),
        *("stop", "stop_token_ids", "skip_special_tokens"),
    ),
    "data": ("apply_chat_template", "chat_template_kwargs", "max_prompt_len", "tool_key"),
    "eval_sets": ("max_response_len", "top_p", "top_k"),
    "train": ("logprob_chunk_size",),
    "weights": ("pause_mode",),
    "policy_loss": ("entropy_coef", "ratio_level"),
    "overlong": ("buffer_len",),
}


def problems(config: Config) -> Iterator[str]:
    chosen = config.providers
    if chosen["model"] != ("diffusion",):
        yield f"The plugin diffusion serves only its own kind of model, not {chosen['model'][0]}. Leave it out."
        return
    yield from rewards.problems(config)
    if "trainer" not in chosen:
        return
    if config.model.path is None:
        yield "No model is chosen. Give a diffusers pipeline as --hf-checkpoint."
    if config.lora.adapter_path:
        yield "A diffusion run cannot start from --lora-adapter-path. Give a merged pipeline, such as a run's hf/."
    yield from _settings_for_tokens(config)
    yield from _backends(config)
    yield from _evaluation(config)
    if "sde" in config.sections:
        yield from _window(config.section(SdeSettings), config.section(DiffusionSettings).num_steps)
    if "objective" in chosen:
        yield from _objective(config)


def _settings_for_tokens(config: Config) -> Iterator[str]:
    for name, fields in _FOR_TOKENS.items():
        if (section := config.sections.get(name)) is not None:
            plain = type(section)()
            for field in (field for field in fields if getattr(section, field) != getattr(plain, field)):
                yield f"{name}.{field} is set, but it is for language models. Leave it out."
    if config.train.max_tokens != WITNESSES:
        yield "--max-tokens-per-gpu is for language models. --micro-batch-size counts pairs of an image and a step."


def _backends(config: Config) -> Iterator[str]:
    (trainer,), engine = config.providers["trainer"], config.providers.get("engine", ("diffusion",))[0]
    if trainer in ("torch", "fsdp", "megatron"):
        yield f"The trainer {trainer} is for language models. Set train.backend to diffusion or {SHARDED}."
    if trainer == "diffusion" and config.train.rank_count > 1:
        yield f"The trainer diffusion has one rank, not {config.train.rank_count}. Use --train-backend {SHARDED}."
    if engine in ("torch", "sglang"):
        yield f"The engine {engine} is for language models. Leave it out."
    if config.train_only and not config.debug.load_rollout_data:
        yield "--debug-train-only starts no engine, which has the text encoders. It needs --load-debug-rollout-data."


def _evaluation(config: Config) -> Iterator[str]:
    if "eval_sets" in config.sections:
        for name, own in config.sections["eval_sets"].each().items():
            if own.temperature != 0:
                yield f"The evaluation set {name} is sampled without noise. Leave out its temperature, or give 0."
    elif config.providers.get("evaluator") == () and config.section(DiffusionSettings).eval_num_steps:
        yield "--diffusion-eval-num-steps is set, but nothing is evaluated. Give --eval-prompt-data."


def _window(sde: SdeSettings, steps: int) -> Iterator[str]:
    given = f"--diffusion-sde-window-range {' '.join(map(str, sde.window_range))}"
    if len(sde.window_range) not in (0, 2) or not (allowed := sde.range_of(steps)) or allowed.stop > steps:
        yield f"{given} must be two rising numbers, up to --diffusion-num-steps {steps}."
    elif sde.type == "cps" and allowed.stop == steps:
        yield f"{given} takes in the last step, where cps has no noise. End it at {steps - 1}."
    elif sde.num_steps > len(allowed):
        yield f"--diffusion-num-sde-steps {sde.num_steps} is more than the {len(allowed)} steps that may get noise."
    if sde.type == "cps" and sde.noise_level >= 1:
        yield "With cps, --diffusion-noise-level must be below 1, where all of the predicted noise is replaced."


def _objective(config: Config) -> Iterator[str]:
    chosen = config.providers
    (objective,), (episode,) = chosen["objective"], chosen["episode"]
    needed = EPISODES.get(objective, "flow_grpo")
    # A plugin's objective or episode may go with any.
    is_known = objective in ("policy_loss", "cispo", *EPISODES) and episode in ("flow_grpo", *EPISODES.values())
    if episode in ("single_turn", "tools") or (is_known and episode != needed):
        yield f"--loss-type {objective} trains on the episode {needed}, not {episode}. Leave out rollout.episode."
    if (objective == "sft_loss") != (chosen["schedule"] == ("images",)) and not config.debug.load_rollout_data:
        yield "Fine-tuning on images needs both --loss-type sft_loss and the schedule images, which is its default."
    if chosen["schedule"] == ("images",) and chosen["source"] != ("images",):
        yield "The schedule images needs the source images, which is its default."
    if "kl" in chosen["loss_term"]:
        yield "--use-kl-loss estimates the divergence from samples. --diffusion-kl-beta computes it: use that."
    if chosen["advantage"] in (("reinforce_plus_plus",), ("ppo",)):
        yield f"--advantage-estimator {chosen['advantage'][0]} is for language models. Leave it out."
