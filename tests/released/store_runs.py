"""Writes format-N/: runs that were stopped after step 2, and the metrics of going on. Run it once for each format."""

import json
import shutil
from pathlib import Path

import miles_core
from miles_core.storage.checkpoints import FORMAT_VERSION, sealed
from miles_core.testing import FinishedRun, make_tiny_model

FOLDER = Path(__file__).absolute().with_name(f"format-{FORMAT_VERSION}")
SHAPE = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
COMMON = {
    "model": {"path": FOLDER / "model", "device": "cpu"},
    "data": {"path": FOLDER / "rows.jsonl", "shuffle": True},
    "reward": {"type": "deterministic_random"},
    "rollout": {"batch_size": 2, "n_samples": 3, "max_response_len": 4, "temperature": 0.8},
    "optim": {"lr": 0.02, "eps": 1e-3, "decay_style": "linear", "decay_iters": 6},
    "ema": {"enabled": True, "rollout_weights": "ema", "decay_ramp": 0.3},
    # So that the checkpoint has pending prompts.
    "sync": {"over_sampling": 3},
}
RUNS = {
    "torch": {"loss.advantage": "reinforce_plus_plus", "kl.coef": 0.1},
    "fsdp": {"train.backend": "fsdp", "train.ranks_per_node": 2, "lora.rank": 2, "loss.advantage": "ppo"},
}

if __name__ == "__main__":
    FOLDER.mkdir()
    make_tiny_model(FOLDER / "model", **SHAPE, num_key_value_heads=1)
    (FOLDER / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"{row}?"}) + "\n" for row in range(5)))
    for name, settings in RUNS.items():
        whole = miles_core.train(settings=COMMON | settings | {"train.steps": 4, "run.save": FOLDER / "whole"}).folder
        steps = [{k: v for k, v in step.items() if not k.startswith("perf/")} for step in FinishedRun(whole).steps]
        (FOLDER / f"{name}-expected.json").write_text(json.dumps(steps) + "\n")
        stopped = miles_core.train(settings=COMMON | settings | {"train.steps": 2, "run.save": FOLDER / name}).folder
        for folder in (whole, stopped / "hf"):
            shutil.rmtree(folder)
        for file in (stopped / "config.yaml", *stopped.glob("checkpoints/*/state.json")):
            file.write_text(file.read_text().replace(str(FOLDER), ".."))
        for file in stopped.glob("checkpoints/*/state.json"):
            file.write_text(json.dumps(sealed(json.loads(file.read_text()))))
