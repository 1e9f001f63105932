"""The critic, the reference, the teacher and the average."""

import json
import math

import pytest
import torch
from gradients import BARE_GRADIENT, ROLES, awkward_groups, make_adapter, trained, weights_in
from miles_bundled_roles.critic import value_loss
from miles_bundled_roles.ema import decay_after
from runs import first_logprob_as_reward, plugin
from tiny_models import make_model

import miles_core
from miles_core import InputError
from miles_core.config.models import EmaSettings
from miles_core.testing import make_sequence
from miles_core.testing.tiny import load_plain, plain_logprobs
from miles_core.types.sequences import sequences_of

EMA = {"ema.enabled": True, "ema.decay_init": 0.9, "ema.decay_flat_steps": 1, "ema.decay_ramp": 0.3}
PUBLISHED = EMA | {"ema.rollout_weights": "ema"}


class Recording:
    def __init__(self, *inputs):
        self.inputs, self.steps = inputs, []

    def advantages(self, sequences):
        self.steps.append(sequences)
        return [sequence.advantages for sequence in sequences]

    def assert_scored_by(self, name, model):
        for sequence in self.steps[-1]:
            expected = plain_logprobs(model, sequence.prompt_ids, sequence.response_ids, 0.8) * sequence.mask
            torch.testing.assert_close(getattr(sequence, name), expected, rtol=0, atol=1e-4)


def test_the_decay_is_flat_then_rises_from_zero():
    settings = EmaSettings(decay_init=0.9, decay_flat_steps=2, decay_ramp=0.2, decay_max=0.5)
    assert [decay_after(step, settings) for step in range(1, 7)] == pytest.approx([0.9, 0.9, 0.2, 0.4, 0.5, 0.5])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_engine_gets_the_average_of_the_actors(model, dtype):
    settings = PUBLISHED | {"model.path": model, "model.dtype": dtype, "train.updates_per_step": 2}
    average = weights_in(model)
    for count, decay in enumerate([0.9, 0.3, 0.5], 1):
        # It publishes once more than it trains, which must not advance the average.
        result = trained([], settings, [awkward_groups()] * count)
        average = {name: decay * average[name] + (1 - decay) * actor for name, actor in result.exported.items()}
        torch.testing.assert_close(result.published, {n: w.to(getattr(torch, dtype)) for n, w in average.items()})
    assert (result.published["model.norm.weight"] - result.exported["model.norm.weight"]).abs().max() > 5e-3


def test_a_real_engine_samples_from_the_average(train):
    first, run = train(PUBLISHED | {"train.steps": 2}), train(PUBLISHED | {"train.steps": 3})
    average, actor = load_plain(first.folder / "hf/ema"), load_plain(first.folder / "hf")
    for sample in (sample for sample in run.samples if sample["step"] == 3):
        tokens = sample["prompt_ids"], sample["response_ids"], 0.8
        assert sample["logprobs"] == pytest.approx(plain_logprobs(average, *tokens).tolist(), abs=1e-4)
        assert sample["logprobs"] != pytest.approx(plain_logprobs(actor, *tokens).tolist(), abs=1e-3)
    assert max(run.column("weights/probe_logprob_max_diff")) < 1e-4
    assert run.column("train/train_rollout_logprob_tokens")[1:] == [0, 0]
    assert min(run.column("train/tis_abs")[1:]) > 0.01


@pytest.mark.parametrize("mode", ["shared", "snapshot"])
def test_evaluations_and_weight_checks_see_the_average(train, prompts, mode):
    changes = PUBLISHED | first_logprob_as_reward(prompts) | {"eval.mode": mode, "weights.check_equal": True}
    run = train(changes)
    assert train(changes | {"train.steps": 3, "run.load": run.folder}).column("step") == [1, 2, 3]
    plain = {"ema.enabled": None, "ema.rollout_weights": None, "model.path": run.folder / "hf/ema"}
    for settings in ({"run.load": run.folder}, plain):
        found = miles_core.evaluate(run.folder / "config.yaml", settings)
        assert found["eval/sums"] == pytest.approx(run.evals[-1]["eval/sums"], abs=1e-4)


