"""Short runs on random pipelines."""

import json
import math
import shutil
from pathlib import Path

import numpy
import PIL.Image
import pyarrow.parquet
import pytest
import torch
from miles_plugin_diffusion import gallery, generated_image
from miles_plugin_diffusion.fine_tuning import fitted
from miles_plugin_diffusion.output import Output
from runs import contents, plugin, write_rows
from safetensors.torch import load_file
from tiny_pipelines import FAMILIES, PROMPTS, context_of, load, pipeline_of, prompts_file, trained

from miles_core import EvalFinished, GroupsCollected, InputError, RunStarted, testing

GAP, PROBE = "train/train_rollout_logprob_max_diff", "weights/probe_logprob_max_diff"
NFT, LORA = {"loss.objective": "nft"}, {"lora.rank": 2, "lora.alpha": 6, "optim.lr": 1e-2}
SHARDED = {"train.ranks_per_node": 2}
integration = pytest.mark.integration


def evaluated():
    return {"eval_sets.paths": {"held": prompts_file()}}


def test_a_run_resumes_exactly_with_its_ema_and_its_images(miles):
    changes = NFT | LORA | evaluated() | {"ema.decay_ramp": 0.2, "diffusion_kl.beta": 0.1, "eval.interval": 1}
    unbroken = trained("unbroken", changes)
    trained("broken", changes | {"train.steps": 1})
    shutil.copytree("unbroken/images/step-000002", "broken/images/step-000009")
    resumed = trained("broken", changes | {"run.load": "broken"})
    resumed.assert_same_as(unbroken)
    assert contents(resumed.folder / "images") == contents(unbroken.folder / "images")
    assert unbroken.steps[0][GAP] < 1e-5
    assert max(unbroken.column(PROBE)) < 1e-5
    assert unbroken.steps[1]["train/kl_loss"] > 0
    name = "transformer_blocks.0.attn.to_q.weight"
    assert not load("unbroken/hf/ema").transformer.get_parameter(name).equal(unbroken.weights[name])

    for step, entries in unbroken.gallery.items():
        assert [own["prompt"] for own in entries if own["set"] == "held"] == PROMPTS
        rewards = {sample["reward"] for sample in unbroken.samples if sample["step"] == step}
        assert {own["reward"] for own in entries if own["set"] is None} == rewards
        for own in entries:
            image = PIL.Image.open(unbroken.folder / f"images/step-{step:06d}" / own["file"])
            assert sum(image.tobytes()) / 1e4 == own["reward"]
    assert sorted(unbroken.gallery) == [0, 1, 2]
    assert miles("report", "unbroken").status == 0


@pytest.mark.parametrize("family", ["sd3", *(pytest.param(own, marks=integration) for own in FAMILIES[1:])])
def test_diffusers_loads_the_export_and_the_adapter(family):
    run = trained("run", LORA | {"sde.type": "sde"}, family)
    print(family, run.column(GAP))
    assert max(run.column(GAP)) < 1e-5
    adapted, merged = load(pipeline_of(family)), load("run/hf")
    start = {name: own.clone() for name, own in adapted.transformer.state_dict().items()}
    adapted.load_lora_weights("run/hf/adapter", weight_name="pytorch_lora_weights.safetensors")
    adapted.fuse_lora()
    adapted.unload_lora_weights()
    torch.testing.assert_close(adapted.transformer.state_dict(), merged.transformer.state_dict(), atol=1e-6, rtol=0)
    assert max((own - start[name]).abs().max() for name, own in run.weights.items()) > 1e-2
    assert merged("red", height=8, width=8, num_inference_steps=2).images[0].size == (8, 8)


@integration
def test_evaluations_have_fixed_latents_and_no_noise_and_groups_share_a_window():
    events, changes = [], {"optim.lr": 0, "diffusion.num_steps": 5, "sde.num_steps": 2, "sde.window_range": [1, 4]}
    changes |= {"diffusion.eval_num_steps": 2, "diffusion.guidance_scale": 1, "rollout.batch_size": 4}
    run = trained("run", changes | evaluated(), plugins=[plugin("observer", events.append)])
    first, last = ([own.episodes[0] for own in e.groups["held"]] for e in events if isinstance(e, EvalFinished))
    assert [generated_image(own).tobytes() for own in first] == [generated_image(own).tobytes() for own in last]
    start = torch.randn(1, 4, 8, 12, generator=torch.Generator().manual_seed(first[0].seed))
    arguments = {"num_inference_steps": 2, "guidance_scale": 1, "max_sequence_length": 4, "latents": start}
    (image,) = load(pipeline_of("sd3"))(PROMPTS[0], height=8, width=12, **arguments).images
    assert numpy.abs(numpy.asarray(image, int) - numpy.asarray(generated_image(first[0]), int)).max() <= 1

    sigmas = context_of(changes | evaluated()).built("model")[0].sigmas(5)
    windows = [
        {tuple(sigmas.index(own.records["step"][0].values[0, 0]) for own in e.segments) for e in group.episodes}
        for event in events
        if isinstance(event, GroupsCollected)
        for group in event.groups
    ]
    assert {len(own) for own in windows} == {1}
    assert set.union(*windows) == {(1, 2), (2, 3)}
    torch.testing.assert_close(run.weights, load(pipeline_of("sd3")).transformer.state_dict(), atol=0, rtol=0)


