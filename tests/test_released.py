"""What a release promised: its names, and that what it stored goes on."""

import json
import shutil
from pathlib import Path

import pytest
from environments import ROOT
from released.surface import PINNED, breaks, surface
from runs import Run

from miles_core.storage.checkpoints import FORMAT_VERSION

RELEASED = Path(__file__).with_name("released")


def test_what_the_last_release_documented_is_still_there():
    then, now = json.loads(PINNED.read_text()), surface(ROOT / "docs")
    assert [name for name in then if name not in now or breaks(then[name], now[name])] == []


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        ("a b= *c=", False),
        ("a= b= d= *c= *e=", False),
        ("b= a *c=", True),
        ("a b *c=", True),
        ("a b=", True),
        ("a b= *c= *e", True),
    ],
)
def test_a_parameter_may_be_added_only_where_old_calls_do_not_notice(now, is_broken):
    assert breaks(["a", "b=", "*c="], now.split()) == is_broken


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["torch", pytest.param("fsdp", marks=pytest.mark.integration)])
def test_a_stored_run_goes_on_as_it_would_have(miles, tmp_path, version, name):
    folder = shutil.copytree(RELEASED / f"format-{version}", tmp_path / "copy")
    result = miles("train", "--load", folder / name, "--num-rollout", 4)
    assert result.status == 0, result.err
    expected = json.loads((folder / f"{name}-expected.json").read_text())
    for step, own in zip(Run(folder / name).steps, expected, strict=True):
        assert {key: step[key] for key in own} == pytest.approx(own, rel=1e-3, abs=1e-5)
