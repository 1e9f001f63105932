"""Single requests to one real server."""

import asyncio
import os
import signal

import psutil
import pytest
import torch
from miles_plugin_sglang.endpoint import Endpoint, Faltered, Overloaded
from miles_plugin_sglang.settings import KEY_VARIABLE
from real_servers import GAP

from miles_core import GenerationRequest, InputError, MilesError, Sampling
from miles_core.testing import make_tiny_model
from miles_core.testing.bench import Bench
from miles_core.testing.tiny import EOS, VOCAB_SIZE, load_plain, plain_logprobs

pytestmark = pytest.mark.integration
PROMPT = [1, 20, 21, 22, 23]


@pytest.fixture
def with_engine(attached):
    def run(use, changes=None):
        async def main():
            parts = Bench(["sglang"], attached, changes).context.parts
            try:
                await parts.one("engine").value.start()
                return await use(parts.one("engine").value)
            finally:
                await parts.close()

        return asyncio.run(asyncio.wait_for(main(), 120))

    return run


def asking(token_ids=PROMPT, max_tokens=4, resumed=0, **sampling):
    return lambda engine: engine.generate(GenerationRequest(token_ids, Sampling(max_tokens, **sampling), 0, resumed))


def sent(calls, path="/generate"):
    return [body for called, body in calls if called == path]


@pytest.mark.parametrize(
    ("use", "problem"),
    [
        (asking([5, VOCAB_SIZE]), f"token id {VOCAB_SIZE}, outside"),
        (asking([-1, 5]), "token id -1, outside"),
        (asking([]), "no tokens"),
    ],
)
def test_a_bad_request_never_reaches_the_server(with_engine, calls, use, problem):
    with pytest.raises(MilesError, match=problem):
        with_engine(use)
    assert sent(calls) == []


@pytest.mark.parametrize("method", ["load_folder", "take_folder", "begin_check"])
@pytest.mark.parametrize(("name", "problem"), [("missing", "does not exist"), ("", "holds no weights")])
def test_nor_does_a_folder_without_weights(with_engine, calls, tmp_path, method, name, problem):
    async def use(engine):
        await engine.pause()
        await getattr(engine, method)(tmp_path / name)

    with pytest.raises(MilesError, match=problem):
        with_engine(use)
    assert sent(calls, "/update_weights_from_disk") == []


@pytest.mark.parametrize(("name", "problem"), [("model.norm.weight", "has the shape"), ("nonsense", "no tensor")])
def test_nor_a_tensor_that_the_model_lacks(with_engine, calls, name, problem):
    async def use(engine):
        await engine.pause()
        await engine.load_weights({name: torch.ones(3)})

    with pytest.raises(MilesError, match=problem):
        with_engine(use)
    assert sent(calls, "/update_weights_from_tensor") == []


@pytest.mark.parametrize(("prompt", "response"), [(511, 1), (500, 12)])
def test_the_models_whole_context_can_be_used(with_engine, miles_model, prompt, response):
    reply = with_engine(asking([5] * prompt, response))
    assert (len(reply.token_ids), reply.finish) == (response, "length")
    plain = plain_logprobs(load_plain(miles_model), [5] * prompt, reply.token_ids)
    assert reply.logprobs == pytest.approx(plain.tolist(), abs=GAP)


@pytest.mark.parametrize(("prompt", "response"), [(500, 14), (513, 1), (514, 0), (600, 0)])
def test_a_response_ends_at_the_servers_limit(with_engine, prompt, response):
    reply = with_engine(asking([5] * prompt, 19))
    assert (len(reply.token_ids), reply.finish) == (response, "length")


def test_a_stop_text_ends_the_response_also_across_an_interruption(with_engine, miles_model):
    async def use(engine):
        whole = (await asking(max_tokens=60, temperature=0)(engine)).token_ids
        is_ascii = [36 < token < 131 for token in whole]
        end = next(i for i in range(2, 60) if is_ascii[i - 2] and is_ascii[i - 1])
        stop = {"stop": (bytes(token - 4 for token in whole[end - 2 : end]).decode(),), "temperature": 0}
        stopped = await asking(max_tokens=60, **stop)(engine)
        resumed = await asking(PROMPT + whole[: end - 1], 60, resumed=end - 1, **stop)(engine)
        assert (stopped.token_ids, stopped.finish) == (whole[:end], "stop")
        assert (resumed.token_ids, resumed.finish) == (whole[end - 1 : end], "stop")

    with_engine(use)


def test_the_servers_own_end_token_stops_nothing_that_was_not_asked_for(with_engine):
    async def use(engine):
        return await asyncio.gather(
            *(asking(max_tokens=60, temperature=9, stop_token_ids=(3,))(engine) for _ in range(50))
        )

    endings = {(reply.token_ids[-1] if reply.finish != "length" else None, reply.finish) for reply in with_engine(use)}
    assert (EOS, "interrupted") in endings
    assert endings <= {(EOS, "interrupted"), (3, "stop"), (None, "length")}


