"""What a release promised: its names, and that what it stored goes on."""

import json
import shutil
from pathlib import Path

import pytest
from released.surface import pinned, surface
from runs import Run

from miles_core.storage.checkpoints import FORMAT_VERSION

RELEASED = Path(__file__).with_name("released")


def test_nothing_public_is_lost_or_added_by_accident():
    current = surface()
    assert sorted(pinned() - current) == [], "Programs and configs may rely on these."
    assert sorted(current - pinned()) == [], "If these are to be promises, run tests/released/surface.py."


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["torch", pytest.param("fsdp", marks=pytest.mark.integration)])
def test_a_stored_run_goes_on_as_it_would_have(miles, tmp_path, version, name):
    folder = shutil.copytree(RELEASED / f"format-{version}", tmp_path / "copy")
    result = miles("train", "--load", folder / name, "--num-rollout", 4)
    assert result.status == 0, result.err
    expected = json.loads((folder / f"{name}-expected.json").read_text())
    for step, own in zip(Run(folder / name).steps, expected, strict=True):
        assert {key: step[key] for key in own} == pytest.approx(own, rel=1e-3, abs=1e-5)
