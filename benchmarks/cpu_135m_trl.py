"""TRL's side of cpu-135m: the quickstart recipe on GRPOTrainer. Arguments: the steps, and a folder for the metrics."""

import json
import re
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from datasets import Dataset
from transformers import AutoTokenizer
from trl_peer import train_with_trl

RECIPE = files("miles_core") / "recipes" / "quickstart"


def main(steps: int, folder: Path) -> None:
    recipe = yaml.safe_load((RECIPE / "config.yaml").read_text())
    model, rollout = recipe["model"]["path"], recipe["rollout"]
    rows = [json.loads(line) for line in (RECIPE / recipe["data"]["path"]).read_text().splitlines()]
    dataset = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows])
    tokenizer = AutoTokenizer.from_pretrained(model)

    def final_integer(completion_ids: list[list[int]], label: list[int], **_: Any) -> list[float]:
        rewards = []
        for token_ids, answer in zip(completion_ids, label, strict=True):
            integers = re.findall("[0-9]+", tokenizer.decode(token_ids, skip_special_tokens=True))
            rewards.append(float(token_ids[-1] == tokenizer.eos_token_id and list(map(int, integers[-1:])) == [answer]))
        return rewards

    shape = rollout["batch_size"], rollout["n_samples"], rollout["max_response_len"]
    train_with_trl(model, final_integer, dataset, folder, steps, shape, float(recipe["optim"]["lr"]))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
