"""The engine against diffusers' own pipelines."""

import asyncio
import io
import math

import numpy
import PIL.Image
import pytest
import torch
from miles_plugin_diffusion import Family
from miles_plugin_diffusion.drawing import HOST, Painter
from miles_plugin_diffusion.families.family import packed
from miles_plugin_diffusion.families.sd3 import Sd3
from miles_plugin_diffusion.messages import ImageRequest, Job
from miles_plugin_diffusion.positions import RECORDS, Step, cps_step, sde_step
from runs import plugin_with
from tiny_pipelines import FAMILIES, context_of, load, pipeline_of

from miles_core import Provider

AS_THE_PIPELINE = [
    ("sd3", {"diffusion.negative_prompt": "blue"}, {"guidance_scale": 4.0, "negative_prompt": "blue"}),
    ("sd3", {"diffusion.guidance_scale": 1, "diffusion.flow_shift": 1.5}, {"guidance_scale": 1.0}),
    ("flux", {}, {"guidance_scale": 3.5}),
    pytest.param("schnell", {}, {}, marks=pytest.mark.integration),
    ("qwen_image", {"diffusion.guidance_scale": 2.5}, {"true_cfg_scale": 2.5, "negative_prompt": ""}),
]


def painter_of(changes=None, family="sd3"):
    kind = context_of(changes, family).built("model")[0]
    return kind, Painter(kind, HOST, torch.float32, offloads=False)


def clean_latents(reply):
    latent, target, step = (torch.from_numpy(reply.records[name].values) for name in RECORDS)
    return latent - Step(*step.T).sigma.view(-1, 1, 1, 1) * target


@pytest.mark.parametrize(("family", "changes", "arguments"), AS_THE_PIPELINE)
def test_without_noise_it_draws_what_the_pipeline_does(family, changes, arguments):
    (kind, painter), pipeline, seen = painter_of(changes, family), load(pipeline_of(family)), []
    job = Job("red top", 0, steps=4, noisy_steps=range(2), noise_level=0.0, renoised=1)
    _, reply = painter.draw(job, [3, 5], 0, RECORDS)

    if shift := changes.get("diffusion.flow_shift"):
        pipeline.scheduler = type(pipeline.scheduler)(shift=shift)
    arrange = packed if family != "sd3" else torch.clone
    start = torch.randn(1, *kind.latent_shape, generator=torch.Generator().manual_seed(5))
    (image,) = pipeline(
        "red top",
        height=8,
        width=12,
        num_inference_steps=4,
        latents=arrange(start),
        max_sequence_length=kind.prompt_tokens,
        callback_on_step_end=lambda *arguments: seen.append(arguments[-1]["latents"]) or {},
        **arguments,
    ).images
    print(family, float((arrange(clean_latents(reply)) - seen[-1]).abs().max()))
    torch.testing.assert_close(arrange(clean_latents(reply)), seen[-1], atol=2e-5, rtol=0)
    assert numpy.abs(numpy.asarray(reply.image, int) - numpy.asarray(image, int)).max() <= 1


