"""Servers with less room than the model, and models that SGLang would read otherwise than the trainer."""

import asyncio
import json

import pytest
from gradients import make_adapter
from miles_plugin_sglang.arguments import launch_on
from miles_plugin_sglang.endpoint import Endpoint
from real_servers import GAP, largest
from runs import write_rows
from tiny_models import make_model

from miles_core import GenerationRequest, InputError, Rank, Sampling
from miles_core.testing.bench import Bench

ROOM = 20
ATTACHED = {"sglang.urls": ["http://127.0.0.1:1"]}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


@pytest.fixture
def small_server(monkeypatch):
    """Answers in place of a server that has room for `ROOM` tokens, and never ends a response by itself."""
    state = {"version": "default"}

    async def call_on(self, session, path, body):
        if path == "/update_weight_version":
            state["version"] = body["new_version"]
        if path != "/generate":
            sizes = {"tp_size": 1, "device": "cpu", "max_req_input_len": ROOM}
            return sizes | {"version": "0.5.21", "weight_version": "default", "model_path": ""}
        count = body["sampling_params"]["max_new_tokens"]
        assert len(body["input_ids"]) < len(body["input_ids"]) + count <= ROOM
        details = {
            "finish_reason": {"type": "length"},
            "prompt_tokens": len(body["input_ids"]),
            "output_token_logprobs": [[-1.0, 5]] * count,
            "weight_versions": [{"version": state["version"], "start": 0, "end": count}],
        }
        return {"output_ids": [5] * count, "meta_info": details}

    monkeypatch.setattr(Endpoint, "call_on", call_on)


def test_an_episode_that_reaches_the_servers_limit_is_truncated(small_server, miles_train):
    run = miles_train(["sglang"], ATTACHED | {"debug.rollout_only": True, "optim.lr": None, "train.steps": 1})
    assert {(len(s["prompt_ids"] + s["response_ids"]), s["status"]) for s in run.samples} == {(ROOM, "truncated")}


def test_a_run_whose_prompts_all_exceed_the_servers_limit_ends(small_server, miles_train, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "x" * ROOM, "label": 1}] * 2)
    with pytest.raises(InputError, match=f"All 2 prompts .* longer than {ROOM - 1} tokens"):
        miles_train(["sglang"], ATTACHED | {"debug.rollout_only": True, "optim.lr": None, "data.path": rows})


@pytest.mark.parametrize(("for_evaluation", "context_length"), [(False, ROOM), (True, 512)])
def test_a_server_for_evaluation_limits_only_its_own_requests(small_server, for_evaluation, context_length):
    evaluating = {"eval_sglang.urls": ["http://127.0.0.1:2"], "eval_sets.paths": {"sums": __file__}}
    context = Bench(["sglang"], ATTACHED, evaluating).context
    context.for_evaluation = for_evaluation

    async def main():
        engine = context.parts.one("engine").value
        try:
            await engine.start()
            return [await engine.generate(GenerationRequest([5] * n, Sampling(8), 0)) for n in (17, ROOM, 99)]
        finally:
            await context.parts.close()

    assert [(len(r.token_ids), r.finish) for r in asyncio.run(main())] == [(3, "length"), (0, "length"), (0, "length")]
    assert context.model.context_length == context_length


def test_dynamic_scaling_is_turned_off_in_a_server(small_server, miles_train, tmp_path):
    settings = {"model.path": make_model(tmp_path, rope_parameters=DYNAMIC)}
    context = Bench(["sglang"], settings, {"sglang.options": {"json-model-override-args": '{"a": 1}'}}).context
    words = dict(word.partition("=")[::2] for word in launch_on(1, "python", "model", context, Rank()).words)
    assert json.loads(words["--json-model-override-args"]) == {"a": 1, "rope_parameters": DYNAMIC | {"factor": 1.0}}
    with pytest.raises(InputError, match=r"dynamic RoPE.*--json-model-override-args"):
        miles_train(["sglang"], settings | ATTACHED)


@pytest.mark.integration
def test_a_real_server_with_yarn_a_small_cache_and_an_adapter_beside_the_model(miles_train, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
    model = make_model(tmp_path / "model", "qwen3", max_position_embeddings=64, rope_parameters=rope)
    make_adapter(model, model)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "x" * length, "label": 1} for length in (190, 240, 60)])
    settings = {"model.path": model, "data.path": rows, "rollout.stop_token_ids": None, "weights.check_equal": True}
    run = miles_train(["sglang"], settings | {"sglang.options": {"max-total-tokens": 200}})
    assert {len(s["prompt_ids"]) for s in run.samples} == {61, 191}
    assert max(len(s["prompt_ids"] + s["response_ids"]) for s in run.samples) == 194
    assert largest(run, "train/train_rollout_logprob_max_diff") < GAP


@pytest.mark.acceptance
@pytest.mark.parametrize(("rope", "length"), [(DYNAMIC, 64), (DYNAMIC | {"rope_type": "linear"}, 256)])
def test_a_real_server_agrees_to_the_end_of_a_scaled_context(miles_train, tmp_path, rope, length):
    model = make_model(tmp_path / "model", max_position_embeddings=64, rope_parameters=rope)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "x" * (length - 5), "label": 1}] * 2)
    run = miles_train(["sglang"], {"model.path": model, "data.path": rows, "rollout.stop_token_ids": None})
    assert max(len(s["prompt_ids"] + s["response_ids"]) for s in run.samples) == length
    assert largest(run, "train/train_rollout_logprob_max_diff") < GAP


def test_a_quantised_model_is_refused_for_training(small_server, miles_train, tmp_path):
    config = json.loads((file := make_model(tmp_path) / "config.json").read_text())
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(InputError, match="is quantised, and SGLang cannot take plain weights"):
        miles_train(["sglang"], ATTACHED | {"model.path": tmp_path})
