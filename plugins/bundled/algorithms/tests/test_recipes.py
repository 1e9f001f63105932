"""Each documented recipe is the algorithm that it names, and a stored run stays the one that it was."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from environments import ROOT
from runs import Run, as_words

TABLE = (ROOT / "docs/algorithms.md").read_text().split("| To run |")[1].split("\n\n")[0]
RECIPES = {name: flags.replace(" N", " 4").split() for name, flags in re.findall(r"\| (.+) \| `(--.*)` \|", TABLE)}


@pytest.fixture
def dry_run(miles, settings):
    return lambda words: miles("train", *as_words(settings), *words.split(), "--dry-run")


@pytest.mark.parametrize("name", ["DAPO", "GSPO", "CISPO", "PPO"])
def test_a_recipe_that_clips_does(miles, settings, tmp_path, name):
    words = [*as_words(settings), "--num-rollout", 1, "--lr", 0.1, "--n-samples-per-prompt", 8, "--save", "run"]
    result = miles("train", *words, *RECIPES[name])
    assert result.status == 0, result.err
    assert Run(tmp_path / "run").steps[0]["train/pg_clipfrac"] > 0


def test_each_example_that_sets_a_bound_has_several_updates():
    examples = [yaml.safe_load(path.read_text()) for path in ROOT.glob("examples/*/*/*.yaml")]
    bounded = [example for example in examples if "policy_loss" in example]
    assert {example["train"].get("updates_per_step", 1) > 1 for example in bounded} == {True}


@pytest.mark.parametrize(
    ("words", "updates"),
    [
        ("--advantage-estimator gspo", 4),
        ("--eps-clip-high 0.28 --calculate-per-token-loss", 4),
        ("--eps-clip 0.2", None),
        ("--loss-type cispo --eps-clip 1", 4),
        ("--loss-type cispo --n-samples-per-prompt 3", 2),
        ("--advantage-estimator gspo --global-batch-size 1", None),
        ("--advantage-estimator gspo --use-rollout-logprobs --eps-clip 0.1", None),
    ],
)
def test_what_clips_gets_the_updates_that_it_needs(dry_run, words, updates):
    assert yaml.safe_load(dry_run(words).out)["train"]["updates_per_step"] == updates


@pytest.mark.parametrize(
    "words",
    [
        "--eps-clip 0.1 --num-steps-per-rollout 1",
        "--eps-clip-high 0.28 --plugin fully_async --num-steps-per-rollout 1",
        "--eps-clip-c 3 --global-batch-size 8",
        "--ratio-level sequence --num-steps-per-rollout 1",
        "--advantage-estimator gspo --num-steps-per-rollout 1",
        "--loss-type cispo --rollout-batch-size 1 --n-samples-per-prompt 3",
        "--value-clip 0.1 --advantage-estimator ppo",
        "--disable-grpo-std-normalization --disable-rewards-normalization",
        "--ema-decay-init 0.5 --use-ema --rollout-weights ema",
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(dry_run, words):
    result = dry_run(words)
    assert result.status == 2
    assert re.search(rf"{words.split()[0]} (\w+ )?would have no effect", result.err), result.err


@pytest.fixture
def released(tmp_path):
    """The released run, as if it had had these settings too."""

    def store(changes):
        folder = shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "copy") / "torch"
        config = yaml.safe_load((folder / "config.yaml").read_text())
        state = json.loads((path := folder / "checkpoints/step-000002/state.json").read_text())
        for key, value in changes.items():
            section, name = key.split(".")
            state["settings"][key] = config.setdefault(section, {})[name] = value
        path.write_text(json.dumps(state))
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        # A user's own config has no versions, and spells out neither of the defaults that have changed.
        del config["plugin_versions"], config["kl"]["estimator"], config["train"]["updates_per_step"]
        (folder.parent / "own").mkdir()
        (folder.parent / "own/run.yaml").write_text(yaml.safe_dump(config))
        return folder

    return store


KL_LOSS = {"kl.coef": 0.0, "kl.use_loss": True, "kl.loss_coef": 0.1}
IDLE_GSPO = {"loss.advantage": "gspo", "policy_loss.ratio_level": "sequence", "policy_loss.eps_clip_high": 4e-4}


@pytest.mark.parametrize("config", ["torch/config.yaml", "own/run.yaml"])
def test_a_released_run_resumes_twice_with_what_it_had(miles, released, config):
    folder = released(KL_LOSS | IDLE_GSPO)
    for step in (3, 4):
        result = miles("train", folder.parent / config, "--load", folder, "--num-rollout", step)
        assert result.status == 0, result.err
        saved = yaml.safe_load((folder / "config.yaml").read_text())
        assert (saved["kl"]["estimator"], saved["train"]["updates_per_step"]) == ("k1", None)
    assert (
        "no effect" in miles("train", "--load", folder, "--eps-clip-high", 0.3, "--dry-run").err.partition("error")[2]
    )


def test_a_released_config_starts_the_same_run_and_the_users_own_gets_the_new_defaults(miles, released):
    folder = released(KL_LOSS | IDLE_GSPO)
    for config, expected in (("torch/config.yaml", ("k1", None)), ("own/run.yaml", ("k2", 2))):
        resolved = yaml.safe_load(miles("train", folder.parent / config, "--dry-run").out)
        assert (resolved["kl"]["estimator"], resolved["train"]["updates_per_step"]) == expected


@pytest.mark.parametrize("config", ["torch/config.yaml", "own/run.yaml"])
def test_a_run_that_only_measured_the_divergence_is_regularised_once_it_gets_a_weight(miles, released, config):
    folder = released(KL_LOSS | {"kl.loss_coef": 0.0})
    result = miles("train", folder.parent / config, "--load", folder, "--kl-loss-coef", 0.1, "--dry-run")
    assert yaml.safe_load(result.out)["kl"]["estimator"] == "k2"


def test_a_released_command_whose_reward_was_replaced_resumes_with_the_reward_that_it_trained_on(miles, released):
    folder = released({"reward.type": None, "custom_rm.path": "mine.reward"})
    Path("mine.py").write_text("def reward(args, sample): return 1")
    words = ["--load", folder, "--rm-type", "math", "--dry-run"]
    assert "# reward: custom_rm" in miles("train", folder.parent / "own/run.yaml", *words).out
    assert "both claim the reward" in miles("train", *words).err
