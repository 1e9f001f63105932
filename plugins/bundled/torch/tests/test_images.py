"""Images in the engine and the trainers, against plain transformers."""

import asyncio
import shutil
from functools import partial

import pytest
import torch
from families import VISION, VISION_MOE, some_for_make_test
from gradients import BARE_GRADIENT, TEMPERATURE, trained, weights_in
from miles_bundled_torch import decoders
from miles_bundled_vision import Processor
from runs import episode_of, plugin_with, segment_of
from safetensors.torch import load_file, save_file
from vision import PLACEHOLDER, VIDEO, PicturedRows, PlainVision, picture, tokenized

from miles_core import GenerationRequest, Group, InputError, Provider, Sampling, Segment
from miles_core.driver.assembly import Assembly
from miles_core.driver.context import Context
from miles_core.testing.bench import Bench

EACH = some_for_make_test(VISION | VISION_MOE, "qwen3_vl", "gemma3_vl")
GAP = "train/train_rollout_logprob_max_diff"
# The first two have one size, and so the same token ids.
PICTURES = [picture(0), picture(1), picture(2, (64, 160))]
ROWS = [[0], [1], [2, 0], []]


def pictures(numbers):
    return [PICTURES[number] for number in numbers]


def two_turns(settings, context):
    async def episode(episode, policy):
        await policy.generate(episode, max_tokens=2 + episode.index)
        seen = tokenized(context, pictures([1 + episode.index % 2]), "Now ", is_start=False)
        policy.observe(episode, seen.token_ids, seen.attachments)
        await policy.generate(episode)

    return episode


_rows = partial(PicturedRows, list(map(pictures, ROWS)))
ROWS_PLUGIN = plugin_with("rows", miles_rollout=lambda: Provider("rows", _rows, slot="source", default=True))
TURNS = plugin_with("turns", miles_rollout=lambda: Provider("turns", two_turns, slot="episode", default=True))


@pytest.fixture
def settings(settings):
    return settings | {
        "data.path": None,
        "rollout.batch_size": 4,
        "rollout.n_samples": 2,
        "rollout.stop_token_ids": None,
    }


@pytest.fixture
def tower_passes(monkeypatch):
    seen, pixels = [], Processor.pixels
    monkeypatch.setattr(Processor, "pixels", lambda self, image: seen.append(image.tobytes()) or pixels(self, image))
    return seen


@pytest.mark.parametrize("name", EACH)
def test_it_samples_as_transformers_does(train, vision_model_of, name, device, monkeypatch, tower_passes, request):
    # So that prompts and observations are computed in pieces, which would end inside images.
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 12)
    folder, plain = vision_model_of(name), PlainVision(vision_model_of(name))
    settings = {"model.path": folder, "model.device": device, "model.dtype": "float32", "optim.lr": 0}
    run = train(settings | {"kl.use_loss": True, "kl.loss_coef": 0.1}, ROWS_PLUGIN, TURNS)
    assert max(run.column(GAP)) < 2e-4
    assert len(tower_passes) == len(PICTURES)
    # transformers builds Gemma's mask with vmap, which the pretend device lacks. There the gap alone checks it.
    has_reference = name != "gemma3_vl" or "pretend" not in request.node.name
    for sample in run.samples[:8] if has_reference else ():
        images = [PICTURES[number] for number in (*ROWS[sample["row"]], 1 + sample["episode"] % 2)]
        expected = plain.logprobs(sample["prompt_ids"], sample["response_ids"], images, TEMPERATURE)
        assert (torch.tensor(sample["logprobs"]) - expected)[torch.tensor(sample["loss_mask"]) > 0].abs().max() < 2e-4
    torch.testing.assert_close(run.weights, weights_in(folder), rtol=0, atol=0)


