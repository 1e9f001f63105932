"""What a server is sent for images, and what is refused. None of it needs a server."""

import asyncio
import base64
import io
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from miles_bundled_vision import IMAGE, Images, Processor
from miles_plugin_sglang import image_files, vision
from miles_plugin_sglang.adapters import adaptable, what_stops
from miles_plugin_sglang.image_files import ImageFiles
from miles_plugin_sglang.layout import Layout
from miles_plugin_sglang.wire import Labels, body_of, check_request, generation_of
from pictured import PICTURES
from PIL import Image
from vision import make_vision_model, plain_processor

from miles_core import Attachment, GenerationRequest, InputError, MilesError, Sampling
from miles_core.testing.bench import Bench

MODEL = SimpleNamespace(placeholder_ids=(8, 9), vocab_size=10, ends_in_stop=lambda *_: False)
SPANS = (Attachment(IMAGE, "b", 6, 8), Attachment(IMAGE, "a", 1, 4))
REQUEST = GenerationRequest([1, 8, 8, 8, 2, 3, 8, 8, 4], Sampling(1), 0, attachments=SPANS)


@pytest.fixture(scope="module")
def context_of(tmp_path_factory):
    folder_of = cache(lambda name: make_vision_model(tmp_path_factory.mktemp(name), name))
    return lambda name, changes=None: Bench(["sglang"], {"model.path": folder_of(name)}, changes).context


def test_each_image_is_one_placeholder_and_the_first_names_the_cache():
    body = body_of(REQUEST, SimpleNamespace(adapter=None, takes_seeds=False), "v1", MODEL, ["first", "second"])
    assert (body["input_ids"], body["extra_key"]) == ([1, 8, 2, 3, 8, 4], "v1/a")
    assert list(body["sampling_params"]["logit_bias"]) == ["8", "9"]


def test_a_placeholder_outside_the_images_is_refused():
    check_request(REQUEST, MODEL)
    with pytest.raises(MilesError, match="not those of its images"):
        check_request(GenerationRequest([*REQUEST.token_ids, 9], Sampling(1), 0, attachments=SPANS), MODEL)


def test_a_reply_to_another_prompt_ends_the_run():
    def read(request, prompt):
        span = {"version": (labels := Labels()).of(0), "start": 0, "end": 1}
        details = {"finish_reason": {"type": "length"}, "output_token_logprobs": [[-1, 5]], "weight_versions": [span]}
        reply = {"output_ids": [5], "prompt_token_ids": prompt, "meta_info": details | {"prompt_tokens": len(prompt)}}
        return generation_of(reply, request, labels, MODEL).token_ids

    assert read(REQUEST, REQUEST.token_ids) == [5]
    for request, prompt in ((REQUEST, REQUEST.token_ids[::-1]), (GenerationRequest([1], Sampling(1), 0), [1, 1])):
        with pytest.raises(MilesError, match="not the request's"):
            read(request, prompt)


def test_the_servers_processor_makes_the_trainers_pixels_of_a_file(context_of, monkeypatch):
    settings = {"max_pixels": 64 * 96, "resample": 2, "image_mean": [0.1, 0.9, 0.3]}
    context = context_of("qwen3_vl", {"vision.processor_kwargs": settings})
    images = [Attachment(IMAGE, Images(context).store(own), 0, 1) for own in PICTURES]
    files, opened, open = ImageFiles(context), [], Images.open
    monkeypatch.setattr(Images, "open", lambda self, digest: opened.append(digest) or open(self, digest))

    async def main():
        first = await files.urls(images * 2)
        assert (await files.urls(images), len(opened)) == (first[:3], 3)
        files.renew()
        monkeypatch.setattr(image_files, "_KEPT_BYTES", 1)
        renewed = await files.urls(images)
        assert await files.urls(images) == renewed
        assert (len(opened), set(first) & set(renewed)) == (9, set())
        return renewed

    options, trainers = (
        vision.image_options(context)["mm-process-config"],
        Processor(context.model.path, context.config),
    )
    for url, own in zip(asyncio.run(main()), PICTURES, strict=True):
        sent = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        made = plain_processor(context.model.path).image_processor([sent], return_tensors="pt", **options["image"])
        torch.testing.assert_close(dict(made), trainers.pixels(own), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "fault"), [("gemma3_vl", "another activation"), ("smolvlm", "no such model"), ("qwen3_5_vl", "deepstack")]
)
def test_images_are_refused_where_sglang_would_not_see_them_as_the_trainer_does(context_of, name, fault):
    with pytest.raises(InputError, match=f"SGLang .*{fault}"):
        context_of(name).check_attachments(IMAGE)


def test_so_is_a_server_with_other_options(context_of):
    context = context_of("qwen3_vl")
    fit = {name.replace("-", "_"): own for name, own in vision.image_options(context).items()}
    vision.check_server("here", fit, context.config)
    for name in fit:
        with pytest.raises(InputError, match=f"needs.* --{name.replace('_', '-')}"):
            vision.check_server("here", fit | {name: None}, context.config)
    with pytest.raises(InputError, match="--rl-on-policy-target, which"):
        vision.check_server("here", fit | {"rl_on_policy_target": "fsdp"}, context.config)


def test_a_towers_layers_are_not_taken_for_the_language_models():
    names = ["vision_tower.layers.0.q_proj", "vision_tower.layers.0.k_proj", "language_model.layers.0.q_proj"]
    layout = Layout({f"{name}.weight": (2, 2) for name in names})
    of_tower, _, of_text = ({f"{name}.lora_A.weight": torch.ones(4, 2)} for name in names)
    assert (adaptable(layout), what_stops(of_text, layout, 4, ["all"])) == (["q_proj"], None)
    assert "does not adapt a vision tower" in what_stops(of_text | of_tower, layout, 4, ["all"])


def test_a_server_needs_the_processor_settings_of_the_starting_adapter(context_of, tmp_path):
    context = context_of("qwen3_vl")
    fit = {name.replace("-", "_"): own for name, own in vision.image_options(context).items()}
    (tmp_path / "processor_kwargs.json").write_text('{"image_mean": [0.1, 0.2, 0.3]}')
    adapted = replace(context.config, lora=replace(context.config.lora, adapter_path=str(tmp_path)))
    with pytest.raises(InputError, match=r'needs .*"image_mean": \[0.1, 0.2, 0.3\]'):
        vision.check_server("here", fit, adapted)
