"""The renderer gives a chat with images the tokens that transformers' processor gives it."""

import re
import shutil
from pathlib import Path

import pytest
from families import VISION
from miles_bundled_vision import ImageError, Images, Processor, image_mark, image_part
from runs import plugin
from vision import PLACEHOLDER, picture, plain_processor

from miles_core import InputError
from miles_core.driver.context import Context
from miles_core.testing import ScriptedEngine

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = [picture(0), picture(1, (64, 160))]


def text(words):
    return {"type": "text", "text": words}


def chat_with(first, second):
    return [
        {"role": "user", "content": [first, text("Is this\n")]},
        {"role": "assistant", "content": [text("Yes")]},
        {"role": "user", "content": [text("like a"), second, first]},
    ]


def tokens_of(context, messages):
    return context.renderer.tokenize(context.renderer.text(messages), is_start=True)


@pytest.mark.parametrize("name", [*VISION, pytest.param(SMOLVLM, marks=pytest.mark.integration)])
def test_the_tokens_are_the_processors(plan_of, vision_model_of, name):
    context = Context(plan_of({"model.path": (folder := vision_model_of(name) if name in VISION else name)}))
    digests = [Images(context).store(own) for own in PICTURES]
    found = tokens_of(context, chat_with(*map(image_part, digests)))
    plain = chat_with(*({"type": "image", "image": own} for own in PICTURES))
    (expected,) = plain_processor(folder).apply_chat_template(plain, add_generation_prompt=True, tokenize=True)
    assert found.token_ids == expected
    assert [own.digest for own in found.attachments] == [*digests, digests[0]]
    attached = {place for own in found.attachments for place in range(own.start, own.stop)}
    assert {place for place, token in enumerate(expected) if token in context.model.placeholder_ids} <= attached


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3_vl"])
def test_text_that_spells_an_image_stays_text(plan_of, vision_model_of, name):
    context = Context(plan_of({"model.path": vision_model_of(name)}))
    said = f"<image> <soi> <video> {image_mark(digest := Images(context).store(PICTURES[0]))}"
    for content, count in ((said, 0), ([text(said), image_part(digest)], 1)):
        found = tokens_of(context, [{"role": "user", "content": content}])
        assert len(found.attachments) == count
        assert found.token_ids.count(PLACEHOLDER) == sum(own.stop - own.start for own in found.attachments)
        assert said in context.model.tokenizer.decode(found.token_ids)


def with_template(plan_of, vision_model_of, tmp_path, template):
    (tmp_path / "own.jinja").write_text(template)
    return Context(plan_of({"model.path": vision_model_of("smolvlm"), "model.chat_template": tmp_path / "own.jinja"}))


def test_a_template_that_reads_only_parts_gets_the_text(plan_of, vision_model_of, tmp_path):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    context = with_template(plan_of, vision_model_of, tmp_path, template)
    assert context.renderer.text([{"role": "user", "content": "Hello"}]) == "Hello"
    with pytest.raises(InputError, match="writes <image> 0 times for 1 images"):
        context.renderer.text([{"role": "user", "content": [image_part(Images(context).store(PICTURES[0]))]}])


@pytest.mark.parametrize(
    ("name", "kwargs", "placeholders"),
    [
        ("smolvlm", {"do_image_splitting": False}, 4),
        ("qwen3_vl", {"max_pixels": 64 * 64}, 3),
        ("qwen3_vl", {"size": {"shortest_edge": 1024, "longest_edge": 4096}}, 3),
        ("gemma3_vl", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}, 100),
    ],
)
def test_the_processors_settings_hold_in_the_run_and_its_export(plan_of, vision_model_of, name, kwargs, placeholders):
    context = Context(plan_of({"model.path": vision_model_of(name), "vision.processor_kwargs": kwargs}))
    found = context.renderer.tokenize(image_mark(Images(context).store(PICTURES[1])), is_start=True)
    assert found.token_ids.count(PLACEHOLDER) == placeholders
    context.kind.value.finish_export(export := shutil.copytree(vision_model_of(name), Path("export").absolute()))
    again = Processor(str(export), plan_of().config)
    assert again.expansion(PICTURES[1].size).span_ids.count(PLACEHOLDER) == placeholders


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"do_splitting": False}, "has 'do_splitting'. The processor knows: .*do_image_splitting"),
        ({"size": "large"}, "cannot work"),
        ({"max_image_size": {"longest_edge": 64}}, "cannot change max_image_size"),
    ],
)
def test_bad_settings_of_the_processor_are_refused(plan_of, vision_model_of, kwargs, cause):
    with pytest.raises(InputError, match=cause):
        _ = Context(plan_of({"model.path": vision_model_of("smolvlm"), "vision.processor_kwargs": kwargs})).model


