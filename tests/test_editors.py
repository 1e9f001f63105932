"""What a shell and an editor are told of the settings, and what `--help` shows first."""

import json
import re
import subprocess
from functools import cache

import jsonschema
import pytest
import yaml
from environments import ROOT

from miles_core.cli.editors import schema
from miles_core.config.request import Given
from miles_core.plugins.discovery import PluginSet


@pytest.mark.parametrize(
    ("words", "first"),
    [
        (["train"], "--hf-checkpoint"),
        (["eval"], "--load"),
        (["export"], "--output"),
        (["estimate"], "--hf-checkpoint"),
        (["report"], "--report-"),
        (["data"], "--hf-checkpoint"),
        (["score"], "--rm-type"),
        (["chat"], "--system"),
    ],
)
def test_help_shows_a_commands_own_flags_first(miles, words, first):
    flags = re.findall(r"^  (--[\w-]+) ", miles(*words, "--help").out, re.M)
    assert flags[0].startswith(first)
    assert len(set(flags)) == len(flags)


def test_help_shows_a_named_plugins_flags_before_the_other_sections(miles):
    text = miles("train", "--plugin", "fully_async", "--help").out
    assert PluginSet([Given("fully_async")]).catalog.sections[re.findall(r"^(\w+): ", text, re.M)[1]].plugin


@cache
def validator():
    jsonschema.Draft7Validator.check_schema(own := json.loads(schema([])))
    return jsonschema.Draft7Validator(own)


def test_the_schema_takes_every_config_that_is_shipped_or_saved(miles):
    paths = [*ROOT.glob("examples/*/*/*.yaml"), *ROOT.glob("miles_core/recipes/*/config.yaml")]
    paths += ROOT.glob("tests/released/format-2/*/config.yaml")
    texts = [path.read_text() for path in paths] + [miles("train", "quickstart", "--dry-run").out]
    assert len(texts) > 15
    for text in texts:
        validator().validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("optim: {lr: 1e-6}", True),
        ("optim.lr: 0.1", True),
        ("optim: {lr: '${oc.env:LR}'}", True),
        ("rollout: {stop: END}", True),
        ("data: {sets: {sums: sums.csv, more: {path: more.csv, weight: 2}}}", True),
        ("optimiser: {lr: 0.1}", False),
        ("optim: {learning_rate: 0.1}", False),
        ("optim: {lr: fast}", False),
        ("rollout: {batch_size: 0}", False),
        ("rollout: {batch_size: 1.5}", False),
        ("model: {dtype: float8}", False),
        ("data: {shuffle: 3}", False),
        ("data: {sets: {sums: {path: a.csv, wieght: 2}}}", False),
    ],
)
def test_the_schema_finds_what_a_run_would_refuse(text, is_valid):
    assert validator().is_valid(yaml.safe_load(text)) == is_valid


def test_the_schema_has_the_settings_of_a_plugin_that_is_named(miles, tmp_path):
    (tmp_path / "novelty.py").write_text(
        re.search(r"# novelty.py\n.*?(?=```)", (ROOT / "docs/tutorial.md").read_text(), re.S)[0]
    )
    decay = json.loads(miles("schema", "--plugin", "novelty.py").out)["properties"]["novelty"]["properties"]["decay"]
    assert (decay["default"], "Flag: --novelty-decay" in decay["description"]) == (0.5, True)


@pytest.mark.integration
def test_bash_completes_commands_flags_choices_and_files(miles, tmp_path):
    (tmp_path / "miles.bash").write_text(miles("completion", "bash").out)
    (tmp_path / "rows.csv").touch()
    expected = {
        "tr": ["train"],
        "train --rollout-max-resp": ["--rollout-max-response-len"],
        "train --max-weight-st": ["--max-weight-staleness"],
        "train --dtype bf": ["bfloat16"],
        "train --plugin fully": ["fully_async"],
        "train --prompt-data ro": ["rows.csv"],
        "report --rollout-max-resp": [],
        "new-plugin --hook re": ["reward"],
    }
    for line, words in expected.items():
        call = f"COMP_WORDS=(miles {line}); COMP_CWORD={len(line.split())}; _shtab_miles 2>/dev/null"
        script = f'source miles.bash; {call}; echo "${{COMPREPLY[@]}}"'
        assert subprocess.check_output(["bash", "-c", script], text=True).split() == words, line


@pytest.mark.parametrize("words", [[], ["csh"], ["bash", "zsh"]])
def test_completion_needs_one_known_shell(miles, words):
    result = miles("completion", *words)
    assert (result.status, result.out, "shell" in result.err) == (2, "", True)
