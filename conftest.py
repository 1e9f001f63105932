import os

import pytest

# Before torch loads: the tests run side by side, and on tiny models a second thread only competes.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
# No test may reach W&B's servers.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

pytest.register_assert_rewrite("runs", "environments")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < (count := marker.kwargs.get("count", 1)):
            pytest.skip(f"needs {count} CUDA devices")
