"""Images in one real server with Qwen3-VL, against the trainer and plain transformers."""

import asyncio
import shutil

import pytest
import torch
from gradients import weights_in
from miles_bundled_torch.trainer import TorchTrainer
from miles_plugin_sglang.server import Server
from miles_plugin_sglang.settings import KEY_VARIABLE
from pictured import PICTURED, PICTURES, ROWS, with_pictures
from PIL import ExifTags, Image
from real_servers import GAP, largest, running_server
from safetensors.torch import load_file, save_file
from vision import PLACEHOLDER, VIDEO, PlainVision, as_file, make_vision_model, tokenized

from miles_core import GenerationRequest, InputError, Sampling, Segment
from miles_core.testing.bench import Bench

SYNC_GAP = "train/train_rollout_logprob_max_diff"
TOWER = {"vision.train_tower": True, "optim.lr": 1e-2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")


@pytest.fixture(scope="module")
def _seeing_server(tmp_path_factory, model):
    log = tmp_path_factory.mktemp("sglang") / "server.log"
    with running_server(log, {"model.path": model}) as server:
        yield server


@pytest.fixture
def seeing(_seeing_server, model, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, _seeing_server.key)
    assert _seeing_server.status is None, _seeing_server.last_lines
    return {"sglang.urls": [_seeing_server.url], "model.path": model}


def with_engine(settings, use):
    async def main():
        context = Bench(["sglang"], settings).context
        try:
            await (engine := context.parts.one("engine").value).start()
            return await use(engine, context)
        finally:
            await context.parts.close()

    return asyncio.run(asyncio.wait_for(main(), 120))


def asking(tokens, temperature=0.7, count=6):
    return GenerationRequest(list(tokens.token_ids), Sampling(count, temperature), 0, attachments=tokens.attachments)


def gap(plain, request, reply, images):
    expected = plain.logprobs(request.token_ids, reply.token_ids, images, request.sampling.temperature or 1)
    return (torch.tensor(reply.logprobs) - expected).abs().max()


def changed_copy(folder, to, change):
    weights = load_file(shutil.copytree(folder, to) / "model.safetensors")
    change(weights)
    save_file(weights, to / "model.safetensors", {"format": "pt"})
    return to


def turn_the_tower(weights):
    weights["model.visual.patch_embed.proj.weight"].neg_()


@pytest.mark.integration
def test_it_sees_each_image_as_transformers_does(seeing):
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    hidden = PICTURES[0].convert("RGBA")
    hidden.putalpha(0)
    given = [[PICTURES[0]], [PICTURES[1]], [PICTURES[0]], PICTURES[::-1], [as_file(PICTURES[2], exif=turned), hidden]]
    seen = [*given[:-1], [PICTURES[2].rotate(-90, expand=True), Image.new("RGB", hidden.size, "white")]]

    async def use(engine, context):
        requests = [asking(tokenized(context, images)) for images in given]
        return [(request, await engine.generate(request)) for request in requests]

    answers, plain = with_engine(seeing, use), PlainVision(seeing["model.path"])
    assert max(gap(plain, *answer, images) for answer, images in zip(answers, seen, strict=True)) < GAP
    (first, _), (second, reply), (_, again) = answers[:3]
    assert first.token_ids == second.token_ids
    assert gap(plain, second, reply, seen[0]) > 10 * GAP
    assert again.cached_tokens > first.attachments[0].stop


@pytest.mark.integration
@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_placeholders_are_not_sampled_however_likely(seeing, tmp_path, temperature):
    def favour(weights):
        # One or the other has by far the largest logit.
        weights["lm_head.weight"][PLACEHOLDER], weights["lm_head.weight"][VIDEO] = 30, -30

    folder = changed_copy(seeing["model.path"], tmp_path / "model", favour)
    request = GenerationRequest([5, 6, 7], Sampling(12, temperature), 0)
    reply = with_engine(seeing | {"model.path": folder}, lambda engine, _: engine.generate(request))
    assert len(reply.token_ids) == 12
    assert not {PLACEHOLDER, VIDEO} & set(reply.token_ids)
    assert gap(PlainVision(folder), request, reply, []) < GAP


@pytest.mark.integration
def test_a_snapshot_is_not_served_the_embeddings_of_another_tower(seeing, tmp_path):
    folder = changed_copy(seeing["model.path"], tmp_path / "model", turn_the_tower)

    async def use(engine, context):
        await engine.generate(request := asking(tokenized(context, PICTURES[:1])))
        await engine.load_folder(folder)
        return request, await engine.generate(request)

    assert gap(PlainVision(folder), *with_engine(seeing, use), PICTURES[:1]) < GAP


@pytest.mark.integration
def test_nor_is_a_request_that_reaches_the_server_during_an_update(seeing, tmp_path, monkeypatch):
    folder, generate = changed_copy(seeing["model.path"], tmp_path / "model", turn_the_tower), Server.generate

    async def use(engine, context):
        async def late(server, body):
            monkeypatch.setattr(Server, "generate", generate)
            await engine.pause()
            await engine.take_folder(folder)
            await engine.resume(1)
            return await generate(server, body)

        await engine.generate(request := asking(tokenized(context, PICTURES[:1])))
        monkeypatch.setattr(Server, "generate", late)
        return request, await engine.generate(request), await engine.generate(request)

    request, overtaken, reply = with_engine(seeing | TOWER, use)
    assert (overtaken.token_ids, overtaken.finish) == ([], "interrupted")
    assert gap(PlainVision(folder), request, reply, PICTURES[:1]) < GAP


@pytest.mark.parametrize(
    "transport",
    [pytest.param("broadcast", marks=pytest.mark.integration)]
    + [pytest.param(own, marks=pytest.mark.acceptance) for own in ("tensor", "disk", "disk-delta", "copy")],
)
def test_a_trained_tower_reaches_the_server(miles_train, seeing, transport):
    settings = {"weights.transport": transport, "weights.check_equal": True, "rollout.top_k": 9}
    # Fewer than the model's own processor allows.
    settings |= {"vision.processor_kwargs": {"max_pixels": 64 * 96}}
    run = miles_train(with_pictures(), seeing | PICTURED | TOWER | settings)
    assert largest(run, SYNC_GAP) < GAP
    assert largest(run, "train/kept_sets_found_ratio") == 0
    start, end = weights_in(seeing["model.path"]), weights_in(run.folder / "hf")
    assert not any(end[name].equal(own) for name, own in start.items() if "visual" in name)


@pytest.mark.acceptance
@pytest.mark.parametrize("mode", ["retract", "abort"])
@pytest.mark.parametrize("with_tower", [False, True])
def test_replies_that_cross_updates_have_each_versions_logprobs(miles_train, seeing, monkeypatch, mode, with_tower):
    crossing, models, named_weights = [], [], TorchTrainer.named_weights

    def remembering(self):
        models.append(plain := PlainVision(seeing["model.path"]))
        plain.model.requires_grad_(False).load_state_dict(dict(named_weights(self)), strict=False)
        return named_weights(self)

    async def episode(episode, policy):
        """Groups of short episodes make the steps, while a few long ones never leave the server idle."""
        while episode.group < 2:
            await policy.generate(episode, max_tokens=150)
            crossing.append((segment := episode.segments.pop(), episode.group))
            episode.segments.append(Segment(segment.prompt_ids, attachments=segment.attachments))
        await policy.generate(episode, max_tokens=2)

    monkeypatch.setattr(TorchTrainer, "named_weights", remembering)
    settings = {"weights.pause_mode": mode, "vision.train_tower": with_tower, "train.steps": 16}
    settings |= {"fully_async.on_stale": "drop", "fully_async.max_concurrent_samples": 8, "rollout.stop_token_ids": []}
    settings |= {"rollout.batch_size": 1, "rollout.max_staleness": 20, "rollout.max_response_len": 40}
    miles_train([*with_pictures(lambda *_: episode), "fully_async"], seeing | PICTURED | TOWER | settings)
    assert any(len(set(segment.versions)) > 1 for segment, _ in crossing)
    for segment, row in crossing:
        tokens = segment.prompt_ids, segment.response_ids, [PICTURES[number] for number in ROWS[row]], 0.8
        plain = {version: models[version].logprobs(*tokens).tolist() for version in set(segment.versions)}
        expected = [plain[version][place] for place, version in enumerate(segment.versions)]
        assert segment.logprobs == pytest.approx(expected, abs=GAP)


@pytest.mark.integration
def test_a_server_with_other_processor_settings_is_refused(miles_train, seeing):
    settings = seeing | PICTURED | {"vision.processor_kwargs": {"do_normalize": False}}
    with pytest.raises(InputError, match=r"""needs --mm-process-config '{"image": {"do_normalize": false, "do_res"""):
        miles_train(with_pictures(), settings)


@pytest.mark.acceptance
def test_a_launched_server_takes_processor_settings_and_an_adapter(miles_train, model, calls):
    settings = {"model.path": model, "lora.rank": 4, "weights.check_equal": True}
    settings |= {"vision.processor_kwargs": {"image_mean": [0.1, 0.9, 0.3], "min_pixels": 128**2, "resample": 0}}
    assert largest(miles_train(with_pictures(), PICTURED | settings), SYNC_GAP) < GAP
    assert any(path == "/load_lora_adapter_from_tensors" for path, _ in calls)


@pytest.mark.acceptance
def test_an_adapter_on_the_tower_is_merged_or_refused(miles_train, seeing):
    settings = seeing | PICTURED | TOWER | {"lora.rank": 4}
    assert largest(miles_train(with_pictures(), settings), SYNC_GAP) < GAP
    with pytest.raises(InputError, match="does not adapt a vision tower"):
        miles_train(with_pictures(), settings | {"model.dtype": "bfloat16"})
