"""Each current model family in a real server of its own."""

import asyncio
import base64
import json
import os
import re
from pathlib import Path

import pytest
import torch
from contrary_routes import DIFFER, REPLAY, in_turns
from families import FAMILIES, MOE, ON_SGLANG, TEXT, VISION, make_family
from miles_plugin_sglang import wire
from miles_plugin_sglang.endpoint import Endpoint
from pictured import PICTURED, with_pictures
from real_servers import GAP, largest, running_server
from runs import plugin, write_rows
from safetensors.torch import load_file, save_file
from transformers.activations import ACT2FN
from vision import PLACEHOLDER, PlainVision, as_file, make_vision_model, picture

from miles_core.driver.assembly import Assembly
from miles_core.testing.bench import Bench

SYNC_GAP = "train/train_rollout_logprob_max_diff"
# Small buckets, so that tensors which SGLang joins could fall into different ones.
CHECKED = {"weights.check_equal": True, "transfer.buffer_size": 1}
REPLAYED = ["qwen3_moe", "glm4_moe"]


def those_that(cell):
    return [name for name in ON_SGLANG if ON_SGLANG[name] == cell]


def make_seeing(folder, name, **changes):
    """SGLang gives Qwen3.5 DeepStack unless its config rules that out."""
    tower = {"deepstack_visual_indexes": []} if name == "qwen3_5_vl" else {}
    return make_vision_model(folder, name, vision_config=VISION[name][1]["vision_config"] | tower, **changes)


def by_position():
    return plugin("reward", lambda episode: episode.index)


def sources_of(folder):
    """Return the text of the model's own file in SGLang."""
    (models,) = Path(os.environ["MILES_SGLANG_PYTHON"]).glob("lib/*/site-packages/sglang/srt/models")
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return "".join(text for file in models.glob("*.py") if f"class {name}(" in (text := file.read_text()))


@pytest.mark.parametrize(
    ("name", "changes", "records"),
    [
        ("qwen3_moe", {}, {"routes"}),
        ("mixtral", {}, set()),
        ("qwen3_moe", {"sglang.urls": ["http://127.0.0.1:1"]}, set()),
    ],
)
def test_routes_are_replayed_unasked_only_where_a_server_is_sure_to_have_them(tmp_path, name, changes, records):
    settings = {"model.path": make_family(tmp_path, name), "model.dtype": "bfloat16"}
    assert Bench(["sglang"], settings | changes).context.records == records


@pytest.mark.acceptance
@pytest.mark.parametrize("name", [*filter(TEXT.get, those_that("Trains")), *those_that("Text only")])
def test_it_takes_a_publish_and_samples_as_the_trainer_scores(miles_train, tmp_path, name):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "A prompt beyond a window."}, {"prompt": "Hi"}])
    settings = CHECKED | {"model.path": make_family(tmp_path / "model", name), "data.path": rows, "optim.lr": 1e-3}
    run = miles_train(["sglang", by_position()], settings | (REPLAY if name in REPLAYED else {}))
    assert largest(run, SYNC_GAP) < GAP
    assert name not in REPLAYED or largest(run, DIFFER) < 0.01


@pytest.mark.acceptance
@pytest.mark.parametrize("name", [name for name in those_that("Trains") if name in VISION])
def test_it_does_so_with_images(miles_train, tmp_path, name):
    settings = CHECKED | PICTURED | {"model.path": make_vision_model(tmp_path, name), "optim.lr": 1e-3}
    assert largest(miles_train(with_pictures(), settings), SYNC_GAP) < GAP


@pytest.mark.acceptance
@pytest.mark.parametrize("name", those_that("Loads"))
def test_it_takes_a_publish_where_a_cpu_cannot_sample(tmp_path, name):
    options = {"skip-server-warmup": True} | ({"attention-backend": "intel_amx"} if name == "gpt_oss" else {})
    folder = make_seeing(tmp_path, name) if name in VISION else make_family(tmp_path, name)
    settings = CHECKED | {"model.path": folder, "sglang.options": options}

    async def main():
        async with Assembly.built(Bench(["sglang"], settings).plan) as run:
            await run.start()
            await run.publish_first()
            return run.publisher.is_current

    assert asyncio.run(main())


@pytest.mark.acceptance
def test_qwen3_5_sees_images_where_it_has_no_linear_attention(miles_train, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("gated_attention")), prepend=os.pathsep)
    text = VISION["qwen3_5_vl"][1]["text_config"] | {"layer_types": ["full_attention"] * 4}
    # SGLang turns a quarter of each head, as the published models do, whatever `rope_parameters` say.
    text |= {"head_dim": 64, "rope_parameters": text["rope_parameters"] | {"partial_rotary_factor": 0.25}}
    config = make_seeing(tmp_path, "qwen3_5_vl", text_config=text) / "config.json"
    config.write_text(config.read_text().replace('"full_attention_interval": 4', '"full_attention_interval": 1'))
    settings = CHECKED | PICTURED | {"model.path": tmp_path, "vision.train_tower": True}
    settings |= {"sglang.options": {"max-mamba-cache-size": 64}}
    assert largest(miles_train(with_pictures(), settings), SYNC_GAP) < GAP


