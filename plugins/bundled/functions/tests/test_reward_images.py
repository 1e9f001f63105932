"""Each form of a reward function gets the row's images."""

import json
from pathlib import Path

import pytest
from miles_bundled_vision import Images
from PIL import Image
from runs import write_rows


def plain(episode, images):
    return images[0].getpixel((0, 0))[1] + images[0].width


def upstream(args, sample):
    return plain(None, sample.multimodal_inputs["images"])


def trl_column(completions, image, **_):
    return [plain(None, [own]) for own in image]


def trl_images(completions, images):
    return [plain(None, own) for own in images]


def trl_prompts(prompts, completions):
    return [plain(None, [chat[0]["content"][0]["image"]]) for chat in prompts]


def blind(episode):
    return 1


def blind_upstream(args, sample):
    return 1


def blind_trl(completions):
    return [1]


@pytest.fixture
def score(miles):
    Image.new("RGBA", (5, 3), (0, 0, 0, 0)).save("clear.png")

    def run(name, image="clear.png"):
        rows = [{"prompt": [{"role": "user", "content": "?"}], "image": image, "response": "a"}]
        result = miles("score", write_rows(Path("rows.jsonl"), rows), "--rm-type", f"{__name__}.{name}")
        assert result.status == 0, result.err
        return json.loads(result.out)["reward"], result.err

    return run


@pytest.mark.parametrize("name", ["plain", "upstream", "trl_column", "trl_images", "trl_prompts"])
def test_it_gets_the_image_as_the_model_sees_it(score, name):
    assert score(name)[0] == 255 + 5


@pytest.mark.parametrize("name", ["blind", "blind_upstream", "blind_trl"])
def test_no_image_is_opened_unless_it_is_asked_for(score, name, monkeypatch):
    monkeypatch.setattr(Images, "open", lambda *_: pytest.fail("opened"))
    assert score(name)[0] == 1


def test_replies_are_graded_without_a_file_that_is_missing(score):
    reward, said = score("blind", "gone.png")
    assert reward == 1
    assert "is graded without images" in said
