"""Flags, refusals and the memory estimate."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from miles_plugin_diffusion.memory import KEPT_PER_BLOCK, Estimate
from omegaconf import OmegaConf
from runs import as_words, write_rows
from tiny_pipelines import EXAMPLE, FAMILIES, context_of, pipeline_of, prompts_file, small_run

from miles_core import InputError
from miles_core.driver.assembly import Assembly

UNSCORED = {"path": "rows.jsonl"}
SCORED = UNSCORED | {"reward": "compressibility"}
ONLY_SCORED = {"reward.type": None, "data.path": None, "data.sets": {"a": SCORED}}


def dry_run(miles, flags):
    result = miles("train", "--plugin", "diffusion", *as_words(small_run()), *flags.split(), "--dry-run")
    assert result.status == 0, result.err
    return OmegaConf.create(result.out)


def test_the_flags_of_miles_diffusion(miles):
    config = dry_run(
        miles,
        "--diffusion-clip-range 2e-4 --use-lora --lora-alpha 32 --diffusion-kl-beta 0.04 --ref-mode lora_base "
        "--diffusion-sde-type sde --diffusion-noise-level 0.8 --diffusion-num-sde-steps 2 --globalize-reward-std "
        "--diffusion-sde-window-range 1,3 --diffusion-step-strategy-path miles.rollout.step_strategy_hub.sde_window "
        "--advantage-estimator grpo --diffusion-recompute-old-log-prob --train-backend fsdp "
        "--diffusion-model-family sd3 --ema-rollout-policy live",
    )
    assert (config.policy_loss.eps_clip, config.lora.rank, config.lora.alpha) == (2e-4, 64, 32)
    assert config.sde == {"type": "sde", "noise_level": 0.8, "num_steps": 2, "window_range": [1, 3]}
    assert (config.train.backend, config.flow_grpo.global_std) == ("diffusion_fsdp", True)


def test_nft_samples_from_the_ema_with_no_correction_even_beside_fully_async(miles):
    config = dry_run(miles, "--loss-type nft --plugin fully_async")
    assert (config.ema.rollout_weights, config.weights.probe) == ("ema", True)
    assert not config.get("tis", {}).get("enabled")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"rollout.top_p": 0.9, "rollout.stop": ["x"]}, r"(?s)rollout.top_p is set, but it is for lang.*rollout.stop"),
        ({"train.max_tokens": 999}, "--micro-batch-size counts"),
        ({"train.backend": "fsdp"}, "diffusion_fsdp"),
        ({"reward.type": "math"}, "math would never see the image"),
        ({"reward.type": None}, "No reward of images"),
        ({"reward.type": None, "data.path": None, "data.sets": {"a": SCORED, "b": UNSCORED}}, "No reward of images"),
        (ONLY_SCORED | {"eval_sets.paths": {"b": "rows.jsonl"}}, "No reward of images"),
        ({"kl.use_loss": True}, "--diffusion-kl-beta"),
        ({"loss.objective": "nft", "sde.noise_level": 0.5}, "nothing in this run reads it"),
        ({"loss.objective": "nft", "rollout.episode": "flow_grpo"}, "trains on the episode nft"),
        ({"sde.window_range": [0, 4]}, "cps has no noise"),
        ({"sde.window_range": [2, 1]}, "two rising numbers"),
        ({"sde.num_steps": 3}, "more than the 2 steps"),
        ({"sde.noise_level": 1}, "must be below 1"),
        ({"diffusion.eval_num_steps": 9}, "nothing is evaluated"),
        ({"eval_sets.paths": {"held": "rows.jsonl"}, "eval_sets.temperature": 1}, "without noise"),
        ({"lora.rank": 2, "lora.adapter_path": "."}, "merged pipeline"),
        ({"ref.load": "."}, "nothing in this run reads a reference"),
        ({"diffusion.height": 9}, "--diffusion-height 9 must be a multiple of 2"),
        ({"diffusion.width": 18}, "limit of 16"),
        ({"diffusion.guidance_scale": 1, "diffusion.negative_prompt": "blue"}, "would have no effect"),
        ({"diffusion.family": "flux"}, "not of --diffusion-model-family flux"),
        ({"model.path": "."}, "has no model_index.json"),
        ({"model.path": "./runs/absent"}, "which is no folder, from the hub"),
        ({"lora.rank": 2, "lora.target_modules": ["q_proj"]}, "q_proj is not a linear layer"),
        ({"data.path": "rows.jsonl"}, "line 1 is a chat"),
        ({"torch.device_memory_gib": 1e-6}, "does not fit"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(changes, problem):
    write_rows(Path("rows.jsonl"), [{"prompt": [{"role": "user", "content": "red"}]}])
    with pytest.raises(InputError, match=problem):
        Assembly(context_of(changes), None)


@pytest.mark.parametrize(
    ("part", "name", "problem"),
    [("_class_name", "SanaPipeline", "no family serves"), ("scheduler", ["diffusers", "DDIMScheduler"], "a DDIMSch")],
)
def test_a_pipeline_of_another_kind_is_refused(part, name, problem):
    index = Path(shutil.copytree(pipeline_of("sd3"), "other"), "model_index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {part: name}))
    with pytest.raises(InputError, match=problem):
        Assembly(context_of({"model.path": "other"}), None)


def test_datasets_with_rewards_of_their_own_need_none_of_the_run():
    write_rows(Path("rows.jsonl"), [{"prompt": "red"}])
    config = context_of(ONLY_SCORED | {"eval_sets.paths": {"a": "rows.jsonl"}}).config
    assert config.reward_weights("data.sets.a.reward") == {"compressibility": 1}


def test_one_step_is_refused_where_the_scheduler_would_divide_by_zero():
    changes = {"diffusion.eval_num_steps": 1, "eval_sets.paths": {"held": prompts_file()}}
    assert context_of(changes).built("model")[0].sigmas(1) == [1, 0]
    with pytest.raises(InputError, match="--diffusion-eval-num-steps must be 2 or more"):
        Assembly(context_of(changes, "qwen_image"), None)


def test_a_reference_of_another_family_is_refused():
    with pytest.raises(InputError, match="takes other inputs"):
        Assembly(context_of({"ref.load": str(pipeline_of("flux")), "diffusion_kl.beta": 0.1}), None)


@pytest.mark.integration
def test_the_estimate_needs_only_configs_and_its_remedies_fit(miles):
    shutil.copytree(pipeline_of("sd3"), "large", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"num_layers": 24, "attention_head_dim": 64, "num_attention_heads": 24, "caption_projection_dim": 1536}
    for part, changes in {"transformer": sizes | {"pos_embed_max_size": 96}, "vae": {}}.items():
        file = Path("large", part, "config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    words = ["estimate", "--plugin", "diffusion", "--hf-checkpoint", "large", "--prompt-data", prompts_file()]
    words += ["--diffusion-height", 64, "--diffusion-width", 64, "--device-memory-gib"]
    roomy, tight = miles(*words, 80), miles(*words, 24)
    assert (roomy.status, tight.status) == (0, 2)
    billions = float(roomy.out.split()[0])
    assert billions == pytest.approx(2.0, abs=0.05)
    masters = re.search(r"masters, optimizer, EMA +(\S+)", roomy.out)
    assert float(masters[1]) == pytest.approx(12e9 * billions / 2**30, abs=0.15)
    remedies = tight.err.partition("would fit:")[2].strip().splitlines()
    assert remedies
    assert all(miles(*words, 24, *flags.split()).status == 0 for flags in remedies)


@pytest.mark.integration
@pytest.mark.parametrize("family", FAMILIES)
def test_the_estimate_covers_what_a_block_keeps_for_the_backward_pass(family):
    side = 16 if family == "sd3" else 64
    context = context_of(
        {"diffusion.height": side, "diffusion.width": side, "diffusion.max_sequence_length": 4}, family
    )
    kind, kept = context.built("model")[0], {}
    estimate, pipeline = Estimate.of(kind, context), kind.pipeline.load(torch.float32)
    with torch.no_grad():
        prompt = kind.family.encode(pipeline, "red", kind.prompt_tokens, "cpu")
    weights = {own.data_ptr() for own in pipeline.transformer.requires_grad_().parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() / 4
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        latents, one = torch.randn(1, *kind.latent_shape), torch.ones(1)
        velocity = kind.family.velocity(pipeline.transformer, latents, one, prompt, one)
    assert velocity.requires_grad
    found = sum(size for own, size in kept.items() if own not in weights) / estimate.blocks / estimate.block_input
    print(family, found)
    assert 0.6 * KEPT_PER_BLOCK < found <= KEPT_PER_BLOCK


def test_the_recipe_for_sd35_resolves(miles):
    result = miles("train", EXAMPLE / "sd35-ocr.yaml", "--dry-run")
    assert result.status == 0, result.err
    for choice in ("trainer: diffusion_fsdp", "reward: ocr", "episode: flow_grpo", "loss_term: diffusion_kl"):
        assert f"# {choice}\n" in result.out
