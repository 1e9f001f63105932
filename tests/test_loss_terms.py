"""The KL and entropy terms go with any objective."""

import pytest
import torch
from gradients import ALL_TERMS, BARE_GRADIENT, assert_same_steps, awkward_groups, trained
from runs import plugin

from miles_core import InputError, PluginError, TokenLoss
from miles_core.driver.context import Context
from miles_core.testing import make_sequence
from miles_core.training.loss import ReducedObjective, StepLoss

FUNCTIONS = """
def reinforce(args, sequence):
    return -sequence.advantages * sequence.logprobs
reinforce.vanishes_with_advantages = True

def with_its_own_kl(args, sequence):
    divergence = (sequence.logprobs - sequence.ref_logprobs) ** 2 / 2
    return reinforce(args, sequence) + args.kl_loss_coef * divergence
with_its_own_kl.inputs, with_its_own_kl.own_terms = ["ref_logprobs"], ["kl"]
"""


@pytest.fixture(autouse=True)
def functions(tmp_path):
    (tmp_path / "losses.py").write_text(FUNCTIONS)


@pytest.fixture
def parts_of(plan_of):
    return lambda *arguments: Context(plan_of(*arguments)).parts


def objective(function=lambda sequence: TokenLoss(-sequence.advantages * sequence.logprobs), **attributes):
    def mine(sequence):
        return function(sequence)

    vars(mine).update(attributes)
    return plugin("objective", mine)


def sequence():
    return make_sequence([-1.0, -2.0], advantages=[3, -1], ref_logprobs=[-1.5, -1.0], entropy=[0.4, 2.0])


@pytest.mark.parametrize(
    ("changes", "plugins"),
    [({}, [objective()]), ({"custom_loss.path": "losses.reinforce"}, [])],
    ids=["plugin", "function"],
)
def test_the_terms_are_added_by_hand(parts_of, changes, plugins):
    loss, metrics = ReducedObjective.of(parts_of(ALL_TERMS | changes, *plugins))(own := sequence())
    loss.backward()
    expected = {"loss": 1 + 0.1 * 0.625 - 0.05 * 2.4, "kl_loss": 0.625, "entropy_loss": 2.4}
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(expected)
    assert own.logprobs.grad.tolist() == pytest.approx([-3 + 0.05, 1 - 0.1])
    assert own.entropy.grad.tolist() == pytest.approx([-0.05, -0.05])


@pytest.mark.parametrize("function", ["reinforce", "with_its_own_kl"])
def test_a_custom_loss_has_the_gradient_of_the_bundled_one(model, model_of, function):
    settings = BARE_GRADIENT | ALL_TERMS | {"model.path": model, "ref.load": model_of("qwen3")}
    found = trained([], settings | {"custom_loss.path": f"losses.{function}"}, [awkward_groups()])
    expected = trained([], settings, [awkward_groups()])
    shared = ["train/grad_norm", "train/entropy_loss", *["train/kl_loss"] * (function == "reinforce")]
    expected.metrics = [{name: expected.metrics[0][name] for name in shared}]
    assert_same_steps(found, expected, model)


def test_an_objective_may_read_the_reference_for_its_own_ends(parts_of):
    reading = objective(lambda own: TokenLoss(own.ref_logprobs * own.logprobs), inputs=["ref_logprobs"])
    loss, _ = ReducedObjective.of(parts_of({"kl.use_loss": True, "kl.loss_coef": 0.1}, reading))(sequence())
    assert loss.item() == pytest.approx(3.5 + 0.0625)


def test_an_objective_with_a_kl_loss_of_its_own_is_not_charged_twice_in_silence(parts_of):
    logging = objective(lambda own: TokenLoss(own.logprobs, {"kl_loss": own.logprobs}))
    with pytest.raises(PluginError, match=r"own_terms = \['kl'\]"):
        ReducedObjective.of(parts_of(ALL_TERMS, logging))(sequence())
    with pytest.raises(InputError, match="Did you mean entropy"):
        StepLoss(parts_of(ALL_TERMS, objective(own_terms=["entopy"])))


def test_a_divergence_that_is_only_measured_cannot_spoil_the_gradient(parts_of):
    own = make_sequence([-200.0], ref_logprobs=-1, advantages=2)
    loss, metrics = ReducedObjective.of(parts_of({"kl.use_loss": True, "kl.estimator": "k3"}, objective()))(own)
    assert (torch.autograd.grad(loss, own.logprobs)[0].item(), metrics["kl_loss"].item()) == (-2, torch.inf)


def test_skipping_needs_every_part_of_the_loss_to_vanish(parts_of):
    def damping(own):
        return TokenLoss(own.advantages.abs() * own.logprobs**2)

    def skips(changes, *plugins):
        return StepLoss(parts_of({"custom_loss.path": "losses.reinforce"} | changes, *plugins)).vanishes_with_advantages

    assert skips({})
    assert not any(map(skips, [{"kl.use_loss": True}, {"policy_loss.entropy_coef": 0.1}]))
    assert not skips({}, plugin("loss_term", damping))
    damping.vanishes_with_advantages = True
    assert skips({}, plugin("loss_term", damping))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"policy_loss.entropy_coef": 0.1, "policy_loss.eps_clip": 0.3}, "only read when --loss-type is policy_loss"),
        ({"kl.loss_coef": 0.1}, "only read with --use-kl-loss"),
        ({"kl.use_loss": True, "kl.coef": 0.1}, "has no effect with the advantage"),
    ],
)
def test_settings_that_a_custom_objective_leaves_idle_are_refused(plan_of, changes, problem):
    with pytest.raises(InputError, match=problem):
        plan_of(changes, objective())


def test_fine_tuning_can_be_held_near_the_reference(train):
    settings = {"loss.objective": "sft_loss", "rollout.temperature": 1, "rollout.n_samples": 1}
    first, second = train(settings | ALL_TERMS).steps
    assert first["train/kl_loss"] < 1e-8 < second["train/kl_loss"]
    terms = 0.1 * second["train/kl_loss"] - 0.05 * second["train/entropy_loss"]
    assert second["train/loss"] == pytest.approx(second["train/nll"] + terms)
