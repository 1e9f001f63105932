"""The peer on a CPU: TRL's GRPOTrainer in float32, with activation checkpointing off and no KL term."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class StepLog(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._seconds = time.perf_counter() - self._started

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "reward" in logs:
            row = {
                "perf/step_seconds": self._seconds,
                "rollout/reward_mean": logs["reward"],
                "rollout/response_len/mean": logs["completions/mean_length"],
            }
            with self._path.open("a") as stream:
                print(json.dumps(row), file=stream)


def train_with_trl(
    model: Any,
    reward: Any,
    dataset: Any,
    folder: Path,
    steps: int,
    shape: tuple[int, int, int],
    lr: float,
    processor: Any = None,
) -> None:
    """Write `metrics.jsonl` in the folder. `shape` is a step's prompts, the samples of each, and their new tokens.

    The model is a path, or is loaded already and comes with its processor.
    """
    (prompts, samples, tokens), tokenizer = (
        shape,
        processor or AutoTokenizer.from_pretrained(model, padding_side="left"),
    )
    config = GRPOConfig(
        output_dir=str(folder),
        max_steps=steps,
        model_init_kwargs=None if processor else {"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        beta=0.0,
        loss_type="grpo",
        learning_rate=lr,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        per_device_train_batch_size=prompts * samples,
        num_generations=samples,
        max_completion_length=tokens,
        temperature=1.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    folder.mkdir()
    log = StepLog(folder / "metrics.jsonl")
    trainer = GRPOTrainer(model, reward, config, dataset, processing_class=tokenizer, callbacks=[log])
    trainer.train()
    if trainer.model.is_gradient_checkpointing:
        sys.exit("TRL recomputed activations, so the two sides did not do the same work.")