def test_the_average_as_the_reference(train):
    first, recording = train(EMA | {"ref.mode": "ema", "kl.use_loss": True}), Recording("ref_logprobs")
    # As in the first run, nothing is skipped, so that the two round alike.
    changes = {"ref.mode": "ema", "train.steps": 3, "train.skip_zero_advantages": False}
    run = train(EMA | changes, plugin("shaping", recording))
    recording.assert_scored_by("ref_logprobs", load_plain(first.folder / "hf/ema"))
    assert max(run.column("train/train_rollout_logprob_max_diff")) < 1e-4


@pytest.mark.parametrize("role", ["ref", "teacher"])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_a_frozen_role_is_its_own_model_with_its_adapter(train, tmp_path, role, architecture, device):
    base = make_model(tmp_path / "base", architecture, seed=3, hidden_size=16)
    adapted, files = make_adapter(base, tmp_path / "adapter"), weights_in(base)
    recording = Recording(f"{role}_logprobs")
    changes = {f"{role}.load": base, f"{role}.lora_adapter_path": tmp_path / "adapter", f"{role}.cpu_offload": True}
    changes |= {"offload.train": True, "model.device": device, "model.dtype": "float32"}
    train(changes, plugin("shaping", recording))
    recording.assert_scored_by(f"{role}_logprobs", adapted)
    torch.testing.assert_close(weights_in(base), files, rtol=0, atol=0)


def test_distillation_needs_no_reward_and_nears_the_teacher(train, tmp_path, logs):
    teacher = make_model(tmp_path / "teacher", seed=1)
    changes = {"opd.enabled": True, "teacher.load": teacher, "reward.type": None, "rollout.n_samples": 1}
    run = train(changes | {"rollout.batch_size": 16, "train.steps": 30})
    divergences = run.column("train/opd_reverse_kl")
    assert sum(divergences[-5:]) < 0.75 * sum(divergences[:5])
    assert not [line for line in logs if "reward" in line]


