"""Each current model family on the fast path, against plain transformers."""

import json
import random

import pytest
import torch
from families import FAMILIES, LATER, load_family, some_for_ci, some_for_make_test
from gradients import ALL_TERMS, BARE_GRADIENT, TEMPERATURE, assert_same_steps, one_short_group, trained, weights_in
from runs import episode_of, plugin, segment_of, write_rows

from miles_core import Group
from miles_core.testing.tiny import plain_logprobs

EACH = some_for_make_test(FAMILIES | LATER, "gpt_oss", "qwen3_5_vl")
GAP = "train/train_rollout_logprob_max_diff"


def long_groups():
    """Prompts and replies are longer than the windows of 16, and than the chunks of 32 and 64 of recurrent layers."""
    chance, groups = random.Random(0), []
    for id, length in enumerate((70, 3)):
        prompt, start = chance.choices(range(3, 250), k=length), chance.choices(range(3, 250), k=20)
        replies = [start, start + chance.choices(range(3, 250), k=50), [7], chance.choices(range(3, 250), k=9)]
        episodes = [
            episode_of(reward=chance.random(), group=id, index=index, segments=[segment_of(prompt, reply)])
            for index, reply in enumerate(replies)
        ]
        groups.append(Group(id, episodes[0].prompt, episodes))
    return groups


async def two_turns(episode, policy):
    await policy.generate(episode, max_tokens=3 + 2 * episode.index)
    policy.observe(episode, [40] * (1 + 7 * episode.index))
    await policy.generate(episode)


@pytest.mark.parametrize("name", EACH)
def test_a_run_samples_as_transformers_does_and_exports_what_went_in(train, family_of, name, device, logs, tmp_path):
    folder, plain = family_of(name), load_family(family_of(name))
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "A prompt beyond a window."}, {"prompt": "Hi"}])
    settings = {"model.path": folder, "model.device": device, "model.dtype": "float32", "data.path": rows}
    settings |= {"optim.lr": 0, "train.steps": 1, "weights.check_equal": True, "rollout.stop_token_ids": None}
    run = train(settings | {"rollout.max_response_len": 20}, plugin("episode", two_turns))
    assert not [line for line in logs if "slower path" in line]
    assert run.steps[0][GAP] < 2e-4
    for sample in run.samples:
        expected = plain_logprobs(plain, sample["prompt_ids"], sample["response_ids"], TEMPERATURE)
        assert (torch.tensor(sample["logprobs"]) - expected)[torch.tensor(sample["loss_mask"]) > 0].abs().max() < 2e-4
    torch.testing.assert_close(run.weights, weights_in(folder), rtol=0, atol=0)
    assert len({json.dumps(json.loads((own / "config.json").read_text())) for own in (run.folder / "hf", folder)}) == 1


@pytest.mark.parametrize("name", EACH)
def test_the_gradient_is_transformers(family_of, name, tmp_path):
    plain, groups = load_family(family_of(name)), long_groups()
    found = trained([], BARE_GRADIENT | {"model.path": family_of(name)}, [groups])
    for group in groups:
        rewards = torch.tensor(group.rewards)
        for episode, advantage in zip(group.episodes, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            (segment,) = episode.segments
            logprobs = plain_logprobs(plain, segment.prompt_ids, segment.response_ids, TEMPERATURE)
            (-advantage * logprobs.mean() / 8).backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    plain.save_pretrained(tmp_path / "stepped")
    start = weights_in(family_of(name))
    for key, expected in weights_in(tmp_path / "stepped").items():
        allowed = 1e-3 * (expected - start[key]).abs().max() + 2**-21 * expected.abs().max()
        assert (found.exported[key] - expected).abs().max() <= allowed, key
    assert found.metrics[0]["train/grad_norm"] > 0.1


@pytest.mark.parametrize("name", EACH)
def test_lora_needs_only_a_rank_and_its_adapter_fits_the_original_class(train, family_of, name):
    import peft

    run = train({"model.path": family_of(name), "lora.rank": 4, "weights.check_equal": True})
    assert max(run.column(GAP)) < 2e-4
    tokens, base = torch.arange(5, 45)[None], load_family(family_of(name))
    before, merged = base(tokens).logits, load_family(run.folder / "hf")(tokens).logits
    adapted = peft.PeftModel.from_pretrained(base, run.folder / "hf/adapter")
    torch.testing.assert_close(adapted(input_ids=tokens).logits, merged, rtol=0, atol=1e-3)
    assert (merged - before).abs().max() > 0.01


@pytest.mark.integration
@pytest.mark.xdist_group("fsdp")
@pytest.mark.parametrize("name", some_for_ci(FAMILIES))
def test_with_a_reference_and_a_critic_two_ranks_equal_one_and_resume_exactly(family_of, name, tmp_path):
    settings = ALL_TERMS | {"model.path": family_of(name), "loss.advantage": "ppo", "optim.eps": 1e-2, "optim.lr": 1e-3}
    spread, steps = settings | {"train.backend": "fsdp", "train.ranks_per_node": 2}, [long_groups(), one_short_group()]
    unbroken = trained(["warm_ranks"], spread, steps)
    assert_same_steps(unbroken, trained([], settings, steps), family_of(name), tolerance=5e-3)
    trained(["warm_ranks"], spread, steps[:1], save=tmp_path / "saved")
    del unbroken.metrics[0]
    resumed = trained(["warm_ranks"], spread, steps[1:], load=tmp_path / "saved")
    assert_same_steps(resumed, unbroken, family_of(name), tolerance=0)


@pytest.mark.integration
@pytest.mark.parametrize("name", some_for_ci(FAMILIES))
def test_in_bfloat16_it_stays_on_the_fast_path_and_resumes_exactly(train, family_of, name, logs):
    settings = {"model.path": family_of(name), "model.dtype": "bfloat16", "optim.lr": 1e-3, "weights.check_equal": True}
    unbroken = train(settings)
    train(settings | {"run.load": train(settings | {"train.steps": 1}).folder}).assert_same_as(unbroken)
    assert not [line for line in logs if "slower path" in line]
    assert max(unbroken.column(GAP)) < 0.25
