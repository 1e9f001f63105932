"""Run folders made by hand, and the data in a report."""

import hashlib
import io
import json
import re

from PIL import Image
from runs import write_rows

from miles_core.testing.tiny import BOS, byte_ids

HOSTILE = '</script><!--<script><img src=x onerror="window.hacked=1">{{ 7 * 7 }}&amp;'


def sample(*spans, step=1, group=0, episode=0, prompt="Say it.", **fields):
    """A span is a text or token ids, its mask, and its version."""
    tokens = [(token, *marks) for text, *marks in spans for token in (byte_ids(text) if type(text) is str else text)]
    ids, mask, versions = map(list, zip(*tokens, strict=True))
    return {
        "step": step,
        "row": group,
        "group": group,
        "episode": episode,
        "segment": 0,
        "prompt_ids": [BOS, *byte_ids(prompt)],
        "response_ids": ids,
        "loss_mask": mask,
        "versions": versions,
        "response": "".join(text for text, *_ in spans if type(text) is str),
        "label": 4,
        "reward": 0.5,
        "reward_terms": {},
        "status": "completed",
        **fields,
    }


def make_run(folder, model, metrics=(), samples=(), settings=None):
    (folder / "samples").mkdir(parents=True)
    (folder / "config.yaml").write_text(json.dumps({"model": {"path": str(model)}, **(settings or {})}))
    write_rows(folder / "metrics.jsonl", metrics)
    for step in {row["step"] for row in samples}:
        write_rows(folder / "samples" / f"step-{step:06d}.jsonl", [row for row in samples if row["step"] == step])
    return folder


def data_in(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text("utf-8"))[1])


def runs_in(page):
    return data_in(page)["runs"]


def reported(miles, folder, *words):
    result = miles("report", folder, *words)
    assert result.status == 0, result.err
    (described,) = runs_in(folder / "report.html")
    return described


def first_group(run):
    return run["episodes"][0]["steps"][0]["groups"][0]


def first_episode(run):
    return first_group(run)["episodes"][0]


def rows_of(**curves):
    """Each keyword is a metric, with __ for its slash, and its values from step 1."""
    rows = [
        {"step": step, name.replace("__", "/"): value} for name in curves for step, value in enumerate(curves[name], 1)
    ]
    return sorted(rows, key=lambda row: row["step"])


def image_file(colour, size=(120, 80), format="PNG", **options):
    Image.new("RGB", size, colour).save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def add_blob(folder, content):
    (folder / "blobs").mkdir(exist_ok=True)
    (folder / "blobs" / (digest := hashlib.sha256(content).hexdigest())).write_bytes(content)
    return digest


def add_images(folder, step, images):
    """An image is its prompt, colour, reward and set."""
    (own := folder / "images" / f"step-{step:06d}").mkdir(parents=True)
    index = []
    for number, (prompt, colour, reward, name) in enumerate(images):
        (own / f"{number}.png").write_bytes(image_file(colour))
        index.append({"file": f"{number}.png", "prompt": prompt, "reward": reward, "set": name})
    (own / "index.json").write_text(json.dumps(index))
    return own / "index.json"
