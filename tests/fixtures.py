"""The fixtures of the core's tests and of the bundled plugins'."""

import itertools
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import pytest
from families import make_family
from loguru import logger
from runs import Run, small_run, write_rows
from tiny_models import make_model
from vision import make_vision_model

import miles_core
from miles_core.cli import main
from miles_core.driver import api


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("pretend", marks=pytest.mark.acceptance)]
)
def device(request):
    """On the pretend device these tests take six minutes, so `make test-all` has only those of test_on_cuda.py."""
    if request.param != "pretend":
        yield request.param
        return
    gpu = request.getfixturevalue("pretend_gpu")
    yield "cuda"
    assert gpu.faults == []


@pytest.fixture
def pretend_gpu():
    from pretend_cuda import PretendGpu, pretending

    with pretending(PretendGpu(4 * 2**30)) as gpu:
        yield gpu


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has a working folder of its own, and the modules that it imports from there go with it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    known = set(sys.modules)
    yield
    for name in set(sys.modules) - known:
        # None stands for a package that a test has made absent.
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return cache(lambda architecture: make_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def family_of(tmp_path_factory):
    return cache(lambda name: make_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def vision_model_of(tmp_path_factory):
    return cache(lambda name: make_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("llama")


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    rows = [{"prompt": f"What is {row} + {row**3}?", "label": row + row**3} for row in range(8)]
    return write_rows(tmp_path_factory.mktemp("data") / "prompts.jsonl", rows)


@pytest.fixture
def settings(model, prompts):
    return small_run(model, prompts)


@pytest.fixture
def train(settings, tmp_path):
    folders = (tmp_path / f"run-{number}" for number in itertools.count())

    def run(changes=None, *plugins):
        given = settings | {"run.save": next(folders)} | (changes or {})
        return Run(miles_core.train(settings=given, plugins=plugins).folder)

    return run


@pytest.fixture
def plan_of(settings):
    return lambda changes=None, *plugins: api._plan(None, settings | (changes or {}), plugins, api.TRAIN_SLOTS)


@pytest.fixture
def logs():
    messages = []
    handler = logger.add(lambda message: messages.append(message.record["message"]), level="INFO")
    yield messages
    with suppress(ValueError):
        logger.remove(handler)


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def miles(capsys):
    """The command line, in this process."""

    def run(*words):
        capsys.readouterr()
        return Result(main.main([str(word) for word in words]), *capsys.readouterr())

    return run
