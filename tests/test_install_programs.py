"""How `make test-all` gets its system programs. The only programs on the PATH are stand-ins."""

import subprocess

import pytest
from environments import ROOT


@pytest.mark.parametrize(
    ("user", "programs", "status", "said"),
    [
        (0, ["apt-get"], 0, "\napt-get install --quiet --yes --no-install-recommends bubblewrap"),
        (1000, ["apt-get", "sudo"], 0, "\nsudo apt-get install --quiet --yes --no-install-recommends bubblewrap"),
        (1000, ["apt-get"], 1, "chromium git, but you are not root, and there is no sudo"),
        (0, [], 1, "chromium git, but there is no apt-get"),
    ],
)
def test_missing_programs_are_installed_or_named(tmp_path, user, programs, status, said):
    for name, script in {"id": f"echo {user}", **{name: f'echo {name} "$@"' for name in programs}}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    result = subprocess.run([ROOT / ".ci/install-programs"], env={"PATH": tmp_path}, capture_output=True, text=True)
    assert result.returncode == status
    assert said in result.stdout + result.stderr
