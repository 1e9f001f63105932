"""A resume knows its checkpoint and its models by their whole content."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from runs import Run, contents
from tiny_models import make_model

from miles_core import InputError

KL = {"kl.use_loss": True, "kl.loss_coef": 0.1, "kl.estimator": "k3"}


def resuming(run):
    return {"run.load": run.folder, "run.save": None, "train.steps": 3}


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_change_to_any_file_of_a_checkpoint_is_found(train):
    run = train({"run.save_interval": 1})
    folder = run.folder / "checkpoints/step-000002"
    for name, content in contents(folder).items():
        half = len(content) // 2
        edited = content.replace(b'"drawn": 4', b'"drawn": 5')
        (folder / name).write_bytes(edited if name == "state.json" else content[:half] + bytes(len(content) - half))
        with pytest.raises(InputError, match=f"step-000002 is damaged: {name} is not as it was written.*step-000001"):
            train(resuming(run))
        (folder / name).write_bytes(content)


def test_every_block_of_a_file_counts(tmp_path, monkeypatch):
    from miles_core.storage import digests

    monkeypatch.setattr(digests, "_BLOCK_BYTES", 4)
    variants = [b"", b"aaaabbbbc", b"bbbbaaaac", b"aaaabbbb", b"aaaabbbbd", b"aaaabbxbc"]
    for number, content in enumerate(variants):
        (tmp_path / str(number)).write_bytes(content)
    assert len(set(digests.digests_of(list(tmp_path.iterdir())).values())) == len(variants)


def test_the_end_of_a_large_model_and_its_config_and_template_count_but_not_its_readme(train, tmp_path):
    model = make_model(tmp_path / "model", intermediate_size=4096)
    assert (model / "model.safetensors").stat().st_size > 2.5 * 2**20
    changes = {"model.path": model, "train.steps": 1}
    resume = changes | resuming(train(changes)) | {"train.steps": 1}
    edits = {
        "model.safetensors": flip_last_byte,
        "config.json": lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.1})),
        "chat_template.jinja": lambda file: file.write_text("{{ messages }}"),
    }
    for name, edit in edits.items():
        content = (model / name).read_bytes()
        edit(model / name)
        with pytest.raises(InputError, match=f"a different one, in {name}") as refusal:
            train(resume)
        assert ("--accept-models" in str(refusal.value)) == (name != "model.safetensors")
        (model / name).write_bytes(content)
    (model / "README.md").write_text("A model.")
    train(resume)


@pytest.mark.parametrize(
    ("role", "flag", "changes"), [("reference", "ref", KL), ("teacher", "teacher", {"opd.enabled": True})]
)
def test_another_frozen_model_is_refused_until_that_very_one_is_accepted(train, miles, tmp_path, role, flag, changes):
    folder = make_model(tmp_path / "frozen", seed=1)
    run = train(changes | {f"{flag}.load": folder, "train.steps": 1})
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert miles("train", "--load", run.folder, f"--{flag}-load", moved).status == 0
    make_model(folder := moved, seed=2)
    refused = miles("train", "--load", run.folder, "--num-rollout", 2)
    assert (refused.status, f"had another {role}" in refused.err) == (2, True)
    code = re.search(r"--accept-models (\S+)\.", refused.err)[1]
    assert miles("train", "--load", run.folder, "--num-rollout", 2, "--accept-models", code).status == 0
    make_model(folder, seed=3)
    assert miles("train", "--load", run.folder, "--num-rollout", 3).status == 2


@pytest.mark.integration
def test_a_reference_may_be_added_but_not_put_in_place_of_the_starting_model(train, tmp_path):
    other = KL | {"ref.load": make_model(tmp_path / "other", seed=1)}
    assert len(train(other | resuming(train())).steps) == 3
    with pytest.raises(InputError, match="had another reference"):
        train(other | resuming(train(KL)))


@pytest.mark.integration
def test_the_frozen_base_of_a_critic_with_an_adapter_is_known_too(train, tmp_path):
    changes = {"loss.advantage": "ppo", "lora.rank": 2, "critic.load": make_model(tmp_path / "critic", seed=1)}
    run = train(changes)
    make_model(tmp_path / "critic", seed=2)
    with pytest.raises(InputError, match="had another critic"):
        train(changes | resuming(run))


def publish(cache, folder, commit):
    """Put a model into the hub's cache, as the newest revision of lab/model."""
    repository = cache / "models--lab--model"
    for part in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / part).mkdir(parents=True, exist_ok=True)
    for name, content in contents(folder).items():
        digest = (hashlib.sha256 if name.endswith(".safetensors") else hashlib.sha1)(content).hexdigest()
        (repository / "blobs" / digest).write_bytes(content)
        (repository / "snapshots" / commit / name).symlink_to(f"../../blobs/{digest}")
    (repository / "refs/main").write_text(commit)


def test_a_hub_model_is_known_by_the_hubs_hashes_and_may_move_to_a_folder(train, model, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    publish(tmp_path / "cache", model, "a" * 40)
    run = train(named := {"model.path": "lab/model"})
    other = make_model(tmp_path / "other", seed=1)
    publish(tmp_path / "cache", other, "b" * 40)
    for changed in (named, {"model.path": other}):
        with pytest.raises(InputError, match=r"a different one, in model\.safetensors"):
            train(changed | resuming(run))
    assert len(train(resuming(run)).steps) == 3
    publish(tmp_path / "cache", model, "c" * 40)
    assert len(train(named | resuming(run) | {"train.steps": 4}).steps) == 4


def test_a_run_of_format_1_has_its_models_checked_and_goes_on_in_the_new_format(miles, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("released") / "format-1", tmp_path / "copy")
    flip_last_byte(shutil.copytree(folder / "model", tmp_path / "other") / "model.safetensors")
    resume = ["train", "--load", folder / "torch", "--num-rollout", 3]
    assert "had another reference" in miles(*resume, "--ref-load", "other").err
    assert "had another starting model" in miles("train", folder / "torch", *resume[1:], "--hf-checkpoint", "other").err
    assert miles(*resume).status == 0
    assert Run(folder / "torch").checkpoints == ["step-000002", "step-000003"]
    (folder / "model/chat_template.jinja").write_text("{{ messages }}")
    assert "a different one, in chat_template.jinja" in miles(*resume).err
