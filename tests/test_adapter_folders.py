"""An adapter in place of a model, or beside one, against plain peft."""

import json
import shutil

import peft
import pytest
import torch
from gradients import ALL_TERMS, assert_same_steps, awkward_groups, make_adapter, trained, weights_in
from miles_bundled_torch.preparing import as_critic
from runs import first_logprob_as_reward, plugin, write_rows
from tiny_models import make_model

import miles_core
from miles_core import InputError
from miles_core.driver.context import Context
from miles_core.testing.tiny import load_plain, make_tokenizer, plain_logprobs

TOKENS = [1, 9, 8], [40, 41, 42]
ONE_STEP = {"train.steps": 1}


def edit(adapter, **fields):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def assert_first_sampled_from(run, expected):
    for sample in run.samples[:3]:
        plain = plain_logprobs(expected, sample["prompt_ids"], sample["response_ids"], 0.8)
        assert sample["logprobs"] == pytest.approx(plain.tolist(), abs=1e-4)


def assert_same_model(found, expected):
    torch.testing.assert_close(plain_logprobs(found, *TOKENS), plain_logprobs(expected, *TOKENS), rtol=0, atol=1e-4)


def recording(*inputs):
    def advantage(sequences):
        seen.extend(sequences)
        return [sequence.reward for sequence in sequences]

    seen, advantage.inputs = [], inputs
    return seen, plugin("advantage", advantage)


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    "kind",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        {"target_modules": r".*\.1\.self_attn\.[qv]_proj", "init_lora_weights": "orthogonal"},
    ],
    ids=["rsLoRA with patterns", "a regular expression"],
)
def test_an_adapter_is_trained_on_and_is_the_reference(train, model, adapter, kind):
    start = make_adapter(model, adapter, **kind)
    seen, advantage = recording("ref_logprobs")
    run = train({"model.path": adapter}, advantage)
    assert_first_sampled_from(run, start)
    for s in (seen[0], seen[-1]):
        torch.testing.assert_close(s.ref_logprobs, plain_logprobs(start, s.prompt_ids, s.response_ids, 0.8))
    after = load_plain(run.folder / "hf")
    assert_same_model(after, peft.PeftModel.from_pretrained(load_plain(model), run.folder / "hf/adapter"))
    assert (plain_logprobs(after, *TOKENS) - plain_logprobs(start, *TOKENS)).abs().max() > 0.01


def test_it_resumes_and_its_exports_evaluate_alike(train, model, adapter, prompts):
    make_adapter(model, adapter)
    settings = first_logprob_as_reward(prompts) | {"model.path": adapter}
    unbroken, broken = train(settings), train(settings | ONE_STEP)
    miles_core.train(broken.folder, {"run.load": broken.folder, "run.save": broken.folder, "train.steps": 2})
    torch.testing.assert_close(broken.weights, unbroken.weights, rtol=0, atol=0)
    first, last = (point["eval/sums"] for point in unbroken.evals)
    assert abs(last - first) > 0.01
    for path, score in ((adapter, first), (unbroken.folder / "hf/adapter", last), (unbroken.folder / "hf", last)):
        assert miles_core.evaluate(unbroken.folder, {"model.path": path})["eval/sums"] == pytest.approx(score, abs=1e-5)


@pytest.mark.integration
@pytest.mark.xdist_group("fsdp")
def test_two_ranks_keep_the_same_reference(model, adapter):
    make_adapter(model, adapter)
    settings, steps = ALL_TERMS | {"model.path": adapter, "optim.eps": 1e-3}, [awkward_groups()] * 2
    spread = settings | {"train.backend": "fsdp", "train.ranks_per_node": 2}
    assert_same_steps(trained(["warm_ranks"], spread, steps), trained([], settings, steps), model, tolerance=2e-3)


