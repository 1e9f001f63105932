import asyncio
import dataclasses

import pytest
import torch
from miles_bundled_torch.engine import TorchEngine
from miles_bundled_torch.trainer import TorchTrainer
from runs import plugin

from miles_core import Generation, InputError, MilesError
from miles_core.driver.assembly import Assembly
from miles_core.testing import ScriptedEngine
from miles_core.testing.bench import tiny_settings


async def sends_nothing(weights, engine):
    return []


async def drops_the_last(weights, engine):
    return await engine.load_weights(await weights.send(lambda tensors: dict(list(tensors)[:-1])))


async def stops_early(weights, engine):
    return await engine.load_weights(await weights.send(lambda tensors: dict([next(tensors)])))


async def hangs(weights, engine):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("transport", "problem"),
    [
        (sends_nothing, "sent with no tensors"),
        (drops_the_last, r"did not apply 1 of the 20 tensors.*model\.norm\.weight"),
        (stops_early, "did not apply 19 of the 20"),
        (hangs, "waiting for version 0 to reach the engine"),
    ],
)
def test_an_incomplete_update_stops_the_run(train, transport, problem):
    with pytest.raises(MilesError, match=f"transport 'mine'.*{problem}"):
        train({"train.timeout": 3} if transport is hangs else None, plugin("transport", transport))


def test_an_engine_that_refuses_the_weights_stops_the_run(train, monkeypatch):
    async def refuse(self, tensors):
        raise RuntimeError("busy")

    monkeypatch.setattr(TorchEngine, "load_weights", refuse)
    with pytest.raises(MilesError, match="busy"):
        train()


def test_an_update_that_claims_success_and_changes_nothing_shows_in_the_gap(train):
    async def pretends(weights, engine):
        return list(await weights.send(dict))

    gaps = train(None, plugin("transport", pretends)).column("train/train_rollout_logprob_max_diff")
    assert gaps[0] < 1e-4 < 0.05 < gaps[1]


def test_the_version_is_returned_by_the_trainer_and_only_a_publish_hands_it_on_once(plan_of):
    sent = []

    async def noting(weights, engine):
        sent.append(weights.version)
        return await engine.load_weights(await weights.send(dict))

    async def main():
        async with Assembly.built(plan_of(None, plugin("transport", noting))) as run:
            await run.start()
            run.controller.version = 7
            async with run.policy.paused():
                returned = await run.controller.update_weights(run.parts.one("transport"), run.parts.one("engine"))
            before = run.policy.version
            for _ in range(2):
                await run.policy.hold()
                await run.publisher.publish()
            return returned, before, run.policy.version, run.policy.is_held

    assert asyncio.run(main()) == (7, 0, 7, False)
    assert sent == [7, 7]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [("hangs", "any answer to a generation request"), ("dies", "ConnectionError"), ("garbles", "finite log-prob")],
)
def test_a_faulty_engine_ends_the_run(train, monkeypatch, fault, problem):
    async def generate(self, request):
        if fault == "hangs":
            await asyncio.Event().wait()
        if fault == "dies":
            raise ConnectionError
        return Generation([5, 6], [-1.0], "stop")

    monkeypatch.setattr(TorchEngine, "generate", generate)
    with pytest.raises(MilesError, match=f"engine 'torch' of plugin torch.*{problem}"):
        train({"rollout.engine_timeout": 3} if fault == "hangs" else None)