@integration
@pytest.mark.parametrize("mode", ["start", "lora_base", "ema", "ref"])
def test_the_reference(mode):
    changes = {
        "start": {},
        "lora_base": LORA | {"ref.mode": mode},
        "ema": {"ref.mode": mode, "ema.enabled": True, "ema.decay_ramp": 0.5},
        "ref": {"ref.load": str(pipeline_of("sd3", 1)), "ref.cpu_offload": True},
    }[mode]
    first, second = trained("run", changes | {"diffusion_kl.beta": 0.1, "train.updates_per_step": 1}).column(
        "train/kl_loss"
    )
    assert first > 1e-2 if mode == "ref" else first < 1e-9
    assert second > 1e-7


@integration
def test_two_ranks_train_as_one_does():
    # Three positions to an update, so that one rank has an idle pass.
    changes = {"rollout.batch_size": 1, "rollout.n_samples": 3, "sde.num_steps": 1, "train.micro_batch_size": 1}
    changes |= {"optim.optimizer": "sgd", "diffusion_kl.beta": 0.1, "train.recompute": "full", "optim.lr": 0.1}
    one, two = trained("one", changes), trained("two", changes | SHARDED)
    assert two.column("train/grad_norm") == pytest.approx(one.column("train/grad_norm"), rel=1e-3)
    torch.testing.assert_close(two.weights, one.weights, atol=1e-5, rtol=0)
    assert max(two.column(GAP)) < 1e-5


@pytest.mark.acceptance
@pytest.mark.parametrize(("family", "dtype"), [("qwen_image", "float32"), ("flux", "bfloat16")])
def test_two_ranks_resume_exactly(family, dtype):
    changes = SHARDED | NFT | LORA | {"ema.decay_ramp": 0.2, "diffusion_kl.beta": 0.1, "model.dtype": dtype}
    unbroken = trained("unbroken", changes, family)
    trained("broken", changes | {"train.steps": 1}, family)
    trained("broken", changes | {"run.load": "broken"}, family).assert_same_as(unbroken)
    assert max(unbroken.column(PROBE)) < (1e-5 if dtype == "float32" else 5e-3)


@integration
@pytest.mark.parametrize("changes", [{}, NFT | evaluated() | {"eval.mode": "snapshot"}], ids=["flow_grpo", "nft"])
def test_it_runs_fully_async(changes):
    run = trained("run", changes | {"train.steps": 4}, plugins=["fully_async"])
    assert max(run.column(PROBE)) < 1e-5
    assert run.steps[-1]["ledger/trained"] == 8
    assert all(0 <= sample["step"] - 1 - sample["versions"][0] <= 2 for sample in run.samples)
    assert len(run.evals) == (2 if changes else 0)


@integration
def test_a_stored_run_is_evaluated_exported_branched_and_replayed(miles):
    changes = LORA | evaluated() | {"run.save_interval": 1}
    run = trained("run", changes | {"dump.path": "dumps/{rollout_id}.jsonl"})
    assert json.loads(miles("eval", "--load", "run").out)["eval/held"] == run.evals[-1]["eval/held"]
    assert miles("export", "run", "--output", "narrow", "--dtype", "bfloat16").status == 0
    assert load("narrow").transformer.proj_out.weight.float().equal(run.weights["proj_out.weight"].bfloat16().float())
    assert miles("export", "run", "--output", "adapter", "--adapter-only").status == 0
    name = "pytorch_lora_weights.safetensors"
    torch.testing.assert_close(load_file(f"adapter/{name}"), load_file(f"run/hf/adapter/{name}"))
    assert trained("branch", changes | {"run.load": "run", "run.step": 1}).gallery == run.gallery
    replayed = trained("replayed", LORA | {"debug.load_rollout_data": "dumps/{rollout_id}.jsonl"})
    torch.testing.assert_close(replayed.weights, run.weights, atol=0, rtol=0)


@integration
def test_a_resume_refuses_another_text_encoder():
    shutil.copytree(pipeline_of("sd3"), "start")
    trained("run", changes := {"model.path": "start", "train.steps": 1})
    shutil.copytree(pipeline_of("sd3", 1) / "text_encoder", "start/text_encoder", dirs_exist_ok=True)
    with pytest.raises(InputError, match="is a different one, in text_encoder/model"):
        trained("run", changes | {"run.load": "run", "train.steps": 2})


