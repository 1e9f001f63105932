"""Adapters, against plain peft."""

import json

import peft
import pytest
import torch
from gradients import BARE_GRADIENT, awkward_groups, make_adapter, trained, weights_in
from runs import first_logprob_as_reward, plugin
from safetensors.torch import load_file, save_file
from tiny_models import make_model, make_uneven_model

import miles_core
from miles_core import InputError
from miles_core.testing.tiny import load_plain, plain_logprobs
from miles_core.types.sequences import sequences_of

LORA = {"lora.rank": 4, "lora.alpha": 8}
GAP = "train/train_rollout_logprob_max_diff"


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [("llama", []), ("qwen2", ["q_proj,v_proj", "lm_head"]), ("gpt2", []), ("gemma2", []), ("qwen3_moe", ["o_proj"])],
)
def test_engine_export_and_adapter_are_one_model(train, tmp_path, architecture, targets, device):
    model = make_uneven_model(tmp_path / "model", architecture)
    changes = LORA | {"model.path": model, "lora.target_modules": targets, "weights.probe": True}
    run = train(changes | {"model.device": device, "model.dtype": "float32", "weights.check_equal": True})
    assert max(run.column(GAP) + run.column("weights/probe_logprob_max_diff")) < 1e-4
    adapted = peft.PeftModel.from_pretrained(load_plain(model), run.folder / "hf/adapter")
    tokens = [1, 9, 8], [40, 41, 42]
    merged, base = (plain_logprobs(load_plain(folder), *tokens) for folder in (run.folder / "hf", model))
    torch.testing.assert_close(merged, plain_logprobs(adapted, *tokens), rtol=0, atol=1e-4)
    assert (merged - base).abs().max() > 0.01
    start = weights_in(model)
    assert run.weights.keys() == start.keys()
    changed = {name.split(".")[-2] for name, weight in run.weights.items() if not weight.equal(start[name])}
    assert changed == set(",".join(targets).split(",")) if targets else all("proj" in n or "c_" in n for n in changed)
    assert all(".lora_" in name for name in load_file(run.folder / "checkpoints/step-000002/trainer/model.safetensors"))


@pytest.mark.parametrize("changes", [{}, {"train.recompute": "full", "train.max_tokens": 12}])
def test_the_gradient_from_a_starting_adapter_is_pefts(model, tmp_path, changes):
    adapted = make_adapter(model, tmp_path / "adapter", target_modules=["k_proj", "up_proj"], use_rslora=True)
    settings = BARE_GRADIENT | LORA | {"model.path": model, "lora.adapter_path": tmp_path / "adapter"}
    result = trained([], settings | changes | {"grpo.normalize": False, "loss.per_token": True}, [awkward_groups()])
    gains = [
        s.reward * plain_logprobs(adapted, s.prompt_ids, s.response_ids, 0.8)[s.mask]
        for s in sequences_of(awkward_groups())
    ]
    (-torch.cat(gains).mean()).backward()
    torch.optim.SGD(adapted.parameters(), lr=1).step()
    expected = dict(adapted.merge_and_unload().named_parameters())
    torch.testing.assert_close(result.published, expected, rtol=0, atol=1e-4)


def test_the_reference_is_the_actor_without_its_adapter(train, model, tmp_path):
    def recording(sequences):
        seen.extend(sequences)
        return [sequence.reward for sequence in sequences]

    seen, recording.inputs = [], ["ref_logprobs"]
    make_adapter(model, tmp_path / "adapter")
    changes = LORA | {"lora.adapter_path": tmp_path / "adapter", "weights.check_equal": True}
    assert max(train(changes, plugin("advantage", recording)).column(GAP)) < 1e-4
    base = load_plain(model)
    for s in seen:
        torch.testing.assert_close(s.ref_logprobs, plain_logprobs(base, s.prompt_ids, s.response_ids, 0.8))


def test_eval_applies_an_adapter_or_a_checkpoint(train, prompts):
    run = train(LORA | first_logprob_as_reward(prompts))
    first, last = (point["eval/sums"] for point in run.evals)
    assert abs(last - first) > 0.01
    for changes in ({"run.load": run.folder}, {"lora.adapter_path": run.folder / "hf/adapter"}):
        assert miles_core.evaluate(run.folder / "config.yaml", changes)["eval/sums"] == last


def test_a_checkpoints_scale_cannot_change(train, model, prompts, tmp_path):
    make_adapter(model, tmp_path / "adapter", use_rslora=True)
    run = train(LORA | {"lora.adapter_path": tmp_path / "adapter", "eval_sets.paths": {"sums": str(prompts)}})
    with pytest.raises(InputError, match="another scale"):
        train(LORA | {"run.load": run.folder})
    with pytest.raises(InputError, match="another scale"):
        miles_core.evaluate(run.folder, {"run.load": run.folder, "lora.adapter_path": None, "lora.alpha": 64})


def test_in_bfloat16_the_engine_gets_the_rounded_export(model):
    result = trained([], LORA | {"model.path": model, "model.dtype": "bfloat16"}, [awkward_groups()] * 2)
    torch.testing.assert_close(result.published, {n: w.bfloat16() for n, w in result.exported.items()}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora.target_modules": ["q_proj", "v_prj"]}, "v_prj is not a linear layer"),
        ({"lora.target_modules": ["nothing"]}, "Cannot adapt --target-modules"),
        ({"lora.target_modules": ["embed_tokens"]}, "embed_tokens is not a linear layer"),
        ({"lora.target_modules": ["lm_head"]}, "tied to the embedding"),
        ({"lora.adapter_path": "adapter", "lora.rank": 2}, "needs --lora-rank 4 --lora-alpha 8"),
        ({"lora.adapter_path": "adapter", "lora.target_modules": ["q_proj"]}, "does not fit"),
        ({"lora.adapter_path": "."}, "no adapter_config.json. Try"),
    ],
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_bad_settings_are_named(train, model, tmp_path, changes, message):
    make_adapter(model, tmp_path / "adapter")
    with pytest.raises(InputError, match=message):
        train(LORA | changes)


@pytest.mark.parametrize("fault", ["a missing tensor", "another model", "dora", "a cut file", "pissa"])
def test_an_adapter_that_would_not_be_applied_whole_is_refused(train, model, tmp_path, fault):
    base = make_model(tmp_path / "base", hidden_size=16) if fault == "another model" else model
    make_adapter(base, folder := tmp_path / "adapter", use_dora=fault == "dora")
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    if fault == "a missing tensor":
        save_file({name: tensor.clone() for name, tensor in list(load_file(weights).items())[1:]}, weights)
    if fault == "a cut file":
        weights.write_bytes(weights.read_bytes()[:-9])
    if fault == "pissa":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(InputError, match=r"adapter|Only plain LoRA"):
        train(LORA | {"lora.adapter_path": folder})


@pytest.mark.parametrize("own_process", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_in_bfloat16_the_engine_has_updates_that_a_merge_would_round_away(train, monkeypatch, own_process):
    async def merged(weights, engine):
        return await engine.load_weights(await weights.send(dict))

    settings = {"model.dtype": "bfloat16", "lora.rank": 4, "optim.lr": 3e-4, "train.steps": 3}
    gap = "train/train_rollout_logprob_abs_diff"
    found = train(settings | {"engine.own_process": own_process}).column(gap)
    rounded = train(settings, plugin("transport", merged)).column(gap)
    assert sum(found[1:]) < 0.75 * sum(rounded[1:])
