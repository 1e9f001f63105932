"""Run folders made by hand, and the data in a report."""

import json
import re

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


def runs_in(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text("utf-8"))[1])["runs"]