def group_of(rows):
    """It has an episode for the pictures of each row. Their replies begin alike."""

    def make(context):
        make.episodes = []
        for index, numbers in enumerate(rows):
            tokens, reply = tokenized(context, pictures(numbers)), [7, 8, *range(30, 31 + index)]
            ones, attachments = [1] * len(reply), list(tokens.attachments)
            segment = Segment(list(tokens.token_ids), reply, [-1.0] * len(reply), ones, [0] * len(reply), attachments)
            make.episodes.append(episode_of(reward=(index - 0.3) * (-1) ** index, index=index, segments=[segment]))
        return [Group(0, make.episodes[0].prompt, make.episodes)]

    return make


def assert_the_plain_step(plugins, settings, rows, tmp_path):
    found = trained(plugins, BARE_GRADIENT | settings, [make := group_of(rows)])
    plain, with_tower = PlainVision(folder := settings["model.path"]), settings["vision.train_tower"]
    rewards = torch.tensor([episode.reward for episode in make.episodes])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    for numbers, episode, advantage in zip(rows, make.episodes, advantages, strict=True):
        (segment,), images = episode.segments, [PICTURES[number] for number in numbers]
        logprobs = plain.logprobs(segment.prompt_ids, segment.response_ids, images, TEMPERATURE)
        (-advantage * logprobs.mean() / len(rows)).backward()
    text = [*plain.model.get_decoder().parameters(), plain.model.get_output_embeddings().weight]
    torch.optim.SGD(plain.model.parameters() if with_tower else list(dict.fromkeys(text)), lr=1).step()
    plain.model.save_pretrained(tmp_path / "stepped")
    start, stepped = weights_in(folder), weights_in(tmp_path / "stepped")
    for key, expected in stepped.items():
        own = key if key in start else key.replace("vision_tower.", "vision_tower.vision_model.")
        # Some gradients, such as that of a key's bias, are only rounding.
        allowed = 1e-3 * (expected - start[own]).abs().max() + 2**-21 * expected.abs().max() + 1e-7
        assert (found.exported[own] - expected).abs().max() <= allowed, key
    assert with_tower == any(not found.exported[key].equal(own) for key, own in start.items() if "vis" in key)


@pytest.mark.parametrize("with_tower", [False, True])
@pytest.mark.parametrize("name", EACH)
def test_the_gradient_is_transformers(vision_model_of, name, with_tower, tmp_path):
    settings = {"model.path": vision_model_of(name), "vision.train_tower": with_tower}
    assert_the_plain_step([], settings, [[0], *ROWS], tmp_path)


@pytest.mark.integration
@pytest.mark.xdist_group("fsdp")
@pytest.mark.parametrize("with_tower", [False, True])
@pytest.mark.parametrize("name", VISION)
def test_it_is_too_where_one_rank_has_no_image(vision_model_of, name, with_tower, tmp_path):
    settings = {"model.path": vision_model_of(name), "vision.train_tower": with_tower}
    settings |= {"train.backend": "fsdp", "train.ranks_per_node": 2}
    assert_the_plain_step(["warm_ranks"], settings, [[0, 1], [], []], tmp_path)


