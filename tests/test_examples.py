"""Every command in an example's README, for two steps on a tiny model."""

import re
import shlex
from pathlib import Path

import pytest
from environments import ROOT
from runs import Run, read_rows


def commands_of(example):
    readmes = sorted(ROOT.glob(f"examples/*/{example}/README.md"))
    return [command for readme in readmes for command in re.findall(r"^miles (train .*)$", readme.read_text(), re.M)]


COMMANDS = commands_of("*")
# Their plugins' own tests run these: one sealed off from the network, and the others on a pipeline.
ELSEWHERE = commands_of("ray_fsdp") + commands_of("diffusion")
DRY = [command for command in COMMANDS if command.endswith("--dry-run") and command not in ELSEWHERE]
RUN_HERE = [command for command in COMMANDS if command not in DRY + ELSEWHERE]


def test_every_example_config_has_a_command():
    assert {ROOT / command.split()[1] for command in COMMANDS} == set(ROOT.glob("examples/*/*/*.yaml"))


@pytest.mark.parametrize("command", DRY)
def test_a_cluster_recipe_resolves(miles, monkeypatch, command):
    monkeypatch.chdir(ROOT)
    result = miles(*shlex.split(command))
    assert result.status == 0, result.err
    for choice in ("trainer: megatron", "engine: sglang", "launcher: ray", "schedule: fully_async"):
        assert f"# {choice}\n" in result.out


@pytest.mark.integration
@pytest.mark.parametrize("command", RUN_HERE)
def test_an_example_runs(miles, model, vision_model_of, tmp_path, monkeypatch, command):
    monkeypatch.chdir(ROOT)
    model = vision_model_of("smolvlm") if command in commands_of("vision") else model
    result = miles(*shlex.split(command), "--hf-checkpoint", model, "--num-rollout", 2, "--save", tmp_path / "run")
    assert result.status == 0, result.err
    run = Run(tmp_path / "run")
    assert len(run.steps) == 2
    assert not [key for row in run.evals[-1:] for key in row if key.startswith("eval/skipped")]


MIXED = ROOT / "examples/research/mixed_data"


def test_no_held_out_pair_of_the_mixed_example_is_trained():
    def pairs(name):
        rows = [(re.findall(r"\d+", row["question"]), row["answer"]) for row in read_rows(MIXED / name)]
        assert all(answer.endswith(f"#### {sum(map(int, terms))}") for terms, answer in rows)
        return {frozenset(terms) for terms, _ in rows}

    assert not pairs("sums.jsonl") & pairs("sums-test.jsonl")


@pytest.mark.acceptance
def test_the_mixed_example_improves_on_both_sets(miles):
    assert miles("train", MIXED / "config.yaml", "--save", "run").status == 0
    before, after = Run(Path("run")).evals
    print({key: (before[key], after[key]) for key in ("eval/sums", "eval/products")})
    assert after["eval/sums"] > before["eval/sums"] + 0.2
    assert after["eval/products"] > before["eval/products"] + 0.2


@pytest.mark.acceptance
def test_the_vision_example_learns_from_the_pictures(miles):
    assert miles("train", ROOT / "examples/infra_features/vision/config.yaml", "--save", "run").status == 0
    before, after = Run(Path("run")).evals
    print({key: (before[key], after[key]) for key in ("eval/held_out", "eval/blank")})
    assert after["eval/held_out"] >= before["eval/held_out"] + 0.2
    assert after["eval/blank"] <= 0.25
