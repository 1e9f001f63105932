"""Images in rows, in every form that people store them."""

import base64
import csv
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from miles_bundled_data import image_loading, source
from miles_bundled_vision import Images, image_mark, image_part, locations
from runs import read_rows, write_rows
from vision import PLACEHOLDER, PlainVision, as_file, picture

from miles_core import InputError
from miles_core.driver.context import Context
from miles_core.testing.tiny import byte_ids

PICTURES = picture(1, (32, 32)), picture(2, (64, 32))
A, B = as_file(PICTURES[0]), as_file(PICTURES[1], "JPEG")
DIGEST_A, DIGEST_B = (hashlib.sha256(own).hexdigest() for own in (A, B))
BASE64_A, BASE64_B = (base64.b64encode(own).decode() for own in (A, B))
URL_A = f"data:image/png;base64,{BASE64_A}"
SFT = {"rollout.source": "demonstrations"}


def text(words):
    return {"type": "text", "text": words}


def said(*parts, role="user"):
    return {"role": role, "content": [text(own) if isinstance(own, str) else own for own in parts]}


@pytest.fixture(autouse=True)
def files(isolated):
    Path("set/pictures").mkdir(parents=True)
    Path("set/a.png").write_bytes(A)
    Path("set/pictures/b é.jpg").write_bytes(B)


@pytest.fixture
def context_of(plan_of, vision_model_of):
    def make(rows, changes=None):
        path = str(write_rows(Path("set/rows.jsonl"), rows)) if isinstance(rows, list) else rows
        chosen = {"model.path": str(vision_model_of("qwen3_vl")), "data.path": path, "data.apply_chat_template": True}
        Path("run").mkdir(exist_ok=True)
        return Context(plan_of(chosen | (changes or {})), folder=Path("run"))

    return make


@pytest.fixture
def source_of(context_of):
    return lambda *arguments: context_of(*arguments).parts.one("source").value


def stored():
    return {own.name for own in Path("run/blobs").glob("*")}


def shown(miles, rows, *flags):
    result = miles("data", write_rows(Path("set/rows.jsonl"), rows) if isinstance(rows, list) else rows, *flags)
    assert result.status == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def test_every_spelling_of_an_image_gives_the_same_chat(miles):
    parts = [
        {"type": "image", "image": "a.png"},
        {"type": "image", "path": " a.png "},
        {"type": "image", "url": URL_A},
        {"type": "image", "base64": base64.encodebytes(A).decode()},
        {"type": "image", "image": Path("set/a.png").absolute().as_uri(), "text": None},
        {"type": "image_url", "image_url": {"url": URL_A, "detail": "low"}},
        {"type": "input_image", "image_url": "set/a.png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64_A}},
    ]
    asked = [{"role": "user", "content": "What?"}]
    rows = [{"prompt": [said(part, "What?")]} for part in parts] + [
        {"prompt": [said({"type": "image"}, "What?")], "image": "a.png"},
        {"prompt": [said({"type": "image", "image": None}, "What?")], "images": [URL_A]},
        {"prompt": asked, "Image": BASE64_A},
        {"prompt": asked, "picture": {"bytes": BASE64_A, "path": "gone.png"}},
        {"prompt": [asked[0] | {"images": [BASE64_A]}]},
        {"prompt": [{"from": "human", "value": "<image>What?"}], "images": [{"path": "a.png"}]},
    ]
    printed = shown(miles, rows)
    assert [row["prompt"] for row in printed] == [[said(image_part(DIGEST_A), "What?")]] * len(rows)
    assert BASE64_A[:40] not in json.dumps(printed)


def test_a_row_has_several_images_or_none(miles):
    both = ["a.png", "pictures\\b é.jpg"]
    rows = [
        {"prompt": "Is <image> in <image>?", "images": both},
        {"prompt": "Which?", "image_10": both[0], "image_2": both[1], "image_3": None},
        {"prompt": "None.", "images": []},
        {"prompt": "None."},
    ]
    a, b = image_mark(DIGEST_A), image_mark(DIGEST_B)
    printed = [(row["prompt"], row.get("images")) for row in shown(miles, rows)]
    assert printed == [(f"Is {a} in {b}?", 2), (f"{b}{a}Which?", 2), ("None.", None), ("None.", None)]
    with Path("set/rows.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", "images"], [rows[0]["prompt"], both], ["None.", ""]])
    assert [row["prompt"] for row in shown(miles, "set/rows.csv")] == [f"Is {a} in {b}?", "None."]


def test_a_placeholder_is_text_in_data_without_images(source_of):
    prompt = source_of([{"prompt": "What does <image> do in SVG?"}]).draw()
    assert prompt.messages == [{"role": "user", "content": "What does <image> do in SVG?"}]
    assert PLACEHOLDER not in prompt.token_ids


