"""Images with the engine in its own process, while its vision tower is trained."""

import pytest
from runs import write_rows
from vision import make_vision_model, picture


@pytest.mark.integration
def test_the_engine_sees_with_the_newest_tower(miles_train, tmp_path):
    for number in range(3):
        picture(number).save(tmp_path / f"{number}.png")
    rows = [{"prompt": [{"role": "user", "content": "What?"}], "image": f"{number}.png"} for number in range(3)]
    settings = {
        "model.path": make_vision_model(tmp_path / "model", "qwen3_vl"),
        "data.path": write_rows(tmp_path / "rows.jsonl", rows),
    }
    # At this staleness every token is sampled from the current weights, so the gap covers all of them.
    settings |= {"vision.train_tower": True, "train.steps": 3, "rollout.max_staleness": 0}
    run = miles_train(["fully_async"], settings)
    assert all(sample["attachments"] for sample in run.samples)
    assert max(step["train/train_rollout_logprob_max_diff"] for step in run.steps) < 2e-4
