"""The context that a model's config gives, and agreement over all of it."""

import pytest
import transformers
from runs import write_rows
from tiny_models import make_model

from miles_core import InputError
from miles_core.driver.context import Context
from miles_core.testing.tiny import load_plain, make_tokenizer, plain_logprobs

ORIGINAL = "original_max_position_embeddings"
YARN, LINEAR, DYNAMIC = ({"rope_type": kind, "factor": 4.0} for kind in ("yarn", "linear", "dynamic"))
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, ORIGINAL: 16}
LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 16}


def scaled(rope):
    return {"max_position_embeddings": 64, "rope_parameters": rope | {"rope_theta": 100.0}}


def by_layer(full, sliding=None):
    kinds = {"full_attention": full, "sliding_attention": sliding or {"rope_type": "default"}}
    ropes = {name: rope | {"rope_theta": 100.0} for name, rope in kinds.items()}
    return {"max_position_embeddings": 64, "layer_types": list(kinds), "num_hidden_layers": 2, "rope_parameters": ropes}


@pytest.mark.parametrize(
    ("model_type", "fields", "length"),
    [
        ("llama", scaled(YARN), 256),
        ("llama", scaled(YARN | {ORIGINAL: 64}), 256),
        ("qwen3", scaled(YARN | {ORIGINAL: 48}), 192),
        ("llama", scaled(YARN | {ORIGINAL: 16}), 64),
        ("llama", scaled(YARN | {ORIGINAL: 8}), 64),
        ("qwen2", {"max_position_embeddings": 64, "rope_scaling": {"type": "yarn", "factor": 2.5}}, 160),
        ("llama", scaled(LINEAR), 256),
        ("llama", scaled(DYNAMIC), 64),
        ("llama", scaled(LLAMA_3), 64),
        ("llama", scaled(LONGROPE | {"factor": 4.0}), 16),
        ("olmo3", by_layer(YARN), 256),
        ("olmo3", by_layer(YARN, DYNAMIC), 64),
        ("olmo3", by_layer(LONGROPE | {"factor": 4.0}), 16),
        ("gemma3_text", by_layer(LINEAR), 64),
        ("gpt2", {"n_positions": 48}, 48),
        ("mpt", {"max_seq_len": 48}, 48),
    ],
)
def test_the_context_of_a_config(plan_of, tmp_path, model_type, fields, length):
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4}
    transformers.AutoConfig.for_model(model_type, **shape, **fields).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert Context(plan_of({"model.path": tmp_path})).model.context_length == length


@pytest.mark.parametrize(
    ("architecture", "rope", "plugins"),
    [("llama", YARN, []), ("qwen3", LINEAR, []), ("sliding", YARN, []), ("qwen2", YARN, ["true_on_policy"])],
)
def test_engine_and_trainer_agree_to_the_end_of_a_scaled_context(train, tmp_path, architecture, rope, plugins):
    folder = make_model(tmp_path / "model", architecture, **scaled(rope))
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "x" * length, "label": 1} for length in (250, 60)])
    settings = {"model.path": folder, "data.path": rows, "rollout.stop_token_ids": None, "rollout.n_samples": 2}
    run = train(settings | {"train.steps": 1}, *plugins)
    assert run.steps[0]["train/train_rollout_logprob_max_diff"] <= (0 if plugins else 1e-4)
    assert {len(s["prompt_ids"] + s["response_ids"]) for s in run.samples} >= {69, 256}
    for sample in run.samples[::2]:
        expected = plain_logprobs(load_plain(folder), sample["prompt_ids"], sample["response_ids"], 0.8)
        assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_context_is_no_longer_than_the_teachers(train, tmp_path):
    teacher = make_model(tmp_path / "teacher", "gpt2", max_position_embeddings=20)
    settings = {"teacher.load": teacher, "opd.enabled": True, "rollout.stop_token_ids": None, "train.steps": 1}
    assert max(len(s["prompt_ids"] + s["response_ids"]) for s in train(settings).samples) == 20
    with pytest.raises(InputError, match="21 is above --teacher-load's limit of 20"):
        train(settings | {"rollout.max_context_len": 21})
