"""Checkpoints with towers, extra layers, side files and quantised weights, as their makers publish them."""

import json
import shutil

import pytest
import torch
from families import VISION_MOE, load_family, make_family
from gradients import awkward_groups, trained, weights_in
from safetensors.torch import load_file, save_file

from miles_core import InputError

UNCHANGED = {"optim.lr": 0, "train.steps": 1}


def rewrite(folder, weights, **config):
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def test_a_tower_mtp_layers_and_side_files_come_through_training(train, family_of, tmp_path):
    folder = shutil.copytree(family_of("qwen3_5_vl"), tmp_path / "model")
    rewrite(folder, start := weights_in(folder) | {"mtp.fc.weight": torch.randn(64, 128)})
    sides = {name: f'{{"from": "{name}"}}' for name in ("preprocessor_config.json", "video_preprocessor_config.json")}
    for name, text in sides.items():
        (folder / name).write_text(text)
    run = train({"model.path": folder, "optim.weight_decay": 0.1})
    assert run.weights.keys() == start.keys()
    same = {name for name, weight in run.weights.items() if weight.equal(start[name])}
    assert same == {name for name in start if name.startswith(("mtp.", "model.visual."))}
    assert {name: (run.folder / "hf" / name).read_text() for name in sides} == sides


def test_a_tied_head_that_the_checkpoint_stores_follows_the_embedding(train, tmp_path):
    folder = make_family(tmp_path / "model", "qwen3", tie_word_embeddings=True)
    start = weights_in(folder)
    rewrite(folder, start | {"lm_head.weight": start["model.embed_tokens.weight"].clone()})
    weights = train({"model.path": folder}).weights
    assert weights["lm_head.weight"].equal(weights["model.embed_tokens.weight"])
    assert not weights["lm_head.weight"].equal(start["model.embed_tokens.weight"])


def test_blockwise_fp8_is_dequantised(train, family_of, tmp_path, logs):
    folder, stored, expected = shutil.copytree(family_of("deepseek_v3"), tmp_path / "model"), {}, {}
    for name, weight in (weights_in(folder) | {"model.layers.4.mlp.down_proj.weight": torch.randn(16, 16)}).items():
        stored[name] = expected[name] = weight
        if "proj" in name:
            scales = 2.0 ** -torch.randint(2, 6, [size // 8 for size in weight.shape])
            spread = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
            stored |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            expected[name] = stored[name].float() * spread
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    rewrite(folder, stored, quantization_config=method)
    run = train(UNCHANGED | {"model.path": folder})
    torch.testing.assert_close(run.weights, expected, rtol=0, atol=0)
    assert any("dequantised" in line for line in logs)
    assert not hasattr(load_family(run.folder / "hf").config, "quantization_config")


def test_mxfp4_is_dequantised(train, family_of, tmp_path):
    folder, stored, expected = shutil.copytree(family_of("gpt_oss"), tmp_path / "model"), {}, {}
    values = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    for name, weight in weights_in(folder).items():
        if not name.endswith(("gate_up_proj", "down_proj")):
            stored[name] = expected[name] = weight
            continue
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        exponents = torch.randint(120, 123, codes.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}
        expected[name] = (values[codes.long()] * 2 ** (exponents[..., None] - 127.0)).flatten(2).mT
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4"})
    torch.testing.assert_close(train(UNCHANGED | {"model.path": folder}).weights, expected, rtol=0, atol=0)


def test_another_quantisation_is_refused_by_name(train, family_of, tmp_path):
    folder = shutil.copytree(family_of("qwen3"), tmp_path / "model")
    rewrite(folder, weights_in(folder), quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(InputError, match=r"is quantised \(gptq\)"):
        train({"model.path": folder})


def test_a_checkpoint_of_the_text_only_class_resumes_into_the_whole_model(family_of, tmp_path):
    """Format 1 trained Qwen3.5 in that class."""
    settings = {"model.path": family_of("qwen3_5_vl")}
    trained([], settings, [awkward_groups()], save=tmp_path / "saved")
    expected = trained([], settings, [awkward_groups()], load=tmp_path / "saved")
    for file in (tmp_path / "saved").glob("*.safetensors"):
        named = load_file(file).items()
        save_file({name.replace("model.language_model.", "model."): own.clone() for name, own in named}, file)
    found = trained([], settings, [awkward_groups()], load=tmp_path / "saved")
    torch.testing.assert_close(found.exported, expected.exported, rtol=0, atol=0)


def test_stacked_experts_that_transformers_turns_over_are_turned_back(train, tmp_path):
    text = VISION_MOE["qwen3_vl_moe"][1]["text_config"] | {"moe_intermediate_size": 24}
    start = weights_in(folder := make_family(tmp_path / "model", "qwen3_vl_moe", text_config=text))
    rewrite(folder, start := {name: own.mT.contiguous() if ".experts." in name else own for name, own in start.items()})
    assert start["model.language_model.layers.0.mlp.experts.down_proj"].shape == (4, 24, 64)
    run = train(UNCHANGED | {"model.path": folder, "weights.check_equal": True})
    torch.testing.assert_close(run.weights, start, rtol=0, atol=0)