def test_the_critic_starts_from_it_too(plan_of, model, adapter):
    start, critic = make_adapter(model, adapter).get_base_model(), load_plain(model)
    as_critic(plan_of({"model.path": adapter, "loss.advantage": "ppo"}).config, critic, critic.model)
    states = (module.eval().model(torch.tensor(TOKENS)).last_hidden_state for module in (critic, start))
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("files", ["tokenizer", "template", "tokenizer without a template"])
def test_its_tokenizer_and_template_count(plan_of, model, adapter, files):
    make_adapter(model, adapter)
    # Axolotl does so.
    shutil.copy(model / "config.json", adapter)
    if "tokenizer" in files:
        tokenizer = make_tokenizer()
        tokenizer.eos_token, tokenizer.chat_template = "<end>", None
        tokenizer.save_pretrained(adapter)
    if "without" not in files:
        (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    info = Context(plan_of({"model.path": adapter})).model
    expected = "<s>[user]x[assistant]" if "without" in files else "Q: x"
    assert info.render_chat([{"role": "user", "content": "x"}]) == expected
    assert info.eos_token_ids == ((2, 3) if "tokenizer" in files else (2,))


def test_a_token_that_it_added_serves_the_reference_and_stays_in_the_export(train, adapter, tmp_path):
    make_adapter(make_model(tmp_path / "base", vocab_size=300), adapter)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter)
    run = train(ONE_STEP | {"model.path": adapter, "ref.load": adapter}, recording("ref_logprobs")[1])
    assert "<new>" in (run.folder / "hf/adapter/tokenizer.json").read_text()


def test_megatron_does_not_evaluate_the_base_model_in_its_place(model, adapter, prompts):
    make_adapter(model, adapter)
    settings = {"model.path": adapter, "reward.type": "gsm8k", "eval_sets.paths": {"sums": str(prompts)}}
    with pytest.raises(InputError, match="cannot apply an adapter"):
        miles_core.evaluate(settings=settings, plugins=["megatron"])


def test_an_embedding_that_came_with_it_stays_with_it(train, model, adapter):
    start = make_adapter(model, adapter)
    start.get_input_embeddings().weight.data[40] += 1
    start.save_pretrained(adapter, save_embedding_layers=True)
    run = train(ONE_STEP | {"model.path": adapter})
    assert_first_sampled_from(run, start)
    exported = peft.PeftModel.from_pretrained(load_plain(model), run.folder / "hf/adapter")
    assert_same_model(exported, load_plain(run.folder / "hf"))


def test_the_reference_and_the_teacher_may_be_adapters_of_any_kind(train, model, tmp_path):
    kinds = {"ref": {"use_dora": True}, "teacher": {"modules_to_save": ["norm"], "r": 2}}
    expected = {role: make_adapter(model, tmp_path / role, **kind) for role, kind in kinds.items()}
    expected["teacher"].base_model.model.model.norm.modules_to_save.default.weight.data *= 1.5
    expected["teacher"].save_pretrained(tmp_path / "teacher")
    seen, advantage = recording("ref_logprobs", "teacher_logprobs")
    train(ONE_STEP | {f"{role}.load": tmp_path / role for role in kinds}, advantage)
    for role, adapted in expected.items():
        plain = plain_logprobs(adapted, seen[0].prompt_ids, seen[0].response_ids, 0.8)
        torch.testing.assert_close(getattr(seen[0], f"{role}_logprobs"), plain, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "fields", "changes", "message"),
    [
        ({"use_dora": True}, {}, {}, "Only plain LoRA.*Merge the adapter"),
        ({"modules_to_save": ["norm"]}, {}, {}, "Only plain LoRA.*modules_to_save"),
        ({"layer_replication": [[0, 2], [1, 2]]}, {}, {}, "adds layers"),
        ({}, {"task_type": "SEQ_CLS"}, {}, "for the task SEQ_CLS"),
        ({}, {"peft_type": "IA3"}, {}, "not LoRA, but IA3"),
        ({}, {"r": None}, {}, "Cannot read .*adapter_config.json"),
        ({}, {"base_model_name_or_path": "/scratch/base"}, {}, "'/scratch/base', which is not here.*--lora-rank 4"),
        ({}, {"base_model_name_or_path": "owner/base", "revision": "v2"}, {}, "revision v2 of owner/base"),
        ({}, {}, {"lora.rank": 0}, "adapter of rank 4 and alpha 8, but lora.rank is 0"),
        ({}, {}, {"lora.adapter_path": "other"}, "names a second one"),
        ({}, {}, {"loss.advantage": "ppo", "critic.load": "adapter"}, "where a whole model is needed"),
    ],
)
def test_what_cannot_be_trained_on_is_named(train, model, adapter, kind, fields, changes, message):
    make_adapter(model, adapter, **kind)
    edit(adapter, **fields)
    with pytest.raises(InputError, match=message):
        train({"model.path": adapter} | changes)