@integration
@pytest.mark.parametrize("changes", [{}, LORA], ids=["all", "lora"])
def test_in_bfloat16_the_engine_gets_each_update(changes):
    run = trained("run", changes | {"model.dtype": "bfloat16", "weights.probe": True})
    assert max(run.column(PROBE)) < 0.02
    assert max(run.column(GAP)) < 0.02
    assert {own.dtype for own in run.weights.values()} == {torch.float32}


@pytest.mark.parametrize(
    "where", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("pretend", marks=pytest.mark.acceptance)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_everything_can_be_offloaded(request, where, family):
    gpu = request.getfixturevalue("pretend_gpu") if where == "pretend" else None
    changes = {"model.device": "cuda", "model.dtype": "float32", "diffusion_engine.offload_encoders": True}
    changes |= {"offload.train": True, "offload.rollout": True, "optim.cpu_offload": True, "diffusion_kl.beta": 0.1}
    changes |= {"ref.load": str(pipeline_of(family)), "ref.cpu_offload": True}
    assert max(trained("run", changes | LORA, family).column(GAP)) < 1e-3
    assert gpu is None or gpu.faults == []


def image_rows(folder):
    Path(folder, "pictures").mkdir(parents=True)
    for name, size in (("red", (30, 20)), ("blue", (5, 9))):
        PIL.Image.new("RGB", size, name).save(f"{folder}/pictures/{name}.png")
    return [{"prompt": name, "image": f"pictures/{name}.png"} for name in ("red", "blue")]


FINE_TUNING = {"loss.objective": "sft_loss", "reward.type": None, "rollout.n_samples": 4}


@integration
def test_fine_tuning_fits_the_images_of_a_file_or_of_parquet():
    rows = image_rows("data")
    changes = FINE_TUNING | {"train.steps": 10, "optim.lr": 3e-3, "reward.type": "compressibility"} | evaluated()
    run = trained("run", changes | {"data.path": str(write_rows(Path("data/rows.jsonl"), rows))})
    losses = [own - math.log(2 * math.pi) / 2 for own in run.column("train/nll")]
    assert losses[-1] < 0.8 * losses[0]
    assert run.evals[0]["eval/held"] != run.evals[1]["eval/held"]
    assert max(run.column(GAP)) < 1e-5

    stored = [row | {"image": {"bytes": Path("data", row["image"]).read_bytes(), "path": None}} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), "rows.parquet")
    again = trained("again", changes | {"data.path": "rows.parquet", "train.steps": 2})
    assert again.column("train/nll") == run.column("train/nll")[:2]


@pytest.mark.parametrize(
    ("image", "problem"),
    [("absent.png", "absent.png"), ("rows.jsonl", "not an image"), (7, "no path"), (None, "0 images")],
)
def test_a_row_without_an_image_is_refused_before_the_run(image, problem):
    rows = write_rows(Path("rows.jsonl"), [*image_rows("."), {"prompt": "green", "image": image}])
    with pytest.raises(InputError, match=f"line 3.*{problem}"):
        context_of(FINE_TUNING | {"data.path": str(rows)}).built("source")


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (PIL.Image.new("RGBA", (9, 9), (255, 0, 0, 0)), (255, 255, 255)),
        (PIL.Image.new("I;16", (9, 9), 257 * 100), (100, 100, 100)),
        (PIL.Image.new("RGB", (9, 9), "blue").convert("P"), (0, 0, 255)),
    ],
)
def test_an_image_of_any_mode_keeps_its_look(image, colour):
    image.save("image.png")
    assert fitted(Path("image.png").read_bytes(), 6, 4).getcolors() == [(24, colour)]


def test_the_gallery_thins_its_steps_out_evenly_and_keeps_evaluations_longest(monkeypatch):
    def kept(most_steps, changes=None):
        monkeypatch.setattr(gallery, "_MOST_STEPS", most_steps)
        observer = context_of(changes).parts.named("observer", "gallery").value
        observer(RunStarted(0, 40, Path()))
        for step in range(1, 41):
            observer(GroupsCollected(step, [group]))
            if step == 7:
                observer(EvalFinished(step, {}, {"held": [group]}))
        return sorted(int(own.name[5:]) for own in Path("images").iterdir())

    group = testing.make_group([1.0])
    group.episodes[0].metadata["output"] = Output(PIL.Image.new("RGB", (1024, 130), "red"))
    steps = kept(6)
    assert len(steps) == 6
    assert {1, 7, 40} < set(steps)
    assert max(numpy.diff(steps)) <= 16
    assert PIL.Image.open("images/step-000040/000.jpg").size == (512, 65)
    assert 40 in kept(100, {"gallery.max_mib": 0.01})
    assert sum(map(len, contents(Path("images")).values())) <= 0.01 * 2**20