def test_a_later_turn_finds_its_context_in_the_cache(with_engine):
    async def use(engine):
        first = await asking()(engine)
        return await asking([*PROMPT, *first.token_ids, 9])(engine)

    assert with_engine(use).cached_tokens == len(PROMPT) + 3


def test_a_refusal_is_not_repeated(with_engine, calls):
    with pytest.raises(MilesError, match=r"answered 400.*temperature"):
        with_engine(asking(temperature=-1))
    assert len(sent(calls)) == 1


@pytest.mark.parametrize(
    ("error", "times", "succeeds"), [(Overloaded, 7, True), (Faltered, 2, True), (Faltered, 7, False)]
)
def test_a_passing_fault_is_tried_again(with_engine, monkeypatch, error, times, succeeds):
    faults, call_on = [error("injected")] * times, Endpoint.call_on

    async def faulty(self, session, path, body):
        if path == "/generate" and faults:
            raise faults.pop()
        return await call_on(self, session, path, body)

    monkeypatch.setattr(Endpoint, "call_on", faulty)
    if succeeds:
        assert len(with_engine(asking()).token_ids) == 4
    else:
        with pytest.raises(MilesError, match=r"a request failed 5 times.*injected"):
            with_engine(asking())


def test_a_cancelled_request_is_aborted_in_the_server(with_engine, calls):
    async def use(engine):
        await asking()(engine)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asking(max_tokens=500)(engine), 0.1)
        await asking()(engine)

    with_engine(use)
    assert {"rid": sent(calls)[1]["rid"]} in sent(calls, "/abort_request")


def test_weights_that_someone_else_loaded_are_never_sampled_from(with_engine, server, miles_model, tmp_path):
    async def use(engine):
        await asking()(engine)
        other = {"model_path": str(make_tiny_model(tmp_path, seed=5)), "weight_version": "theirs", "flush_cache": False}
        await Endpoint(server.url, server.key, 60).call("/update_weights_from_disk", other)
        return await asking()(engine), engine.step_metrics()

    reply, metrics = with_engine(use)
    plain = plain_logprobs(load_plain(miles_model), PROMPT, reply.token_ids)
    assert reply.logprobs == pytest.approx(plain.tolist(), abs=GAP)
    assert metrics == {"sglang/servers": 1, "sglang/deaths": 1}


def test_a_server_that_hangs_ends_the_run(with_engine, server):
    (scheduler,) = [child for child in psutil.Process(server.pid).children() if "sched" in child.name()]

    async def use(engine):
        await asking()(engine)
        os.kill(scheduler.pid, signal.SIGSTOP)
        await asking()(engine)

    impatient = {"sglang.health_timeout": 3, "sglang.health_interval": 0.2, "sglang.start_timeout": 4}
    try:
        with pytest.raises(MilesError, match=r"no SGLang server is left.*--sglang-start-timeout"):
            with_engine(use, impatient)
    finally:
        os.kill(scheduler.pid, signal.SIGCONT)
    assert len(with_engine(asking()).token_ids) == 4


def test_a_server_that_a_killed_run_left_in_an_update_can_be_used(with_engine, server):
    async def leave():
        endpoint = Endpoint(server.url, server.key, 60)
        await endpoint.call("/pause_generation", {"mode": "in_place"})
        await endpoint.call("/begin_weight_update", {})

    async def use(engine):
        await engine.pause()
        await engine.load_weights({"model.norm.weight": torch.ones(32)})
        await engine.resume(7)
        return await asking()(engine)

    asyncio.run(leave())
    assert with_engine(use).versions == [7] * 4


def test_a_wrong_key_is_named(with_engine, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "wrong")
    with pytest.raises(InputError, match=KEY_VARIABLE):
        with_engine(asking())


def test_another_model_is_refused(with_engine, tmp_path):
    with pytest.raises(InputError, match=r"a llama model, but .* is a qwen3 model"):
        with_engine(asking(), {"model.path": make_tiny_model(tmp_path, "qwen3")})


def test_a_model_with_a_longer_context_than_the_servers_is_refused_if_no_response_fits(with_engine, tmp_path):
    settings = {"model.path": make_tiny_model(tmp_path, max_position_embeddings=2048), "rollout.max_response_len": 1024}
    with pytest.raises(InputError, match="--rollout-max-context-len 514"):
        with_engine(asking(), settings)


def test_the_key_is_not_in_the_servers_log(server):
    log = server._log.read_text()
    assert "'admin_api_key': " in log
    assert server.key not in log