def test_an_oddly_named_column_is_pointed_out_and_can_be_named(miles):
    rows = [{"prompt": "?", "scan": "a.png"}]
    assert """--multimodal-keys '{"image": "scan"}'""" in miles("data", write_rows(Path("set/odd.jsonl"), rows)).err
    (row,) = shown(miles, [rows[0] | {"image": "debian"}], "--multimodal-keys", '{"image": "scan"}')
    assert (row["prompt"], row["metadata"]["image"]) == (image_mark(DIGEST_A) + "?", "debian")
    for keys, problem in ('{"image": "scna"}', "has 'scna'"), ('{"video": "scan"}', "only text and images"):
        result = miles("data", "set/odd.jsonl", "--multimodal-keys", keys)
        assert result.status == 2
        assert problem in result.err


@pytest.mark.parametrize(
    ("row", "flags", "problem"),
    [
        ({"image": "gone.png"}, [], "the image 'gone.png' is not a file in "),
        ({"image": "pictures"}, [], "is not a file"),
        ({"image": "rows.jsonl"}, [], "is not an image"),
        ({"image": BASE64_A[:400]}, [], "image 1 is damaged"),
        ({"image": {"bytes": "?!"}}, [], "is not valid base64"),
        ({"image": 7}, [], "is 7, which is no path"),
        ({"image": "a.png"}, ["--image-pixel-limit", 1000], "32 x 32 pixels"),
        ({"image": "a.png"}, ["--image-file-limit-mib", 0.001], "--image-file-limit-mib"),
        ({"image": "a.png", "image_path": "a.png"}, [], "images in both 'image' and 'image_path'"),
        ({"prompt": "<image><image>", "image": "a.png"}, [], "places for 2 images in its prompt, but 1"),
        ({"prompt": "<image>", "images": ["a.png"] * 2}, [], "places for 1 images in its prompt, but 2"),
        ({"prompt": "<image>", "images": []}, [], "places for 1 images in its prompt, but 0"),
        ({"prompt": [said({"type": "image"})]}, [], "places for 1 images in its prompt, but 0"),
        ({"prompt": [said({"type": "image", "url": URL_A})], "image": "a.png"}, [], "places for 0"),
    ],
)
def test_a_bad_image_is_an_error_with_its_row(miles, row, flags, problem):
    result = miles("data", write_rows(Path("set/rows.jsonl"), [{"prompt": "?"}, {"prompt": "?"} | row]), *flags)
    assert result.status == 2
    assert "rows.jsonl, line 2" in result.err
    assert problem in result.err


def test_verls_parquet_leaves_no_bytes_in_the_prompt(source_of):
    row = {"prompt": [{"role": "user", "content": "<image> or <image>?"}], "reward_model": {"ground_truth": "1"}}
    row |= {"images": [{"bytes": A, "path": None}, {"bytes": B, "path": "b.jpg"}], "extra_info": {"mask": B}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 20), "set/rows.parquet")
    Path("rewards.py").write_text("def one(completions, **_): return [1] * len(completions)")
    drawing = source_of("set/rows.parquet", {"trl.reward_funcs": ["rewards.one"]})
    prompt = drawing.draw()
    assert (len(drawing), prompt.label) == (20, "1")
    assert [(own.digest, own.stop - own.start) for own in prompt.attachments] == [(DIGEST_A, 1), (DIGEST_B, 2)]
    assert prompt.metadata["mask"] == image_part(DIGEST_B)
    assert len(json.dumps([prompt.metadata, prompt.messages])) < len(B)


def test_datasets_and_python_rows_give_their_pictures(context_of):
    import datasets

    rows = [{"prompt": "?", "image": PICTURES[1]}]
    dataset = datasets.Dataset.from_list(rows)
    dataset.save_to_disk("saved")
    inline = ({"prompt": [said({"type": "image", "image": own}, "?")]} for own in [PICTURES[1]])
    for data in dataset, dataset.to_iterable_dataset(), "saved", iter(rows), inline:
        context = context_of(data)
        (attachment,) = context.parts.one("source").value.draw().attachments
        assert Images(context).open(attachment.digest).tobytes() == PICTURES[1].tobytes()


def test_images_are_stored_only_when_their_row_is_drawn(source_of):
    rows = [{"prompt": "?", "image": "a.png"}, {"prompt": "?", "image": BASE64_B}]
    drawing = source_of(rows)
    assert stored() == set()
    length = len(drawing.draw().token_ids)
    assert stored() == {DIGEST_A}
    # The second image has one more token.
    drawing = source_of(rows, {"data.max_prompt_len": length})
    assert [drawing.draw().row, drawing.draw().row, stored()] == [0, 0, {DIGEST_A}]


