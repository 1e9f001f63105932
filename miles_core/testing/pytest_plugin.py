"""The fixtures that pytest finds once miles-core is installed."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from miles_core.testing.short_runs import FinishedRun, train_tiny
from miles_core.testing.tiny import shared_model


@pytest.fixture(scope="session")
def miles_model() -> Path:
    """Return the folder of a tiny real model, shared by all tests."""
    return shared_model()


@pytest.fixture
def miles_train(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., FinishedRun]:
    """`miles_train(plugins, settings)` is `train_tiny` in a new temporary folder."""

    def train(plugins: Iterable[Any] = (), settings: Mapping[str, Any] | None = None) -> FinishedRun:
        return train_tiny(tmp_path_factory.mktemp("miles-run"), plugins, settings)

    return train