@pytest.mark.parametrize(("resumed", "apart"), [(False, False), (True, False), (True, True)])
def test_the_check_names_a_tensor_that_was_never_sent(train, monkeypatch, resumed, apart):
    changes = {"weights.check_equal": True, "train.steps": 1}
    if resumed:
        changes |= {"run.load": train(changes).folder, "train.steps": 2}
        assert len(train(changes).steps) == 2
    named_weights = TorchTrainer.named_weights
    monkeypatch.setattr(TorchTrainer, "named_weights", lambda self: list(named_weights(self))[:-1])
    with pytest.raises(MilesError, match=r"1 of the engine's tensors differ.*model\.norm\.weight"):
        train(changes | {"engine.own_process": apart})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_passes_on_a_resume_and_sees_a_value_that_is_sent_wrong(train, dtype):
    async def doubles_one(weights, engine):
        tensors = await weights.send(dict)
        return await engine.load_weights(tensors | {"model.norm.weight": 2 * tensors["model.norm.weight"]})

    changes = {"weights.check_equal": True, "model.dtype": dtype}
    changes["run.load"] = train(changes).folder
    train(changes | {"train.steps": 3}).assert_same_as(train({"model.dtype": dtype, "train.steps": 3}))
    with pytest.raises(MilesError, match=r"differ.*model\.norm\.weight"):
        train(changes, plugin("transport", doubles_one))


@pytest.mark.parametrize(("key", "method"), [("weights.check_equal", "begin_check"), ("offload.rollout", "offload")])
def test_an_engine_that_cannot_serve_a_flag_is_refused(train, key, method):
    with pytest.raises(InputError, match=f"engine 'mine'.*has no method {method}"):
        train({key: True}, plugin("engine", ScriptedEngine()))


class Forgetting(ScriptedEngine):
    """Loses its weights at one request, as a server does that is replaced."""

    def __init__(self, at):
        super().__init__(["a", "bb", "ccc"])
        self.at, self.versions, self.lacking, self.ready = at, [], asyncio.Event(), asyncio.Event()

    async def generate(self, request):
        self.at -= 1
        if self.at == 0:
            self.ready.clear()
            self.lacking.set()
        await self.ready.wait()
        return dataclasses.replace(
            reply := await super().generate(request), versions=self.versions[-1:] * len(reply.token_ids)
        )

    async def needs_weights(self):
        await self.lacking.wait()

    async def load_weights(self, tensors):
        self.lacking.clear()
        return await super().load_weights(tensors)

    async def resume(self, version):
        self.versions.append(version)
        self.ready.set()


@pytest.mark.parametrize(
    ("at", "changes", "versions"),
    [
        (9, {}, [0, 1, 1, 2]),
        (9, {"weights.probe": True}, [0, 1, 1, 2]),
        (9, {"weights.interval": 2, "rollout.max_staleness": 1}, [0, 1, 2]),
        (1, {"eval_sets.paths": {"sums": tiny_settings()["data.path"]}}, [0, 0, 1, 2]),
    ],
    ids=["collecting", "probing", "between publishes", "evaluating"],
)
def test_an_engine_that_asks_for_weights_gets_them_out_of_turn(train, at, changes, versions):
    engine = Forgetting(at)
    train(changes | {"rollout.engine_timeout": 20}, plugin("engine", engine))
    assert engine.versions == versions


def test_an_offloaded_trainer_still_publishes_saves_and_resumes(train, device):
    changes = {"model.device": device, "kl.use_loss": True, "kl.loss_coef": 0.1}
    offloading = changes | {"offload.train": True}
    resumed = train(offloading | {"run.load": train(offloading | {"train.steps": 1}).folder})
    torch.testing.assert_close(resumed.weights, train(changes).weights, rtol=0, atol=0 if device == "cpu" else 0.03)


@pytest.mark.gpu
def test_an_offloaded_trainer_holds_no_gpu_memory(plan_of):
    async def main():
        plan = plan_of({"model.device": "cuda", "offload.train": True}, plugin("engine", ScriptedEngine()))
        async with Assembly.built(plan) as run:
            await run.start()
            offloaded = torch.cuda.memory_allocated()
            await run.offloader.make_room_for_trainer()
            return torch.cuda.memory_allocated() - offloaded

    # The tiny model's weights in float32 and in bfloat16.
    assert asyncio.run(main()) > 26_000 * 6
