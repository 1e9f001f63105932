"""The workload vision on Miles Core and on TRL, one after the other, each in a process of its own."""

import argparse
import json
import os
import platform
import random
import sys
import tempfile
import zlib
from importlib.metadata import version
from pathlib import Path

from cpu_135m import measure, report
from PIL import Image

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this picture?"
PICTURES, SAMPLES, TOKENS = 2, 8, 8
ONE_TILE = {"do_image_splitting": False}


def write_rows(folder: Path, count: int) -> Path:
    """No picture comes twice, so no step is spared the tower."""
    for number in range(count):
        noise = Image.frombytes("RGB", (8, 8), random.Random(number).randbytes(3 * 8 * 8))
        noise.resize((128, 128)).save(folder / f"{number}.png")
    rows = (json.dumps({"image": f"{number}.png", "prompt": QUESTION}) + "\n" for number in range(count))
    (path := folder / "rows.jsonl").write_text("".join(rows))
    return path


def run_trl(steps: int, rows: Path, folder: Path) -> None:
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl_peer import train_with_trl

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    for frozen in (model.model.vision_model, model.model.connector):
        frozen.requires_grad_(False)
    pictures = [Image.open(rows.with_name(json.loads(line)["image"])) for line in rows.read_text().splitlines()]
    dataset = Dataset.from_list([{"image": own, "prompt": [{"role": "user", "content": QUESTION}]} for own in pictures])

    def coin(completions: list[object], **_: object) -> list[float]:
        return [zlib.crc32(f"{place}{own}".encode()) % 2 for place, own in enumerate(completions)]

    processor = AutoProcessor.from_pretrained(MODEL, padding_side="left", **ONE_TILE)
    assert not processor.image_processor.do_image_splitting
    train_with_trl(model, coin, dataset, folder, steps, (PICTURES, SAMPLES, TOKENS), 1e-5, processor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--trl", nargs=2, type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, as the first step is not counted")
    if arguments.trl:
        return run_trl(arguments.steps, *arguments.trl)
    with tempfile.TemporaryDirectory() as scratch:
        rows, ours, theirs = write_rows(Path(scratch), PICTURES * arguments.steps), *map(Path(scratch).joinpath, "ab")
        flags = {"hf-checkpoint": MODEL, "processor-kwargs": json.dumps(ONE_TILE), "prompt-data": rows, "save": ours}
        flags |= {"rollout-batch-size": PICTURES, "n-samples-per-prompt": SAMPLES, "rollout-max-response-len": TOKENS}
        flags |= {"num-rollout": arguments.steps, "rm-type": "deterministic_random", "lr": 1e-5, "device": "cpu"}
        miles = [
            sys.executable,
            "-m",
            "miles_core",
            "train",
            "--apply-chat-template",
            "--disable-zero-advantage-skipping",
        ]
        side = measure([*miles, *(f"--{name}={value}" for name, value in flags.items())], ours, arguments.threads)
        trl = [sys.executable, __file__, "--steps", str(arguments.steps), "--trl", str(rows), str(theirs)]
        peer = measure(trl, theirs, arguments.threads)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"vision, {arguments.steps} steps, {arguments.threads} threads on {platform.machine()}; {versions}")
    report({"Miles Core": side}, peer)


if __name__ == "__main__":
    main()