@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_is_encoded_as_the_vae_would_decode_it(family):
    kind, painter = painter_of(family=family)
    vae, decoded = painter._vae, []
    image = PIL.Image.fromarray(numpy.random.default_rng(0).integers(0, 256, (8, 12, 3), numpy.uint8))
    image.save(file := io.BytesIO(), "PNG")
    (reply,) = painter.draw(Job("red", 0, 0, image=file.getvalue()), [1], 0, RECORDS)

    pixels = torch.from_numpy(numpy.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    expected = vae.encode(pixels[:, :, None] if family == "qwen_image" else pixels).latent_dist.mode()
    decode = vae.decode
    vae.decode = lambda latents: decoded.append(latents) or decode(latents)
    kind.family.to_pixels(vae, clean_latents(reply))
    torch.testing.assert_close(decoded[0], expected, atol=1e-5, rtol=0)
    assert not [name for name in reply.conditioning if name.startswith("negative/")]


# From 0.8 to 0.6 with x = 1 and v = 0.5, so that the predicted image is 0.6, and the predicted noise 1.1.
SIGMAS, X, V = [1.0, 0.8, 0.6, 0.0], torch.ones(1, 2), torch.full((1, 2), 0.5)


@pytest.mark.parametrize(
    ("step", "mean", "deviation"),
    [
        # The squared rate is 0.25 * 0.8 / 0.2 = 1, and the mean 1 - 0.2 * (0.5 + 1.1 / 1.6).
        (sde_step(SIGMAS, 1, 0.5, 1), 0.7625, math.sqrt(0.2)),
        # At pure noise it is 0.25 / (1 - 0.8) = 1.25, and the mean 1 - 0.2 * (0.5 + 1.25 / 2).
        (sde_step(SIGMAS, 0, 0.5, 1), 0.775, 0.5),
        # The deviation is 0.6 * sin(30 degrees), and the mean 0.4 * 0.6 + sqrt(0.36 - 0.09) * 1.1.
        (cps_step(SIGMAS, 1, 1 / 3, 1), 0.811577, 0.3),
    ],
)
def test_a_noisy_step_has_the_density_that_is_worked_by_hand(step, mean, deviation):
    assert step.mean(X, V)[0].tolist() == pytest.approx([mean] * 2, abs=1e-6)
    assert step.deviation == pytest.approx(deviation)
    # One element lies on the mean, and one two deviations off: the squares average 2.
    target = torch.tensor([[mean, mean + 2 * deviation]])
    assert float(step.logprob(X, V, target)) == pytest.approx(-1 - math.log(deviation) - 0.918939, abs=1e-5)


def test_the_noise_of_a_step_has_the_deviation_that_its_logprob_assumes():
    _, painter = painter_of()
    for kind in ("sde", "cps"):
        replies = painter.draw(Job("red", 0, 4, range(1, 3), kind, 0.7), list(range(8)), 0, RECORDS)
        deviations = replies[0].records["step"].values[:, 4]
        expected = -0.5 - numpy.log(deviations) - 0.918939
        assert numpy.mean([reply.logprobs for reply in replies], 0) == pytest.approx(expected, abs=0.05)
        latents, targets = (replies[0].records[name].values for name in ("latent", "target"))
        assert (latents[1] == targets[0]).all()


def test_a_group_is_one_batch_with_one_encoding_and_a_pause_waits_for_it():
    batches, encoded = [], []

    class Watched(Sd3):
        def encode(self, pipeline, prompt, *rest):
            encoded.append(prompt)
            return super().encode(pipeline, prompt, *rest)

        def velocity(self, transformer, latents, *rest):
            batches.append(len(latents))
            return super().velocity(transformer, latents, *rest)

    mine = plugin_with(miles_diffusion_family=lambda: Provider("watched", Watched, default=True))
    context = context_of({"diffusion.guidance_scale": 1}, plugins=[mine])
    assert isinstance(context.built("model")[0].family, Family)

    async def main():
        (engine,) = context.built("engine")
        await engine.start()
        jobs = [Job(prompt, group, 2, range(1), "cps", 0.5) for group, prompt in enumerate(["red", "green", "red"])]
        asked = [asyncio.ensure_future(engine.generate(ImageRequest(job, seed))) for seed in range(5) for job in jobs]
        await asked[0]
        await engine.pause()
        await asyncio.sleep(0)
        before = [own.done() for own in asked]
        await engine.resume(7)
        return before, await asyncio.gather(*asked)

    done, replies = asyncio.run(main())
    assert (batches, encoded) == ([5] * 6, ["red", "green"])
    assert [reply.versions for reply in replies] == [[0 if own else 7] for own in done]
    assert (done[0], done[2]) == (True, False)