def test_an_evaluation_sets_images_are_not_stored_at_the_start(context_of):
    held = write_rows(Path("set/held.jsonl"), [{"prompt": "?", "image": "a.png", "label": "data:image/svg+xml,<svg/>"}])
    (evaluator,) = context_of([{"prompt": "?"}], {"eval_sets.paths": {"held": str(held)}}).built("evaluator")
    assert stored() == set()
    (prompt,) = evaluator._sets["held"].to_play()
    assert (stored(), prompt.label) == ({DIGEST_A}, "data:image/svg+xml,<svg/>")


def test_rows_that_are_not_rendered_at_the_start_have_their_images_checked(source_of, model, monkeypatch):
    monkeypatch.setattr(source, "EAGER_ROWS", 1)
    rows = [{"prompt": "?"}, {"prompt": "?", "image": "a.png"}]
    with pytest.raises(InputError, match=r"line 2 has an image\. The model .* takes no images"):
        source_of(rows, {"model.path": str(model)})
    cut_off = [*rows, {"prompt": "?", "image": BASE64_A[:400]}]
    with pytest.raises(InputError, match="line 3: image 1 is damaged"):
        source_of(cut_off)
    monkeypatch.setattr(image_loading, "DECODED_BYTES", 0)
    for name, problem in ("gone.png", "not a file"), ("rows.jsonl", "not an image"), ("pictures/b é.jpg", "64 x 32"):
        with pytest.raises(InputError, match=f"line 3.*{problem}"):
            source_of([*rows, {"prompt": "?", "image": name}], {"vision.pixel_limit": 2000})
    drawing = source_of(cut_off)
    with pytest.raises(InputError, match="line 3: image 1 is damaged"):
        [drawing.draw() for _ in cut_off]


def test_a_resume_notices_a_changed_image_of_a_row_that_was_drawn(source_of):
    rows = [{"prompt": "?", "image": "a.png"}, {"prompt": "?", "image": "pictures/b é.jpg"}]
    first = source_of(rows)
    first.draw()
    Path("set/pictures/b é.jpg").write_bytes(A)
    (second := source_of(rows)).load_state_dict(first.state_dict())
    assert second.draw().row == 1
    Path("set/a.png").write_bytes(as_file(picture(3, (32, 32))))
    with pytest.raises(InputError, match="one that was drawn differs"):
        source_of(rows).load_state_dict(first.state_dict())


def test_a_row_whose_image_is_not_shown_keeps_its_stored_identity(source_of):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["?"], "scan": [A]}), "rows.parquet")
    (drawing := source_of("rows.parquet")).draw()
    as_released = [0, [{"content": "?", "role": "user"}], None, {"scan": BASE64_A}, None, {}]
    assert drawing.state_dict()["digest"] == hashlib.sha256(json.dumps(as_released).encode()).hexdigest()


@pytest.fixture
def server():
    asked, ended = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if self.path == "/gone.png" else 200)
            self.end_headers()
            self.wfile.write(A)
            if self.path == "/endless.png":
                ended.wait()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{own.server_port}", asked
        ended.set()
        own.shutdown()


def test_a_url_is_fetched_only_if_allowed(miles, server, monkeypatch):
    def run(name, *flags):
        return miles("data", write_rows(Path("rows.jsonl"), [{"prompt": "?", "image": f"{server[0]}/{name}"}]), *flags)

    assert "fetched only with --image-allow-urls" in run("a.png").err
    assert server[1] == []
    assert DIGEST_A in run("a é.png", "--image-allow-urls").out
    assert server[1] == ["/a%20%C3%A9.png"]
    assert "cannot be fetched: HTTP Error 404" in run("gone.png", "--image-allow-urls").err
    assert (
        "above --image-file-limit-mib" in run("endless.png", "--image-allow-urls", "--image-file-limit-mib", 0.001).err
    )
    monkeypatch.setattr(locations, "FETCH_SECONDS", 0.05)
    assert "was not fetched within" in run("endless.png", "--image-allow-urls").err


def test_miles_data_counts_images_and_their_tokens(miles, vision_model_of):
    rows = write_rows(Path("set/rows.jsonl"), [{"prompt": "?", "images": ["a.png", BASE64_B]}, {"prompt": "?"}])
    result = miles("data", rows, "--hf-checkpoint", vision_model_of("qwen3_vl"), "--apply-chat-template")
    first, second = map(json.loads, result.out.splitlines())
    assert (first["images"], first["image_tokens"], first["tokens"] - second["tokens"]) == (2, 3, 3 + 2 * 2)
    assert "Rows: 2. Images: 2, in 3 tokens." in result.err


