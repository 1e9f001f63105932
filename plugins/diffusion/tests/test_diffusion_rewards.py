"""The rewards of images."""

import asyncio
import base64
import io
from pathlib import Path

import numpy
import PIL.Image
import pytest
import torch
import transformers
from miles_plugin_diffusion.output import Output
from miles_plugin_diffusion.rewards.ocr import likeness, wanted_text
from PIL import ImageDraw, ImageFont
from reward_server import reward_server
from test_diffusion_losses import WithImages
from tiny_pipelines import context_of, prepare

from miles_core import InputError, testing
from miles_core.testing.tiny import shared_path

FUNCTIONS = """
from miles_plugin_diffusion import generated_image as image_of

def plain(generated_image, prompt, label, metadata):
    generated_image.paste("black", (0, 0, 6, 4))
    return len(prompt) + label + metadata["bonus"] + len(metadata)

async def awaiting(generated_image): return generated_image.getpixel((0, 0))[0]
def of_episode(episode): return image_of(episode).getpixel((0, 0))[0]

async def upstream(args, samples):
    assert (args.diffusion_height, samples[0].generated_output.shape) == (8, (3, 1, 4, 6))
    assert samples[0].generated_image.size == (6, 4)
    return [round(255 * float(sample.generated_output[0].mean())) for sample in samples]

def of_the_row(generated_image, metadata): return metadata["output"]
def misnamed(image, prompt): return 0
"""


def scores(changes, images, prompt="red top", **metadata):
    row = testing.make_prompt(prompt, None if '"' in prompt else 4, metadata={"bonus": 10} | metadata)
    group = testing.make_group([0.0] * len(images), prompt=row)
    for episode, image in zip(group.episodes, images, strict=True):
        episode.reward, episode.metadata["output"] = None, Output(image)
    asyncio.run(context_of({"reward.type": None} | changes).rewards.score(group))
    assert group.failure is None
    return group.rewards


def reds():
    return [PIL.Image.new("RGB", (6, 4), (red, 0, 0)) for red in (30, 200)]


def noise(size=(6, 4)):
    return PIL.Image.fromarray(numpy.random.default_rng(0).integers(0, 256, (*size[::-1], 3), numpy.uint8))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"reward.terms": {"mine.plain": 1, "mine.awaiting": 1}}, [52, 222]),
        ({"reward.type": "mine.of_episode"}, [30, 200]),
        ({"reward.type": "mine.upstream"}, [30, 200]),
        ({"custom_rm.path": "mine.upstream"}, [30, 200]),
    ],
)
def test_a_function_gets_the_image(changes, expected):
    Path("mine.py").write_text(FUNCTIONS)
    assert scores(changes, reds()) == expected


def test_the_image_does_not_displace_the_rows_own_metadata():
    Path("mine.py").write_text(FUNCTIONS)
    assert scores({"reward.type": "mine.of_the_row"}, reds(), output=3) == [3, 3]


def test_a_function_that_would_miss_the_image_is_refused():
    Path("mine.py").write_text(FUNCTIONS)
    with pytest.raises(InputError, match=r"takes \(image, prompt\). A reward of images takes generated_image"):
        context_of({"reward.type": "mine.misnamed"})


def test_compressibility_is_minus_the_kilobytes():
    noise((64, 64)).save("noise.jpg", quality=95)
    flat, noisy = scores({"reward.type": "compressibility"}, [PIL.Image.new("RGB", (64, 64)), noise((64, 64))])
    assert flat > noisy == -Path("noise.jpg").stat().st_size / 1000


def test_a_server_gets_the_image(monkeypatch):
    def answer(request):
        image = PIL.Image.open(io.BytesIO(base64.b64decode(request["image"])))
        return 200, f'{{"score": {image.getpixel((0, 0))[0] + len(request["prompt"])}}}'

    monkeypatch.setenv("TOKEN", "secret-word")
    with reward_server(monkeypatch) as server:
        server.answer = answer
        changes = {"image_server.url": server.url, "image_server.token_variable": "TOKEN", "reward_dict.key": "score"}
        assert scores(changes, reds()) == [37, 207]
    assert server.requests[0]["token"] == "Bearer secret-word"


def clip_style(name):
    if not (folder := shared_path(name)).exists():
        torch.manual_seed(0)
        text = prepare.SIZES | {"max_position_embeddings": 6, "bos_token_id": 0, "pad_token_id": 0, "eos_token_id": 9}
        vision = prepare.SIZES | {"image_size": 8, "patch_size": 4}
        config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision)
        getattr(transformers, f"{name}Model")(config).save_pretrained(folder)
        size = {"height": 8, "width": 8}
        images = getattr(transformers, f"{name}ImageProcessorPil")(size=size, crop_size=size)
        getattr(transformers, f"{name}Processor")(images, prepare.tokenizer(6)).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", ["CLIP", pytest.param("Siglip", marks=pytest.mark.integration)])
def test_pickscore_is_the_scaled_cosine_of_any_clip_style_model(name):
    folder, images = clip_style(name), [noise(), reds()[1]]
    model, processor = (own.from_pretrained(folder) for own in (transformers.AutoModel, transformers.AutoProcessor))
    text = model.get_text_features(torch.tensor([[2, 5, 9, 0, 0, 0]]), torch.tensor([[1, 1, 1, 0, 0, 0]])).pooler_output
    seen = model.get_image_features(**processor(images=images, return_tensors="pt")).pooler_output
    logits = model.logit_scale.exp() * torch.cosine_similarity(seen, text) + getattr(model, "logit_bias", 0)
    changes = {"reward.type": "pickscore", "pickscore.model_path": folder}
    assert scores(changes, images) == pytest.approx((logits / 26).tolist(), abs=1e-6)
    assert len(scores(changes, images, "red " * 50)) == 2


@pytest.mark.integration
def test_ocr_reads_the_quoted_text():
    def sign(text):
        image = PIL.Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(image).text((20, 100), text, "black", ImageFont.load_default(36))
        return image

    images = [sign("Open Door"), sign("Oven Door"), sign("")]
    assert scores({"reward.type": "ocr"}, images, 'A sign that says "OPEN DOOR".') == [1, 1 - 1 / 8, 0]


def test_what_ocr_looks_for_and_how_it_counts():
    assert wanted_text(testing.make_prompt('A "" sign: \u201cNo Way\u201d, and "more"', None)) == "noway"
    assert wanted_text(testing.make_prompt('A sign: "No"', "Yes")) == "yes"
    with pytest.raises(ValueError, match="no text in double quotes"):
        wanted_text(testing.make_prompt("A sign", None))
    assert [likeness(found, "open") for found in ("reopened", "oen", "", "a long way off")] == [1, 0.75, 0, 0]


class ScoringImages(WithImages, testing.RewardContract):
    __test__ = False

    def completed(self, episode):
        episode.metadata["output"] = Output(noise((4 + episode.index, 8)))
        return episode


class TestCompressibility(ScoringImages):
    __test__, changes = True, {"reward.type": "compressibility"}


@pytest.mark.integration
class TestPickScore(ScoringImages):
    __test__ = True
    changes = property(lambda self: {"reward.type": "pickscore", "pickscore.model_path": clip_style("CLIP")})


@pytest.mark.acceptance
class TestOcr(ScoringImages):
    __test__, changes = True, {"reward.type": "ocr"}
