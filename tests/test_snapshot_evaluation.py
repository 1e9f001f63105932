import asyncio
import signal

import pytest
from miles_bundled_torch.trainer import TorchTrainer
from runs import plugin, plugin_with

import miles_core
from miles_core import EvalResult, EvalSkip, Provider, StepFinished
from miles_core.testing import ScriptedEngine

BACKGROUND = {"eval.mode": "snapshot", "eval.interval": 1, "train.steps": 3}


def snapshots_of(run):
    return sorted(path.name for path in (run.folder / "snapshots").iterdir())


def held_until(step):
    """Plugins whose evaluator cannot return before training has done that step."""
    reached = asyncio.Event()

    async def evaluator(point):
        await reached.wait()
        return EvalResult({"saw": point.step, "has_model": (point.folder / "model.safetensors").exists()})

    def observer(event):
        if isinstance(event, StepFinished) and event.step >= step:
            reached.set()

    return plugin("evaluator", evaluator), plugin("observer", observer)


@pytest.mark.parametrize("own_process", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_a_dedicated_engine_gives_the_figures_of_the_shared_one(train, prompts, own_process):
    sets = {"eval_sets.paths": {"sums": prompts}, "eval_sets.n_samples": 4, "engine.own_process": own_process}
    by_length = plugin("reward", lambda episode: sum(episode.response_ids) / 1000)
    shared, dedicated = (train(BACKGROUND | sets | {"eval.mode": mode}, by_length) for mode in ("shared", "snapshot"))
    scores = [(row["step"], row["eval/sums"]) for row in dedicated.evals]
    assert scores == [(row["step"], row["eval/sums"]) for row in shared.evals]
    assert len({score for _, score in scores}) == 4
    assert [s["response_ids"] for s in dedicated.samples] == [s["response_ids"] for s in shared.samples]
    assert snapshots_of(dedicated) == ["step-000002", "step-000003"]


def test_points_land_at_their_own_step_while_training_goes_on(train):
    run = train(BACKGROUND | {"eval.max_in_flight": 9, "eval.keep_snapshots": 0}, *held_until(3))
    found = [(row["step"], row["eval/saw"], row["eval/lag_steps"], row["eval/has_model"]) for row in run.evals]
    assert found == [(0, 0, 3, 1), (1, 1, 2, 1), (2, 2, 1, 1), (3, 3, 0, 1)]
    assert snapshots_of(run) == []


def test_backpressure_holds_training_back(train):
    async def slow(point):
        return await asyncio.sleep(0.3, EvalResult({"score": 1}))

    run = train(BACKGROUND | {"eval.max_in_flight": 1}, plugin("evaluator", slow))
    assert [row["step"] for row in run.evals] == [0, 1, 2, 3]
    assert max(row["eval/lag_steps"] for row in run.evals) <= 1


def test_skip_drops_new_points_but_not_the_last(train):
    run = train(BACKGROUND | {"eval.max_in_flight": 1, "eval.overflow_policy": "skip"}, *held_until(3))
    assert sorted((row["step"], "eval/skipped_busy" in row) for row in run.evals) == [(0, 0), (1, 1), (2, 1), (3, 0)]


def test_no_failure_of_an_evaluation_stops_training(train, monkeypatch):
    export, calls = TorchTrainer.export, iter(range(99))

    def fails_once(self, folder):
        if next(calls) == 2:
            raise OSError("No space left on device")
        export(self, folder)

    async def moody(point):
        if point.step == 0:
            raise EvalSkip("server down")
        if point.step == 3:
            await asyncio.Event().wait()
        return 1 / 0

    monkeypatch.setattr(TorchTrainer, "export", fails_once)
    run = train(BACKGROUND | {"eval.timeout": 0.5}, plugin("evaluator", moody))
    reasons = {row["step"]: key.removeprefix("eval/skipped_") for row in run.evals for key in row if "skipped" in key}
    assert reasons == {0: "server_down", 1: "crashed", 2: "export_failed", 3: "crashed"}
    assert len(run.steps) == 3


def test_a_plain_function_does_not_hold_up_training(train, tmp_path):
    (tmp_path / "outside.py").write_text(
        "import threading\ndone = threading.Event()\ndef f(args, point): return {'released': done.wait(60)}"
    )

    def observer(event):
        if isinstance(event, StepFinished) and event.step == 3:
            __import__("outside").done.set()

    changes = BACKGROUND | {"custom_eval.path": "outside.f", "eval.interval": 9}
    assert [row["eval/released"] for row in train(changes, plugin("observer", observer)).evals] == [1, 1]


def test_points_that_were_pending_at_a_stop_are_run_after_the_resume(train):
    def stops(event):
        if isinstance(event, StepFinished) and event.step == 2:
            signal.raise_signal(signal.SIGTERM)

    changes = BACKGROUND | {"eval.max_in_flight": 9, "eval.keep_snapshots": 1}
    run = train(changes, *held_until(9), plugin("observer", stops, "stops"))
    assert run.evals == []
    (run.folder / "snapshots" / "step-000007").mkdir()
    train(changes | {"run.load": run.folder, "run.save": None}, *held_until(3))
    assert [(row["step"], row["eval/has_model"]) for row in run.evals] == [(0, 1), (1, 1), (2, 1), (3, 1)]
    assert snapshots_of(run) == ["step-000003"]


def test_miles_eval_gives_such_a_function_its_folder_too(train, tmp_path):
    (tmp_path / "outside.py").write_text(
        "def f(args, point): return {'found': (point.folder / 'config.json').exists()}"
    )
    run = train(BACKGROUND | {"custom_eval.path": "outside.f"})
    assert miles_core.evaluate(run.folder, {"run.load": run.folder})["eval/found"] == 1


def test_an_evaluation_neither_uses_nor_closes_the_training_engine(train, prompts, logs):
    engine, closed = ScriptedEngine(), []
    engine.close = lambda: closed.append(True)
    run = train(BACKGROUND | {"eval_sets.paths": {"sums": prompts}}, plugin("engine", engine))
    assert ([row["eval/skipped_crashed"] for row in run.evals], closed) == ([1] * 4, [True])
    assert any("needs a second engine" in line for line in logs)


def test_an_evaluation_in_the_background_rolls_no_state_back(train):
    class Counting:
        calls = 0

        def __call__(self, episode):
            self.calls += 1
            return episode.index

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    train(BACKGROUND | {"eval.max_in_flight": 9}, *held_until(3), plugin("reward", reward := Counting()))
    assert reward.calls == 3 * 8


def test_an_engine_that_loads_folders_is_kept_until_it_fails(train, prompts):
    events = []

    class Loading(ScriptedEngine):
        async def start(self):
            events.append("start")

        async def load_folder(self, folder):
            events.append(int(folder.name[-1]))

        async def generate(self, request):
            if events[-1] == 1:
                raise ConnectionError
            return await super().generate(request)

        def close(self):
            events.append("close")

    def factory(settings, context):
        return Loading() if context.for_evaluation else ScriptedEngine()

    engines = plugin_with(miles_backend=lambda: Provider("mine", factory, slot="engine", default=True))
    run = train(BACKGROUND | {"eval_sets.paths": {"sums": prompts}}, engines)
    assert events == ["start", 0, 1, "close", "start", 2, 3, "close"]
    assert ["eval/sums" in row for row in run.evals] == [True, False, True, True]
