"""A Ray of the run's own. It runs this file in a process that ends it when the driver is gone."""

import os
import select
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from miles_core import MilesError

ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_END_SECONDS = 30
# The paths of its Unix sockets must fit in 107 bytes.
_LONGEST_PARENT = 20


def private_environment() -> dict[str, str]:
    """Ray asks cloud metadata addresses what it runs on, even with statistics off, unless its home has that file."""
    home = tempfile.mkdtemp(prefix="ray", dir=None if len(tempfile.gettempdir()) <= _LONGEST_PARENT else "/tmp")
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0", **ON_LOOPBACK}


class OwnCluster:
    def __init__(self, cpus: int) -> None:
        environment = private_environment()
        self._home = Path(environment["HOME"])
        with (self._home / "output").open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(cpus)],
                # Packages installed for the user are found through the home folder.
                env={"PYTHONUSERBASE": site.getuserbase(), **os.environ, **environment},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def address(self) -> str | None:
        """It is None until the cluster is up."""
        if self._process.poll() is not None:
            raise MilesError(f"Ray did not start:\n{(self._home / 'output').read_text(errors='replace')[-2000:]}")
        with suppress(FileNotFoundError):
            return (self._home / "address").read_text() or None
        return None

    def end(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"\n", _END_SECONDS)
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        shutil.rmtree(self._home, ignore_errors=True)


def _serve(cpus: int) -> None:
    driver, home = os.getppid(), Path.home()
    if not (home / "ray_bootstrap_config.yaml").exists() or os.environ.get("RAY_TMPDIR") != str(home):
        raise SystemExit("This needs the environment that the plugin gives it.")
    import ray

    # Only messages pass through its object store, and larger ones spill to disk.
    context = ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=2**30)
    (home / "address").write_text(context.address_info["gcs_address"])
    while os.getppid() == driver and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    ray.shutdown()
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