@pytest.mark.parametrize("fault", ["swapped", "absent"])
def test_a_teacher_needs_the_actors_tokenizer(train, tmp_path, fault):
    teacher = make_model(tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    for file in teacher.glob("tokenizer*") if fault == "absent" else ():
        file.unlink()
    with pytest.raises(InputError, match=r"--teacher-load .* (another tokenizer|no tokenizer files)"):
        train({"opd.enabled": True, "teacher.load": teacher})


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "sliding"])
def test_the_critic_is_trained_as_plain_torch_would(model_of, architecture):
    model, recording = model_of(architecture), Recording("values")
    settings = BARE_GRADIENT | {"model.path": model, "loss.advantage": "ppo", "critic.lr": 0.02, "train.max_tokens": 12}
    result = trained([plugin("shaping", recording)], settings | {"critic.only_steps": 3}, [awkward_groups()] * 3)
    torch.testing.assert_close(result.exported, weights_in(model), rtol=0, atol=0)

    body, head = load_plain(model).base_model, torch.nn.Linear(32, 1)
    torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.02)
    for seen, metrics in zip(recording.steps, result.metrics, strict=True):
        errors = {}
        for sequence, own in zip(sequences_of(awkward_groups()), seen, strict=True):
            states = body(torch.tensor([sequence.prompt_ids + sequence.response_ids])).last_hidden_state[0]
            values = head(states)[len(sequence.prompt_ids) - 1 : -1, 0][sequence.mask]
            torch.testing.assert_close(own.values[own.mask], values, rtol=0, atol=1e-5)
            errors.setdefault(sequence.episode, []).append((values - sequence.reward).square())
        loss = sum(torch.cat(own).sum() / max(1, len(torch.cat(own))) for own in errors.values()) / len(errors)
        assert metrics["train/value_loss"] == pytest.approx(loss.item(), rel=1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_the_actors_warm_up_begins_after_the_critics_own_steps(train):
    run = train({"loss.advantage": "ppo", "critic.only_steps": 2, "optim.warmup_iters": 2, "train.steps": 4})
    assert [step.get("train/lr") for step in run.steps] == [None, None, 0.005, 0.01]


@pytest.mark.integration
@pytest.mark.parametrize("roles", ROLES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_resume_is_exact(train, tmp_path, roles, dtype):
    changes = ROLES[roles](tmp_path) | {"model.dtype": dtype, "train.steps": 4, "train.updates_per_step": 2}
    stopped = train(changes | {"train.steps": 2})
    miles_core.train(stopped.folder / "config.yaml", {"run.load": stopped.folder, "train.steps": 4})
    stopped.assert_same_as(unbroken := train(changes))
    for file in unbroken.folder.glob("checkpoints/step-000004/**/*.safetensors"):
        assert file.read_bytes() == (stopped.folder / file.relative_to(unbroken.folder)).read_bytes()


def test_a_checkpoint_without_them_starts_the_average_and_the_critic_anew(train, logs):
    first = train()
    run = train(PUBLISHED | {"loss.advantage": "ppo", "run.load": first.folder, "train.steps": 3})
    assert len([line for line in logs if "has no EMA" in line or "has no critic" in line]) == 2
    assert run.steps[-1]["train/tis_abs"] < 1e-4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ema-rollout-policy ema", "now --rollout-weights"),
        ("--rollout-weights ema", "needs --use-ema"),
        ("--use-ema", "nothing reads the EMA"),
        ("--ema-decay-max 0.9", "only read when --use-ema"),
        ("--use-ema --rollout-weights ema --no-use-tis", "off-policy"),
        ("--use-ema --rollout-weights ema --plugin true_on_policy", "cannot be exactly on-policy"),
        ("--lora-rank 2 --plugin true_on_policy", "cannot be exactly on-policy"),
        ("--use-kl-loss --ref-mode ema", "needs --use-ema"),
        ("--use-kl-loss --ref-mode lora_base", "needs --lora-rank"),
        ("--use-kl-loss --ref-mode ref", "needs --ref-load"),
        ("--use-kl-loss --ref-mode none --ref-load x", "does not read it"),
        ("--lora-rank 2 --ref-mode lora_base", "nothing in this run reads a reference"),
        ("--use-kl-loss --ref-cpu-offload", "needs --ref-load"),
        ("--teacher-lora-adapter-path x", "needs --teacher-load"),
        ("--teacher-load x", "nothing in this run reads a teacher"),
        ("--use-opd", "Give --teacher-load"),
        ("--use-opd --teacher-load x reward.type=null", "needs a reward to score with"),
        ("--rollout-schedule demonstrations", "has no rewards"),
        ("--critic-lr 0.1", "no critic"),
        ("--lambd 0.9 --advantage-estimator reinforce_plus_plus", "only read when"),
        ("--target-modules q_proj", "only read when --lora-rank"),
        ("--kl-coef 0.1", "has no effect with the advantage grpo"),
        ("--advantage-estimator ppo --kl-coef 0.1 --use-kl-loss --kl-loss-coef 0.1", "twice"),
        ("--advantage-estimator gspo --ratio-level token", "gspo needs"),
        ("--use-rollout-logprobs --use-tis", "correct twice"),
        ("--use-tis --tis-mode truncate --tis-clip-low 0.5", "no lower bound"),
        ("--use-rejection", "needs --rejection-high"),
        ("--overlong-buffer-len 99", "from 1 to"),
        ("--loss-fixed-length 8 --calculate-per-token-loss", "Keep one"),
        ("--plugin megatron --lora-rank 2", "cannot serve --lora-rank"),
        ("--plugin megatron --advantage-estimator ppo", "cannot serve the critic"),
        ("--plugin megatron --use-kl-loss --ref-load x --ref-lora-adapter-path y", "cannot serve --ref-lora"),
    ],
)
def test_what_makes_no_sense_is_refused_before_a_model_loads(miles, flags, message):
    result = miles("train", "quickstart", *flags.split(), "--dry-run")
    assert (result.status, message in result.err) == (2, True), result.err


def test_the_value_loss_is_the_larger_of_the_two():
    new = torch.tensor([0.1, 0.9, -0.5, 1.5, math.pi], requires_grad=True)
    sequence = make_sequence([-1.0] * 5, mask=[1, 1, 1, 1, 0], values=0)
    loss, metrics = value_loss(0.2, sequence.replace(new_values=new, returns=torch.ones(5), share=0.25))
    loss.backward()
    assert loss.item() == pytest.approx((0.81 + 0.64 + 2.25 + 0.64) / 4)
    assert new.grad.tolist() == pytest.approx([-1.8 / 4, 0, -3 / 4, 0, 0])
    assert metrics["clipfrac"] == 0.5
