"""What a million rows cost in each format: from the plan to the first shuffled batch, and on a resume."""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core import api
from miles_core.driver.context import Context

FILES = {"JSON Lines": "rows.jsonl", "CSV": "rows.csv", "Parquet, as verl's": "rows.parquet"}
BATCH, DRAWN_BEFORE_RESUME = 256, 10_000


def problems(count: int) -> Iterator[tuple[str, str]]:
    for n in range(count):
        a, b = n * 7919 % 100_003, n % 977
        text = f"A warehouse holds {a} boxes, and each of {b} lorries brings three more. "
        yield (
            text + "How many boxes does it hold in the evening? Think step by step, and end with the number.",
            str(a + 3 * b),
        )


def write_files(folder: Path, count: int) -> None:
    import pyarrow
    import pyarrow.parquet

    from miles_core.testing import make_tiny_model

    make_tiny_model(folder / "model")
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps({"prompt": text, "label": label}) + "\n" for text, label in problems(count))
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerow(["question", "answer"])
        csv.writer(file).writerows(problems(count))
    rows = (
        {
            "data_source": "warehouse",
            "prompt": [{"role": "user", "content": text}],
            "reward_model": {"style": "rule", "ground_truth": label},
            "extra_info": {"index": index},
        }
        for index, (text, label) in enumerate(problems(count))
    )
    tables = [pyarrow.Table.from_pylist(part) for part in iter(lambda: list(islice(rows, 50_000)), [])]
    pyarrow.parquet.write_table(pyarrow.concat_tables(tables), folder / "rows.parquet")


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))


def measure(file: Path) -> dict[str, Any]:
    """Importing transformers and loading the tokenizer are left out: they cost the same with any data."""
    logger.remove()
    settings = {"model.path": file.parent / "model", "data.path": file, "reward.type": "gsm8k", "train.steps": 1}
    settings |= {"data.shuffle": True, "data.apply_chat_template": True}
    context = Context(api._plan(None, settings, (), api.TRAIN_SLOTS))
    context.model.render_chat([{"role": "user", "content": "?"}])
    before, started = peak_mib(), time.process_time()
    source = context.parts.one("source").value
    assert all(source.draw() for _ in range(BATCH))
    start = time.process_time() - started
    assert all(source.draw() for _ in range(DRAWN_BEFORE_RESUME - BATCH))
    drawn = time.process_time()
    for _ in range(1000):
        state = context.parts.state_dict()
    captured = time.process_time()
    context.parts.load_state_dict(state)
    return {
        "start": start,
        "peak": peak_mib(),
        "added": peak_mib() - before,
        "draw": (drawn - started - start) / (DRAWN_BEFORE_RESUME - BATCH) * 1e3,
        "state": captured - drawn,
        "resume": time.process_time() - captured,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        return write_files(arguments.write, arguments.rows)
    if arguments.measure:
        return print(json.dumps(measure(arguments.measure)))
    # A process for each job, so that each has a peak of its own.
    command = [sys.executable, __file__, "--rows", str(arguments.rows)]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*command, "--write", scratch], check=True)
        print(
            f"{arguments.rows:,} rows, in CPU time. A resume after {DRAWN_BEFORE_RESUME:,} prompts adds to the start."
        )
        print(f"{'':<20}{'start':>8}{'peak memory':>14}{'by the data':>14}{'a draw':>10}{'a state':>10}{'resume':>9}")
        for name, file in FILES.items():
            result = json.loads(subprocess.check_output([*command, "--measure", str(Path(scratch, file))]))
            line = "{start:>6.1f} s{peak:>10.0f} MiB{added:>10.0f} MiB{draw:>7.2f} ms{state:>7.2f} ms{resume:>7.1f} s"
            print(f"{name:<20}{line.format(**result)}", flush=True)


if __name__ == "__main__":
    main()
