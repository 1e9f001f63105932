"""`hf/` is whole, and of the newest checkpoint."""

import json
import signal
from pathlib import Path

import pytest
import torch
from miles_bundled_torch.trainer import TorchTrainer
from runs import Run, contents, plugin
from safetensors.torch import load_file, save_file

from miles_core import MilesError, StepFinished
from miles_core.storage import atomic


def longer(run):
    return {"run.load": run.folder, "run.save": None, "train.steps": 9}


def stopping_after(step):
    def observer(event):
        if isinstance(event, StepFinished) and event.step == step:
            signal.raise_signal(signal.SIGTERM)

    return plugin("observer", observer)


@pytest.mark.parametrize("ending", ["stop", pytest.param("failure", marks=pytest.mark.integration)])
def test_it_follows_a_resumed_run_that_does_not_finish(train, monkeypatch, ending):
    run, export, saved = train(), TorchTrainer.export, []

    def watched(self, folder):
        saved.append(run.checkpoints[-1])
        export(self, folder)

    monkeypatch.setattr(TorchTrainer, "export", watched)
    if ending == "stop":
        train(longer(run), stopping_after(3))
    else:
        with pytest.raises(MilesError):
            train(longer(run), plugin("filter", lambda group: None if group.id < 6 else 1 / 0))
    assert saved == ["step-000003"]
    torch.testing.assert_close(run.weights, train({"train.steps": 3}).weights, rtol=0, atol=0)


@pytest.mark.integration
def test_one_that_cannot_be_replaced_is_kept_under_the_name_of_its_step(train, monkeypatch):
    run = train()
    before = contents(run.folder / "hf")
    monkeypatch.setattr(TorchTrainer, "export", lambda *_: 1 / 0)
    with pytest.raises(MilesError, match="ZeroDivisionError"):
        train(longer(run), stopping_after(3))
    assert run.checkpoints[-1] == "step-000003"
    assert [path.name for path in run.folder.glob("hf*")] == ["hf-step-000002"]
    assert contents(run.folder / "hf-step-000002") == before


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_that_is_being_replaced_is_never_lost(tmp_path, monkeypatch, can_swap):
    target, rename, seen = tmp_path / "run" / "hf", Path.rename, []
    target.mkdir(parents=True)
    (target / "weights").write_text("old")

    def watched(self, destination):
        result = rename(self, destination)
        seen.append(contents(target.parent))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", watched)
        if not can_swap:
            patch.setattr(atomic, "_exchange", lambda *_: False, raising=False)
        with atomic.writing_folder(target) as folder:
            (folder / "weights").write_text("new")
    assert contents(target.parent) == {"hf/weights": b"new"}
    # Each is the run folder as a kill would have left it.
    for number, files in enumerate(seen):
        killed = tmp_path / f"killed-{number}"
        for name, content in files.items():
            (killed / name).parent.mkdir(parents=True)
            (killed / name).write_bytes(content)
        atomic.remove_leftovers(killed)
        assert contents(killed) in ({"hf/weights": b"old"}, {"hf/weights": b"new"})
    assert seen


def without_a_tensor(folder):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")


def without_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    places = {"a": "first.safetensors", "b": "second.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-9]), "Safetensor"),
        (without_a_tensor, "model.norm.weight"),
        (without_a_shard, "second.safetensors"),
    ],
)
def test_a_run_whose_export_is_not_whole_fails_with_its_checkpoint(train, tmp_path, monkeypatch, spoil, problem):
    export = TorchTrainer.export
    monkeypatch.setattr(TorchTrainer, "export", lambda self, folder: (export(self, folder), spoil(folder)))
    with pytest.raises(MilesError, match=f"not a whole model.*{problem}"):
        train({"train.steps": 1, "run.save": tmp_path / "run"})
    assert Run(tmp_path / "run").checkpoints == ["step-000001"]
    assert not (tmp_path / "run/hf").exists()
