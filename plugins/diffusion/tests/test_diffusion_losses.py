"""The advantage and the losses, against values that are worked by hand, and the contracts of the plugin's providers."""

import math

import pytest
import torch
from miles_plugin_diffusion.positions import cps_step, regression_step, sde_step
from tiny_pipelines import context_of, small_run

from miles_core import Record, testing

# They undo what the kit's tiny run sets for a language model.
FOR_IMAGES = {"rollout.temperature": 1.0, "rollout.max_response_len": 1024, "rollout.stop_token_ids": []}


def position(step, velocity, advantage=0.0, **records):
    sequence = testing.make_sequence([0.0], advantages=advantage)
    rows = {name: [Record(0, torch.tensor([own]).numpy())] for name, own in (records | {"step": step}).items()}
    return sequence.replace(prompt_ids=[], records=rows, velocity=torch.tensor([velocity], requires_grad=True))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        # The groups' deviations are sqrt(2) and sqrt(8), and the step's is sqrt(35 / 3), about a mean of 4.5.
        ({}, [-0.70706, 0.70706, -0.70708, 0.70708]),
        ({"flow_grpo.global_std": True}, [-0.29276, 0.29276, -0.58552, 0.58552]),
        ({"flow_grpo.global_mean": True, "flow_grpo.clip": 2}, [-2, -1.06059, 0.17677, 1.59093]),
    ],
)
def test_the_advantage(changes, expected):
    step = [testing.make_sequence([0.0], reward=r, group=i // 2, index=i) for i, r in enumerate([1.0, 3.0, 5.0, 9.0])]
    assert context_of(changes).built("advantage")[0](step) == pytest.approx(expected, abs=1e-5)


def test_flow_grpo_clips_at_a_ten_thousandth():
    (loss,) = context_of().built("objective")
    for advantage, expected in ((2.0, -2 * 1.0001), (-2.0, 2 * math.exp(0.001))):
        sequence = testing.make_sequence([-0.999], old_logprobs=-1.0, advantages=advantage)
        assert loss(sequence).loss.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("advantage", "goodness"), [(2.5, 0.75), (-9.0, 0.0)])
def test_the_nft_loss(advantage, goodness):
    # The two policies are (1.5, -1) and (0.5, 1), which miss the image by (0.25, 1.5) and (0.75, 0.5).
    sequence = position(
        regression_step(0.5, 1.0), [2.0, -2.0], advantage, sampled_velocity=[1.0, 0.0], target=[2.0, 2.0]
    )
    result = context_of({"loss.objective": "nft", "nft.beta": 0.5}).built("objective")[0](sequence)
    assert result.loss.item() == pytest.approx(10 * (goodness * 1.15625 / 0.875 + (1 - goodness) * 0.40625 / 0.625))
    # The divisors are constants: each element's slope is 10 * 0.25 * miss / divisor.
    slope = [2.5 * (-goodness * a / 0.875 + (1 - goodness) * b / 0.625) for a, b in ((0.25, 0.75), (1.5, 0.5))]
    assert torch.autograd.grad(result.loss, sequence.velocity)[0][0].tolist() == pytest.approx(slope)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        # Velocities that differ by 2 move these means by 2 * 0.225 and by 2 * (0.32 - 0.2 * sqrt(0.27)).
        (sde_step([1.0, 0.8, 0.6], 1, 0.5, 1.0), 0.45**2 / 2),
        (cps_step([1.0, 0.8, 0.6], 1, 1 / 3, 1.0), 0.432154**2 / (2 * 0.09)),
        (regression_step(0.8, 1.0), 4.0),
    ],
)
def test_the_divergence_from_the_reference(step, expected):
    sequence = position(step, [3.0, -1.0]).replace(ref_velocity=torch.ones(1, 2))
    result = context_of({"diffusion_kl.beta": 0.04}).built("loss_term")[0](sequence)
    assert (result.metrics["kl_loss"].item(), result.loss.item()) == pytest.approx(
        (expected, 0.04 * expected), rel=1e-5
    )


class WithImages:
    plugins, changes = ("diffusion",), {}

    @property
    def settings(self):
        return small_run() | FOR_IMAGES | self.changes


class WithVelocities(WithImages):
    def completed(self, sequence):
        """A higher log-prob is a velocity nearer to the true one."""
        count, first = len(sequence.mask), len(sequence.prompt_ids)
        rows = {"step": regression_step(0.7, 1.0), "target": [1.0, 2.0], "sampled_velocity": [-0.5, 0.1]}
        records = {name: [Record(first, torch.tensor([row] * count).numpy())] for name, row in rows.items()}
        velocity = torch.tensor([1.0, 2.0]) + sequence.logprobs[:, None]
        return sequence.replace(records=records, velocity=velocity, ref_velocity=torch.zeros(count, 2))


class TestTheModel(WithImages, testing.ModelContract):
    pass


@pytest.mark.integration
class TestTheAdvantage(WithImages, testing.AdvantageContract):
    pass


@pytest.mark.integration
class TestTheNftLoss(WithVelocities, testing.ObjectiveContract):
    changes = {"loss.objective": "nft"}  # noqa: RUF012


@pytest.mark.integration
class TestTheKlTerm(WithVelocities, testing.LossTermContract):
    changes = {"diffusion_kl.beta": 0.1}  # noqa: RUF012


class TestTheGallery(WithImages, testing.ObserverContract):
    pass


@pytest.mark.integration
class TestFlowGrpo(testing.OtherModelContract):
    plugins = ("diffusion",)
    settings = property(lambda self: small_run() | {"diffusion_kl.beta": 0.1})


@pytest.mark.integration
class TestNftOnPromptsOfUnequalLengths(testing.OtherModelContract):
    plugins = ("diffusion",)
    changes = {"loss.objective": "nft", "ema.enabled": False, "lora.rank": 2}  # noqa: RUF012
    settings = property(lambda self: small_run("qwen_image") | self.changes)