def test_fine_tuning_keeps_the_images_of_later_turns(source_of):
    turns = [said({"type": "image"}, "One?"), said("x", role="assistant"), said("Two?", {"type": "image"})]
    row = {"messages": [*turns, said("y", role="assistant")], "images": ["a.png", BASE64_B]}
    prompt = source_of([row], SFT).draw()
    ((context, response, mask),), (attachments,) = prompt.metadata["segments"], prompt.metadata["attachments"]
    places = [place for place, token in enumerate(context + response) if token == PLACEHOLDER]
    assert [place for own in attachments for place in range(own["start"], own["stop"])] == places
    assert [own["digest"] for own in attachments] == [DIGEST_A, DIGEST_B]
    assert [token for token, trained in zip(response, mask, strict=True) if trained][::2] == byte_ids("xy")
    with pytest.raises(InputError, match="line 1 has an image or another attachment in a reply"):
        source_of([row | {"messages": [turns[0], said({"type": "image"}, role="assistant")]}], SFT)


@pytest.mark.integration
def test_a_mix_trains_evaluates_and_replays_with_its_images(train, vision_model_of):
    write_rows(Path("set/one.jsonl"), [{"prompt": "?", "image": "a.png"}])
    write_rows(Path("set/two.jsonl"), [{"prompt": "?", "scan": BASE64_B}, {"prompt": "No image."}])
    write_rows(Path("set/held.jsonl"), [{"prompt": "?", "image": base64.b64encode(as_file(picture(5))).decode()}])
    sets = {"one": {"path": "set/one.jsonl"}, "two": {"path": "set/two.jsonl", "multimodal_keys": {"image": "scan"}}}
    shared = {"model.path": str(vision_model_of("qwen3_vl")), "data.apply_chat_template": True, "train.steps": 1}
    shared |= {"data.path": None, "data.sets": sets, "rollout.batch_size": 3}
    run = train(shared | {"eval_sets.paths": {"held": "set/held.jsonl"}, "dump.path": "dumps/{rollout_id}.jsonl"})
    held = hashlib.sha256(as_file(picture(5))).hexdigest()
    assert {own.name for own in Path("dumps/blobs").iterdir()} == {DIGEST_A, DIGEST_B, held}
    logged = [own.read_text() for own in (*run.folder.rglob("*.json*"), *Path("dumps").glob("*.jsonl"))]
    assert logged
    assert not any(BASE64_B[:80] in own for own in logged)
    again = train(shared | {"debug.load_rollout_data": "dumps/{rollout_id}.jsonl"})
    first, second = (read_rows(own.folder / "metrics.jsonl") for own in (run, again))
    norms = [[row["train/grad_norm"] for row in rows if "train/grad_norm" in row] for rows in (first, second)]
    assert norms[0] == pytest.approx(norms[1])
    assert norms[0][0] > 0


@pytest.mark.integration
def test_the_fine_tuning_loss_is_that_of_plain_transformers(train, vision_model_of):
    turns = [said({"type": "image"}, "One?"), said("x", role="assistant"), said("Two?", {"type": "image"})]
    row = {"messages": [*turns, said("y", role="assistant")], "images": list(PICTURES)}
    changes = {"model.path": str(folder := vision_model_of("qwen3_vl")), "data.path": [row], "train.steps": 1}
    changes |= {"loss.objective": "sft_loss", "rollout.batch_size": 1}
    changes |= dict.fromkeys(("rollout.n_samples", "rollout.temperature", "reward.type"))
    run = train(changes | {"dump.path": "dumps/{rollout_id}.jsonl"})
    (episode,) = read_rows(Path("dumps/0.jsonl"))[0]["episodes"]
    (own,) = episode["segments"]
    logprobs = PlainVision(folder).logprobs(own["prompt_ids"], own["response_ids"], list(PICTURES)).tolist()
    trained = [logprob for logprob, mask in zip(logprobs, own["loss_mask"], strict=True) if mask]
    loss = read_rows(run.folder / "metrics.jsonl")[-1]["train/loss"]
    assert loss == pytest.approx(-sum(trained) / len(trained), abs=1e-4)
    assert episode["response"] == "x[user]Two?[assistant]y"


def test_a_placeholder_without_an_image_is_pointed_out_once(miles, vision_model_of):
    rows = [{"prompt": "Q", "scan": None}, *[{"prompt": "<image>Q", "scan": "0.png"}] * 2]
    result = miles("data", write_rows(Path("rows.jsonl"), rows), "--hf-checkpoint", vision_model_of("smolvlm"))
    assert result.err.count("has <image> in its prompt, but no image") == 1