def test_a_shape_that_the_processor_refuses_is_the_images_fault(plan_of, vision_model_of):
    context = Context(plan_of({"model.path": vision_model_of("qwen3_vl")}))
    with pytest.raises(ImageError, match="has 1 x 300 pixels"):
        context.renderer.tokenize(image_mark(Images(context).store(picture(0, (1, 300)))), is_start=True)


def test_a_model_of_text_takes_neither_images_nor_their_settings(plan_of):
    with pytest.raises(InputError, match=r"\(llama\) takes no images"):
        tokens_of(context := Context(plan_of()), [{"role": "user", "content": [image_part("0" * 64)]}])
    assert not context.model.placeholder_ids
    with pytest.raises(InputError, match="would have no effect"):
        _ = Context(plan_of({"vision.train_tower": True})).model


def test_an_engine_that_reads_no_images_is_refused_as_the_first_is_rendered(plan_of, vision_model_of):
    context = Context(plan_of({"model.path": vision_model_of("smolvlm")}, plugin("engine", ScriptedEngine())))
    with pytest.raises(InputError, match=r"engine 'mine' .* cannot read attachments of the kind 'image'"):
        tokens_of(context, [{"role": "user", "content": [image_part("0" * 64)]}])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3_vl", "MARKMARKQ", "<soi>IMAGE<eoi><soi>IMAGE<eoi>Q"),
        ("qwen3_vl", "[user]<soi>MARK<eoi>Q", "[user]<soi>IMAGE<eoi>Q"),
        ("gemma3_vl", "MARK[user]<soi>Q", "[user]\n\n<soi>IMAGE<eoi>\n\nQ"),
    ],
)
def test_an_image_in_a_text_prompt_has_the_models_delimiters(plan_of, vision_model_of, name, text, expected):
    context = Context(plan_of({"model.path": vision_model_of(name)}))
    mark = image_mark(Images(context).store(PICTURES[0]))
    found = context.renderer.tokenize(text.replace("MARK", mark), is_start=False)
    assert re.sub("(<image>)+", "IMAGE", context.model.tokenizer.decode(found.token_ids)) == expected


def test_a_tools_schema_that_spells_an_image_stays_text(plan_of, vision_model_of):
    context = Context(plan_of({"model.path": vision_model_of("smolvlm")}))
    chat = [{"role": "user", "content": [image_part(Images(context).store(PICTURES[0]))]}]
    text = context.renderer.text(chat, tools=[{"description": "Zoom into <image>"}])
    found = context.renderer.tokenize(text, is_start=True)
    assert len(found.attachments) == 1
    assert "Zoom into <image>" in context.model.tokenizer.decode(found.token_ids)


def test_an_adapter_keeps_the_processors_settings(train, plan_of, vision_model_of):
    settings = {"model.path": vision_model_of("smolvlm"), "vision.processor_kwargs": {"do_image_splitting": False}}
    run = train(settings | {"lora.rank": 2, "train.steps": 1})
    context = Context(plan_of({"model.path": run.folder / "hf/adapter"}))
    found = context.renderer.tokenize(image_mark(Images(context).store(PICTURES[1])), is_start=True)
    assert found.token_ids.count(PLACEHOLDER) == 4


def test_a_resume_notices_another_processor(train, vision_model_of, tmp_path):
    settings = {"model.path": (folder := shutil.copytree(vision_model_of("smolvlm"), tmp_path / "model"))}
    first = train(settings | {"train.steps": 1})
    (file := folder / "processor_config.json").write_text(file.read_text().replace("0.5", "0.4"))
    with pytest.raises(InputError, match=r"is a different one, in processor_config\.json"):
        train(settings | {"run.load": first.folder})