@pytest.mark.parametrize(
    "changes",
    some_for_make_test(["frozen", "trained", "adapted", "adapted tower", "bfloat16"], "trained"),
)
def test_a_run_keeps_engine_and_trainer_together_and_resumes_exactly(train, vision_model_of, changes):
    settings = {"model.path": vision_model_of("qwen3_vl"), "weights.check_equal": True, "train.steps": 3}
    settings |= {"vision.train_tower": changes in ("trained", "adapted tower")}
    settings |= {"lora.rank": 4, "kl.use_loss": True, "kl.loss_coef": 0.1} if "adapted" in changes else {}
    settings |= {"model.dtype": changes} if changes == "bfloat16" else {}
    unbroken = train(settings, ROWS_PLUGIN)
    assert max(unbroken.column(GAP)) < (0.15 if changes == "bfloat16" else 2e-4)
    start = weights_in(settings["model.path"])
    moved = {name for name, own in unbroken.weights.items() if not own.to(torch.bfloat16).equal(start[name].bfloat16())}
    assert any("visual" in name for name in moved) == settings["vision.train_tower"]
    first = train(settings | {"train.steps": 1}, ROWS_PLUGIN)
    train(settings | {"run.load": first.folder}, ROWS_PLUGIN).assert_same_as(unbroken)


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_placeholders_are_not_sampled_however_likely(vision_model_of, tmp_path, temperature):
    folder = shutil.copytree(vision_model_of("qwen3_vl"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    # One or the other has by far the largest logit.
    weights["lm_head.weight"][PLACEHOLDER], weights["lm_head.weight"][VIDEO] = 30, -30
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    async def sample():
        async with Assembly.built(Bench([], {}, {"model.path": folder}).plan) as run:
            await run.start()
            request = GenerationRequest([5, 6, 7], Sampling(20, temperature), seed=0)
            return await run.context.built("engine")[0].generate(request)

    reply = asyncio.run(sample())
    assert not {PLACEHOLDER, VIDEO} & set(reply.token_ids)
    expected = PlainVision(folder).logprobs([5, 6, 7], reply.token_ids, [], temperature or 1)
    torch.testing.assert_close(torch.tensor(reply.logprobs), expected, rtol=0, atol=2e-4)


def test_with_no_room_in_the_cache_the_run_is_the_same(train, vision_model_of, tower_passes):
    cached = train(settings := {"model.path": vision_model_of("smolvlm"), "train.steps": 1}, ROWS_PLUGIN)
    assert len(tower_passes) == 3
    train(settings | {"vision.cache_gib": 0}, ROWS_PLUGIN).assert_same_as(cached)
    assert len(tower_passes) >= 9


def test_a_trained_tower_is_not_dropped_by_a_run_that_freezes_it(vision_model_of, tmp_path):
    settings = {"model.path": vision_model_of("gemma3_vl")}
    trained([], settings | {"vision.train_tower": True}, [], save=tmp_path / "saved")
    with pytest.raises(InputError, match="was trained with --vision-train-tower"):
        trained([], settings, [], load=tmp_path / "saved")


def test_a_teacher_that_sees_no_images_is_refused(plan_of, vision_model_of, family_of):
    settings = {"model.path": vision_model_of("qwen3_vl"), "teacher.load": family_of("qwen3"), "opd.enabled": True}
    with pytest.raises(InputError, match=r"\(the teacher\) is of no family that sees images"):
        tokenized(Context(plan_of(settings, ROWS_PLUGIN)), pictures([0]))


def test_a_teacher_with_a_tower_scores_the_ids_that_only_it_keeps_for_images(family_of):
    settings = {"model.path": family_of("qwen3"), "teacher.load": family_of("qwen3_vl"), "opd.enabled": True}
    episodes = [episode_of(reward=own, index=own, segments=[segment_of([5], [300, 7 + own])]) for own in (0, 1)]
    (metrics,) = trained([], settings, [[Group(0, episodes[0].prompt, episodes)]]).metrics
    assert 0 < metrics["train/grad_norm"] < 1e4


def test_a_tower_that_no_adapter_reaches_cannot_be_trained(train, vision_model_of):
    settings = {"model.path": vision_model_of("qwen3_vl"), "vision.train_tower": True, "lora.rank": 2}
    with pytest.raises(InputError, match="--target-modules names none"):
        train(settings | {"lora.target_modules": ["q_proj"]}, ROWS_PLUGIN)


def test_a_processor_that_does_not_fit_its_tower_is_refused(train, vision_model_of, tmp_path):
    folder = shutil.copytree(vision_model_of("smolvlm"), tmp_path / "model")
    (file := folder / "processor_config.json").write_text(file.read_text().replace('seq_len": 4', 'seq_len": 3'))
    with pytest.raises(InputError, match=r"gives 20 embeddings for an image, but its processor writes 15"):
        train({"model.path": folder}, ROWS_PLUGIN)