class TestBesideAModel:
    @pytest.fixture
    def both(self, model, tmp_path):
        return shutil.copytree(model, tmp_path / "both")

    @pytest.mark.parametrize("state", ["its base", "a copy of its base", "merged"])
    def test_the_adapter_counts_once_and_the_export_is_whole(self, train, model, both, tmp_path, state):
        start = make_adapter(both if state == "its base" else model, both).merge_and_unload()
        if state == "merged":
            start.save_pretrained(both)
        rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "label": "b"}] * 2)
        sampling = dict.fromkeys(["reward.type", "rollout.n_samples", "rollout.temperature", "rollout.stop_token_ids"])
        tuning = {"model.path": both, "data.path": rows, "loss.objective": "sft_loss", "optim.lr": 1e-9}
        run = train(ONE_STEP | sampling | tuning)
        assert run.weights.keys() == weights_in(model).keys()
        assert_same_model(load_plain(run.folder / "hf"), start)

    @pytest.mark.filterwarnings("ignore:fan_in_fan_out")
    def test_a_merge_is_seen_in_bfloat16_and_in_transposed_layers(self, plan_of, tmp_path):
        base = make_model(tmp_path / "base", "gpt2")
        make_adapter(base, both := tmp_path / "both", lora_alpha=1).merge_and_unload().bfloat16().save_pretrained(both)
        assert plan_of({"model.path": both}).config.lora.adapter_path is None
        load_plain(base).bfloat16().save_pretrained(both)
        assert plan_of({"model.path": both}).config.lora.adapter_path == str(both)

    @pytest.mark.parametrize("base", ["missing", "other"])
    def test_it_is_refused_if_it_may_be_merged_and_the_advice_works(self, train, model, both, tmp_path, base):
        start = make_adapter(model, both)
        make_model(tmp_path / "other", seed=1)
        edit(both, base_model_name_or_path=str(tmp_path / base))
        with pytest.raises(InputError, match="may be merged already"):
            train({"model.path": both})
        advice = {"lora.adapter_path": both, "lora.rank": 4, "lora.alpha": 8, "lora.adapter_is_model": True}
        assert_first_sampled_from(train(ONE_STEP | advice | {"model.path": both}), start)

    def test_a_run_on_merged_weights_resumes_without_the_base_model(self, train, model, both, tmp_path):
        base = shutil.copytree(model, tmp_path / "base")
        make_adapter(base, both).merge_and_unload().save_pretrained(both)
        run = train(ONE_STEP | {"model.path": both})
        shutil.rmtree(base)
        assert miles_core.train(run.folder, {"run.load": run.folder, "train.steps": 2}).step == 2

    def test_a_critic_or_a_reward_model_that_would_be_misread_is_refused(self, plan_of, model, both):
        adapted = make_adapter(model, both)
        with pytest.raises(InputError, match=r"--critic-load .* would not be applied"):
            plan_of({"loss.advantage": "ppo", "critic.load": both})
        adapted.merge_and_unload().save_pretrained(both)
        with pytest.raises(InputError, match=r"--reward-model .* would be applied again"):
            plan_of({"reward.type": None, "reward_model.path": both})