@pytest.mark.acceptance
def test_routes_are_replayed_over_images(miles_train, tmp_path, monkeypatch):
    dense = VISION["qwen3_vl"][1]
    text = dense["text_config"] | MOE | {"moe_intermediate_size": 48}
    # SGLang takes it that there are three, as in the published models.
    tower = dense["vision_config"] | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
    monkeypatch.setitem(FAMILIES, "qwen3_vl", ("qwen3_vl_moe", dense | {"text_config": text, "vision_config": tower}))
    weights = load_file(file := make_vision_model(tmp_path, "qwen3_vl") / "model.safetensors")
    # Published checkpoints have the experts' matrices turned, and SGLang needs that.
    turned = {name: own.mT.contiguous() for name, own in weights.items() if ".experts." in name}
    save_file(weights | turned, file, {"format": "pt"})
    run = miles_train(with_pictures(), CHECKED | PICTURED | REPLAY | {"model.path": tmp_path})
    assert largest(run, SYNC_GAP) < GAP
    assert largest(run, DIFFER) < 0.01


@pytest.mark.acceptance
def test_why_gemma_3_is_refused_images(tmp_path):
    """The server gives the log-probs of a model with quick GELU in its tower, and causal attention in its images."""
    folder = make_vision_model(tmp_path / "model", "gemma3_vl")
    # SGLang's processor looks for the published names.
    published = {"<soi>": "<start_of_image>", "<eoi>": "<end_of_image>", "<image>": "<image_soft_token>"}
    for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        file.write_text(re.sub("|".join(published), lambda found: published[found[0]], file.read_text()))
    plain, image = PlainVision(folder), picture(0)
    body = {"text": "See <start_of_image> now", "image_data": [base64.b64encode(as_file(image)).decode()]}
    inputs = plain.processor(text=[body["text"]], images=[[image]], return_tensors="pt")
    body |= {"sampling_params": {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}, "return_logprob": True}
    settings = {"model.path": folder, "sglang.options": {"enable-multimodal": True}}
    with running_server(tmp_path / "server.log", settings) as server:
        reply = asyncio.run(
            Endpoint(server.url, server.key, 60).call("/generate", body | {"return_prompt_token_ids": True})
        )
    assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    logprobs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)

    def gap(activation, is_causal):
        for layer in plain.model.model.vision_tower.encoder.layers:
            layer.mlp.activation_fn = ACT2FN[activation]
        ids = torch.tensor([[*reply["prompt_token_ids"], *tokens]])
        kinds = ((ids == PLACEHOLDER) & (not is_causal)).long()
        logits = plain.model(ids, pixel_values=inputs["pixel_values"], token_type_ids=kinds).logits[0, -13:-1]
        return (logits.log_softmax(-1)[range(12), tokens] - torch.tensor(logprobs)).abs().max()

    assert gap("gelu_pytorch_tanh", is_causal=False) > GAP
    assert gap("gelu_pytorch_tanh", is_causal=True) > 10 * gap("quick_gelu", is_causal=True)


@pytest.mark.integration
@pytest.mark.parametrize("name", those_that("No model"))
def test_it_has_no_such_model(tmp_path, name):
    assert sources_of(make_family(tmp_path, name)) == ""


@pytest.mark.integration
def test_routes_and_an_adapter_across_turns_and_updates(miles_train, tmp_path, calls, monkeypatch):
    monkeypatch.setattr(wire, "_TOKENS_WITH_ADAPTER", 3)
    settings = {"model.path": make_family(tmp_path / "model", "qwen3_moe")} | REPLAY
    settings |= {"lora.rank": 4, "weights.check_equal": True, "train.steps": 4, "rollout.stop_token_ids": None}
    # Requests then queue for the server, and cross the changes of adapter.
    settings |= {"optim.lr": 1e-3, "sglang.server_concurrency": 6, "sglang.health_timeout": 60}
    run = miles_train(["sglang", "fully_async", by_position(), in_turns()], settings)
    # Those of stale tokens may differ, but routes that were out of place by a position or a layer mostly would.
    assert (run.steps[0][DIFFER], largest(run, DIFFER) < 0.3) == (0, True)
    assert largest(run, "weights/probe_logprob_max_diff") < GAP
    assert {
        body["routed_experts_start_len"] > 0 for path, body in calls if "return_routed_experts" in (body or ())
    } == {False, True}
    # The others have sampled the end of the text, which depends on when the weights changed.
    assert {sum(sample["loss_mask"]) for sample in run.samples if sample["status"] == "truncated"} == {8}
    assert not [path for path, _ in calls if path.startswith("/update_weights_from_distributed")]
