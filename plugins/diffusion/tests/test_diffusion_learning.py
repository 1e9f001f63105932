"""The example, and learning on its pipeline."""

from pathlib import Path

import pytest
from tiny_pipelines import EXAMPLE, ImageRun, as_prompted, pipeline_of, prepare, trained

ALGORITHMS = {"cps": {}, "sde": {"sde.type": "sde"}, "nft": {"loss.objective": "nft"}}


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    prepare.pretrained().save_pretrained(folder := tmp_path_factory.mktemp("squares"))
    return folder


def run_example(miles, pipeline, *flags):
    result = miles("train", EXAMPLE / "config.yaml", "--hf-checkpoint", pipeline, "--save", "run", *flags)
    assert result.status == 0, result.err
    return ImageRun(Path("run"))


def at_the_top_left(generated_image, prompt):
    return as_prompted(generated_image, f"{prompt.split()[0]} top left")


def before_and_after(squares, changes):
    """The algorithm's own settings are its defaults."""
    prompts = str(EXAMPLE / "prompts.jsonl")
    task = {"model.path": str(squares), "data.path": prompts, "reward.type": f"{__name__}.at_the_top_left"}
    task |= {"diffusion.width": 8, "diffusion.num_steps": 6, "diffusion.guidance_scale": 1, "data.shuffle": True}
    task |= {"eval_sets.paths": {"squares": prompts}, "eval_sets.n_samples": 20, "train.micro_batch_size": 256}
    task |= {"rollout.batch_size": 8, "rollout.n_samples": 8, "optim.lr": 3e-4, "train.steps": 30}
    return [row["eval/squares"] for row in trained("run", task | changes).evals]


@pytest.mark.integration
def test_the_example_runs(miles):
    run = run_example(miles, pipeline_of("sd3"), "--num-rollout", 2, "--n-samples-per-eval-prompt", 1)
    assert (len(run.steps), sorted(run.gallery)) == (2, [0, 1, 2])


@pytest.mark.acceptance
def test_the_example_learns_the_corner_that_the_prompt_names(miles, squares):
    scores = [row["eval/squares"] for row in run_example(miles, squares).evals]
    print("scores", scores)
    assert scores[0] < 0.35
    assert scores[-1] > 0.8


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("algorithm", "seed"), [*((own, seed) for own in ("cps", "nft") for seed in range(3)), ("sde", 0)]
)
def test_it_learns_a_fixed_corner(squares, algorithm, seed):
    before, after = before_and_after(squares, ALGORITHMS[algorithm] | {"run.seed": seed})
    print("scores", algorithm, seed, before, after)
    assert before < 0.35
    assert after > 0.6


@pytest.mark.acceptance
@pytest.mark.parametrize("algorithm", ["cps", "nft"])
def test_it_learns_nothing_at_a_rate_of_zero(squares, algorithm):
    before, after = before_and_after(squares, ALGORITHMS[algorithm] | {"optim.lr": 0})
    print("scores", algorithm, before, after)
    assert after == before < 0.35
