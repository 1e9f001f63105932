"""Images in episodes, and those that a run lists in images/."""

import base64
import io
import json
from random import Random

import pytest
from PIL import Image
from reports import (
    add_blob,
    add_images,
    data_in,
    first_episode,
    first_group,
    image_file,
    make_run,
    reported,
    rows_of,
    sample,
)


@pytest.fixture
def folder(tmp_path, model):
    return make_run(tmp_path / "run", model, rows_of(x=range(30)))


def log(folder, *samples):
    (folder / "samples" / "step-000001.jsonl").write_text("".join(json.dumps(own) + "\n" for own in samples))


def attached(*spans, kind="image"):
    return [{"kind": kind, "digest": digest, "start": start, "stop": stop} for digest, start, stop in spans]


def images_of(folder):
    return data_in(folder / "report.html")["images"]


def opened(image):
    return Image.open(io.BytesIO(base64.b64decode(image["source"].partition(",")[2])))


def test_an_image_stands_once_for_its_tiles_and_again_where_it_is_given_again(folder, miles):
    digest = add_blob(folder, image_file("red"))
    spans = attached((digest, 2, 4), (digest, 5, 7), (digest, 10, 4010)) + attached((digest, 4012, 4013), kind="sound")
    log(
        folder, sample(("ok", 1, 0), ("#" * 4000, 0, 0), ("so", 1, 0), ("#", 0, 0), prompt="a##-##b", attachments=spans)
    )
    run, image = reported(miles, folder), {"image": digest}
    assert first_group(run)["prompt"] == ["<s>a", image, "-", "b"]
    parts = [span["parts"] for span in first_episode(run)["segments"][0]["spans"]]
    assert parts == [["ok"], [image], ["so"], [{"note": "An attachment of the kind sound"}]]
    assert (folder / "report.html").read_text("utf-8").count("data:image/webp") == 1

    (folder / "config.yaml").write_text("model: {path: /gone}")
    assert first_group(reported(miles, folder))["prompt"] == [image]


def test_a_mark_that_the_model_wrote_stays_text(folder, miles):
    digest = add_blob(folder, image_file("red"))
    mark = f"<|image:{digest}|>"
    log(folder, sample(("a", 1, 0), messages=[{"role": role, "content": mark} for role in ("user", "assistant")]))
    run = reported(miles, folder)
    assert first_group(run)["opening"][0]["parts"] == [{"image": digest}]
    assert first_episode(run)["turns"][0]["parts"] == [mark]


def test_a_photo_is_turned_upright_and_a_missing_or_damaged_one_is_said_to_be(folder, miles):
    (exif := Image.Exif())[0x0112] = 6
    photo = image_file("red", (1200, 600), "JPEG", exif=exif)
    digests = [add_blob(folder, photo), add_blob(folder, photo[:700]), "0" * 64]
    log(folder, sample(("a", 1, 0), attachments=attached(*((own, at, at + 1) for at, own in enumerate(digests)))))
    reported(miles, folder)
    upright, damaged, missing = map(images_of(folder).get, digests)
    assert (opened(upright).size, upright["height"], dict(opened(upright).getexif())) == ((192, 384), 1200, {})
    assert "cannot be read as an image" in damaged["note"]
    assert "is missing" in missing["note"]


@pytest.mark.parametrize(
    ("span", "cause"), [(("../config.yaml", 0, 1), "no SHA-256"), (("0" * 64, 0, 99), "ends after")]
)
def test_a_faulty_attachment_is_named(folder, miles, span, cause):
    log(folder, sample(("a", 1, 0), attachments=attached(span)))
    result = miles("report", folder)
    assert (result.status, "line 1" in result.err, cause in result.err) == (2, True, True)


def test_images_share_the_bound_and_those_beyond_it_are_said_to_be_left_out(folder, miles, monkeypatch):
    monkeypatch.setattr("miles_bundled_monitoring.report.thumbnails.MOST_IMAGES", 3)
    monkeypatch.setattr("miles_bundled_monitoring.report.thumbnails.MOST_BYTES", 24000)
    digests = [add_blob(folder, b"P6 200 200 255\n" + Random(seed).randbytes(120000)) for seed in range(5)]
    log(folder, sample(("a", 1, 0), attachments=attached(*((own, at, at + 1) for at, own in enumerate(digests)))))
    reported(miles, folder)
    images = list(map(images_of(folder).get, digests))
    assert [4000 < len(image["source"]) <= 8000 for image in images[::2]] == [True] * 3
    assert ["left out" in image["note"] for image in images[1::2]] == [True] * 2


def test_a_run_without_tokens_has_strips_and_misses_no_tokenizer(folder, miles):
    (folder / "config.yaml").write_text("model: {path: /gone}")
    log(folder, sample(("abc", 1, 0), prompt_ids=[], response_ids=[]))
    for step in range(32):
        drawn = [
            (f"prompt {step}", "blue", reward, None) for reward in (0.5, 0.5, 0.5, 0.5, 3, -1)[: 1 + 5 * (step > 29)]
        ]
        add_images(folder, step, [*drawn, ("a cube", (step, 0, 0), None, "held_out")])
    (folder / "images" / "step-000029" / "index.json").unlink()
    run = reported(miles, folder)
    assert (run["notes"], first_episode(run)["unit"], first_episode(run)["response"]) == ([], "position", ["abc"])
    cube, latest, *others = run["strips"]["prompts"]
    assert (run["strips"]["promptCount"], len(others), cube["set"], cube["stepCount"]) == (31, 14, "held_out", 30)
    assert [cell["step"] for cell in cube["steps"]] == [0, 3, 6, 10, 13, 16, 19, 23, 26, 30]
    (cell,) = latest["steps"]
    assert (cell["count"], [image["reward"] for image in cell["images"]]) == (6, ["0.5", "0.5", "3", "-1"])
    assert len(images_of(folder)) == 11


def test_a_link_out_of_the_folder_is_not_followed(folder, miles, tmp_path):
    (tmp_path / "private.png").write_bytes(image_file("red"))
    own = add_images(folder, 1, [("a", "blue", 1, None)] * 2).parent
    for name in ("0.png", "1.png"):
        (own / name).unlink()
    (own / "0.png").symlink_to(tmp_path / "private.png")
    linked, missing = reported(miles, folder)["strips"]["prompts"][0]["steps"][0]["images"]
    assert ("was not read" in linked["part"]["note"], "is missing" in missing["part"]["note"]) == (True, True)
    assert images_of(folder) == {}


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([{"file": "../step-000002/0.png", "prompt": "a"}], "entry 1: its file '../step-000002/0.png' is not a plain"),
        ([{"file": "/private.png", "prompt": "a"}], "not a plain name"),
        ([{"file": "a\0.png", "prompt": "a"}], "not a plain name"),
        ([{"file": "0.png", "prompt": "a", "reward": "high"}], "its reward is neither"),
        ([{"file": "0.png", "prompt": "a", "set": []}], "its set is neither"),
        ([{"file": "0.png"}], "file and prompt"),
        ({}, "not a list"),
        ("[{", "is not JSON"),
    ],
)
def test_a_faulty_index_is_named(folder, miles, index, message):
    add_images(folder, 1, []).write_text(index if isinstance(index, str) else json.dumps(index))
    result = miles("report", folder)
    assert (result.status, "index.json" in result.err) == (2, True)
    assert message in result.err
