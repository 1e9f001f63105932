"""What users install: wheels, a git URL, generated plugins, and the first pages of the manual."""

import json
import re
import sys
import tomllib
import zipfile
from pathlib import Path
from statistics import fmean

import pytest
from environments import ROOT, Environment, run
from runs import Run, as_words

from miles_core.cli.new_plugin import HOOKS, new_plugin

pytestmark = pytest.mark.xdist_group("packaging")
OWN_PLUGINS = [path.parent for path in sorted(ROOT.glob("plugins/*/pyproject.toml"))]
EFFECTS = {
    "rollout": lambda changed, plain, output: all(0 in sample["loss_mask"] for sample in changed.samples),
    "reward": lambda changed, plain, output: min(sample["reward"] for sample in changed.samples) < 0,
    "loss": lambda changed, plain, output: changed.steps[0]["train/grad_norm"] != plain.steps[0]["train/grad_norm"],
    "filter": lambda changed, plain, output: changed.dropped and not plain.dropped,
    "eval": lambda changed, plain, output: "eval/my_eval" in changed.evals[0] and not plain.evals,
    "weight-sync": lambda changed, plain, output: "Version 5 went through a file" in output,
}


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    for hook in HOOKS:
        new_plugin([f"my-{hook}", "--hook", hook, "--dir", str(folder)])
    return {hook: folder / f"miles-plugin-my-{hook}" for hook in HOOKS}


@pytest.fixture(scope="module")
def dist(tmp_path_factory, generated):
    folder = tmp_path_factory.mktemp("dist")
    plugins = " ".join(map(str, [*OWN_PLUGINS, generated["reward"]]))
    run("make", "--old-file=install", "dist", f"VENV={sys.prefix}", f"DIST={folder}", f"PLUGINS={plugins}", cwd=ROOT)
    return folder


@pytest.fixture
def empty(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def installed(empty, dist):
    empty.run("pip", "install", "--no-index", "--find-links", dist, "miles-core")
    return empty


def git_url(folder):
    """Of the working tree, so that uncommitted work is tested too."""
    run("git", "init", "--quiet", folder)
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=test"]
    run(*git, "add", "miles_core", "plugins/bundled", "pyproject.toml", "README.md", "LICENSE", ".gitignore", cwd=ROOT)
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=test", cwd=ROOT)
    return f"git+{folder.as_uri()}"


@pytest.mark.integration
def test_each_plugin_installs_from_the_wheels_alone(dist, generated, tmp_path):
    for wheel in dist.iterdir():
        assert any(name.endswith("/py.typed") for name in zipfile.ZipFile(wheel).namelist()), wheel
    for folder in [*OWN_PLUGINS, generated["reward"]]:
        package = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["name"]
        environment = Environment(tmp_path / package)
        environment.run("pip", "install", "--no-index", "--find-links", dist, package)
        listing = environment.run("miles", "plugins")
        assert f"({package} " in listing
        assert "broken:" not in listing


@pytest.mark.acceptance
def test_the_quickstart_runs_from_a_git_url(empty, tmp_path):
    empty.run("pip", "install", "--no-index", "--no-build-isolation", git_url(tmp_path / "repository"))
    empty.run("miles", "train", "quickstart", "--save", "run")
    assert fmean(Run(tmp_path / "run").column("rollout/reward_mean")[-5:]) >= 0.65


@pytest.mark.integration
@pytest.mark.parametrize(
    "hook", [pytest.param(hook, marks=[] if hook in ("reward", "loss") else pytest.mark.acceptance) for hook in HOOKS]
)
def test_a_generated_plugin_installs_passes_its_tests_and_changes_a_run(installed, generated, train, settings, hook):
    folder = generated[hook]
    installed.run("pip", "install", "--no-index", "--no-build-isolation", folder)
    assert re.search(r"= \d+ passed in", installed.run("pytest", cwd=folder))
    changes = {"rollout.n_samples": 2, "train.steps": 5}
    output = installed.run(
        "miles", "train", *as_words(settings | changes), "--plugin", f"my-{hook}", "--save", "changed"
    )
    assert EFFECTS[hook](Run(Path("changed")), train(changes), output)
    imports = "import sys; from miles_core.cli.main import main; main(['plugins']); print('torch' in sys.modules)"
    assert installed.run("python", "-c", imports).endswith("False\n")


@pytest.mark.acceptance
def test_generated_plugins_are_typed_and_formatted(installed, generated):
    for folder in generated.values():
        run(Path(sys.executable).with_name("ruff"), "check", "--select", "E,F,I,B,UP", cwd=folder)
        run(Path(sys.executable).with_name("ruff"), "format", "--check", cwd=folder)
    packages = [next(folder.glob("miles_plugin_*")) for folder in generated.values()]
    assert "no issues found in 6 source files" in installed.run("mypy", "--strict", *packages)


def follow(page, environment):
    """Write the page's files into the working folder, and run its commands. Return what they printed."""
    commands = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        if language != "sh" and (named := re.match(r"# (\w+\.\w+)\n", block)):
            Path(named[1]).write_text(block)
        commands += [block] if language == "sh" else []
    return environment.run("bash", "-e", "-o", "pipefail", "-c", "".join(commands))


@pytest.mark.integration
def test_the_pages_on_installing_and_a_first_run(installed, tmp_path):
    for package in ("miles_core", "miles_bundled_torch"):
        assert str(tmp_path) in installed.run("python", "-c", f"import {package}; print({package}.__file__)")
    follow("install.md", installed)
    assert "optim" in json.loads(Path("miles.schema.json").read_text())["properties"]
    follow("first-run.md", installed)
    before, after = (row["eval/held_out"] for row in Run(Path("runs/first")).evals)
    assert after > before + 0.3
    assert Path("runs/first/report.html").is_file()


@pytest.mark.integration
def test_the_pages_on_own_data_and_a_tool(installed):
    assert "What is the capital of Japan?" in follow("own-data.md", installed)
    assert max(sample["reward"] for sample in Run(Path("runs/capitals")).samples) > 0.8
    follow("first-tool.md", installed)
    assert "rollout/tool_calls/multiply" in Run(Path("runs/products")).steps[0]


@pytest.mark.integration
def test_the_tutorial(installed, tmp_path):
    follow("tutorial.md", installed)
    assert len((tmp_path / "short_and_right.py").read_text().splitlines()) <= 15
    (first,) = (tmp_path / "runs").iterdir()
    (second,) = (tmp_path / "miles-plugin-leaning/runs").iterdir()
    assert "rollout/reward/short_and_right" in Run(first).steps[0]
    assert "train/negative_share" in Run(second).steps[0]
    (tmp_path / "test_novelty.py").write_text(
        "from miles_core.testing import RewardContract\nclass TestIt(RewardContract): plugins = ['novelty.py']"
    )
    installed.run("pytest", "test_novelty.py")
