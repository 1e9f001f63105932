"""Two prompts with equal ids and different attachments share nothing, and an attachment's bytes are stored once."""

import dataclasses
import gc
import operator
import pickle
import random
import shutil
import tempfile

import pytest
import torch
from gradients import BARE_GRADIENT, TEMPERATURE
from runs import contents, plugin, plugin_with, write_rows
from safetensors.torch import load_file, save

from miles_core import Attachment, InputError, Prompt, Provider, prefix_key
from miles_core.driver.context import Context
from miles_core.testing import RendererContract, ScriptedEngine, ScriptedPolicy, make_episode
from miles_core.testing.tiny import load_plain

SHARDED = {"train.backend": "fsdp", "train.ranks_per_node": 2, "local.own_process": False}


@pytest.fixture
def soft(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"See {{{row}}} here."}], "label": 0} for row in range(8)]
    return {"plugins": ["soft_prompts"], "data.path": write_rows(tmp_path / "soft.jsonl", rows)}


def plain_logprobs(model, sample, folder):
    token_ids = torch.tensor(sample["prompt_ids"] + sample["response_ids"])
    embedded = model.get_input_embeddings()(token_ids).clone()
    for own in sample["attachments"]:
        embedded[own["start"] : own["stop"]] = load_file(folder / "blobs" / own["digest"])["embedding"]
    logprobs = (model(inputs_embeds=embedded[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)
    return logprobs.gather(1, token_ids[1:, None])[len(sample["prompt_ids"]) - 1 :, 0]


@pytest.mark.xdist_group("fsdp")
@pytest.mark.parametrize(
    ("architecture", "changes", "plugins"),
    [
        ("llama", {}, []),
        ("gpt2", {}, []),
        ("sliding", {}, []),
        ("llama", {}, ["true_on_policy"]),
        ("llama", SHARDED, ["warm_ranks"]),
        pytest.param("llama", {"engine.own_process": True}, [], marks=pytest.mark.integration),
    ],
)
def test_logprobs_and_gradient_are_those_of_each_sequence_alone(train, model_of, soft, architecture, changes, plugins):
    reinforce = {"grpo.normalize": False, "model.path": model_of(architecture), "train.steps": 1}
    run = train(soft | BARE_GRADIENT | reinforce | changes, *plugins)
    assert len({tuple(sample["prompt_ids"]) for sample in run.samples}) == 1
    assert len({tuple(own["digest"] for own in sample["attachments"]) for sample in run.samples}) == 4
    model, losses = load_plain(model_of(architecture)), []
    for sample in run.samples:
        mask = torch.tensor(sample["loss_mask"]) > 0
        expected = plain_logprobs(model, sample, run.folder)[mask]
        torch.testing.assert_close(torch.tensor(sample["logprobs"])[mask], expected.detach(), atol=1e-4, rtol=0)
        losses.append(-sample["reward"] * expected.mean())
    torch.stack(losses).mean().backward()
    for name, trained in load_plain(run.folder / "hf").named_parameters():
        before = model.get_parameter(name)
        torch.testing.assert_close(before - trained, before.grad, atol=1e-4, rtol=1e-3)


def test_the_bytes_are_stored_once_and_go_with_a_copied_run(train, soft):
    pending = soft | {"sync.over_sampling": 3, "train.steps": 3}
    unbroken, broken = train(pending), train(pending | {"train.steps": 1})
    (blob, *_) = stored = sorted((broken.folder / "blobs").iterdir())
    assert [name for name, content in contents(broken.folder).items() if blob.read_bytes()[-64:] in content] == [
        f"blobs/{blob.name}"
    ]
    resumed = train(pending | {"run.load": broken.folder})
    resumed.assert_same_as(unbroken)
    assert {path.name for path in stored} <= {path.name for path in (resumed.folder / "blobs").iterdir()}


def test_a_dump_is_replayed_without_the_run_that_wrote_it(train, soft):
    first = train(soft | {"dump.path": "dumps/{rollout_id}.jsonl"})
    weights = first.weights
    shutil.rmtree(first.folder / "blobs")
    replay = soft | {"debug.load_rollout_data": "dumps/{rollout_id}.jsonl"}
    torch.testing.assert_close(train(replay).weights, weights, rtol=0, atol=0)
    shutil.rmtree("dumps/blobs")
    with pytest.raises(InputError, match=r"needs the attachment .*dumps/blobs/"):
        train(replay)


def test_an_engine_that_would_pass_over_them_is_refused(train, soft):
    with pytest.raises(InputError, match=r"engine 'mine'.* cannot read attachments of the kind 'embedding'"):
        train(soft, plugin("engine", ScriptedEngine()))


def test_fine_tuning_keeps_them(train, soft):
    tuning = {"loss.objective": "sft_loss", "rollout.n_samples": 1, "rollout.temperature": 1, "train.steps": 1}
    run = train(soft | tuning | {"rollout.schedule": "demonstrations"})
    assert len({tuple(own["digest"] for own in sample["attachments"]) for sample in run.samples}) == 2


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"a picture", "is not safetensors"), (save({"embedding": torch.ones(2, 5)}), r"has the shape \(2, 5\)")],
    ids=["other bytes", "other width"],
)
def test_a_blob_that_does_not_fit_is_named(train, content, problem):
    class Source:
        def __init__(self, settings, context):
            self.digest = context.blobs.put(content)

        def draw(self):
            return Prompt(0, "x", [1, 5, 5, 6], attachments=(Attachment("embedding", self.digest, 1, 3),))

    source = plugin_with(miles_rollout=lambda: Provider("mine", Source, slot="source", default=True))
    with pytest.raises(InputError, match=problem):
        train({"data.path": None}, source)


def test_the_store_names_a_blob_that_is_missing_or_damaged_and_reads_nothing_else(plan_of, tmp_path):
    blobs = Context(plan_of(), folder=tmp_path).blobs
    digest = blobs.put(b"content")
    assert pickle.loads(pickle.dumps(blobs)).get(digest) == b"content"
    (tmp_path / "blobs" / digest).write_bytes(b"changed")
    for wanted, problem in {digest: "damaged", "0" * 64: "Cannot read", "../config.yaml": "did not give"}.items():
        with pytest.raises(InputError, match=problem):
            blobs.get(wanted)


def test_a_store_outside_a_run_folder_goes_with_its_context(plan_of, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    context = Context(plan_of())
    context.blobs.put(b"content")
    assert len(list(tmp_path.glob("miles-blobs-*/*"))) == 1
    del context
    gc.collect()
    assert not list(tmp_path.glob("miles-blobs-*"))


def test_keys_are_equal_exactly_where_the_model_reads_the_same():
    chance = random.Random(0)

    def sequence():
        token_ids, start = [chance.randrange(2) for _ in range(4)], chance.randrange(3)
        attachment = Attachment(chance.choice("ab"), chance.choice("xy"), start, start + 2)
        read = [
            (token, *((attachment.kind, attachment.digest, at - start) if 0 <= at - start < 2 else ()))
            for at, token in enumerate(token_ids)
        ]
        return pickle.loads(pickle.dumps(prefix_key(token_ids, [attachment]))), read

    for _ in range(500):
        (keys, read), (other_keys, other_read) = sequence(), sequence()
        assert list(map(operator.eq, keys, other_keys)) == list(map(operator.eq, read, other_read))


@pytest.mark.parametrize("spans", [[(1, 1)], [(2, 5)], [(0, 2), (1, 3)]])
def test_a_span_that_is_empty_too_long_or_shared_is_refused(spans):
    with pytest.raises(ValueError, match="is empty, overlaps another, or ends after"):
        prefix_key([1, 2, 3, 4], [Attachment("image", "x", *span) for span in spans])


def test_an_observation_that_is_cut_off_keeps_only_whole_attachments():
    policy, episode = ScriptedPolicy(), make_episode("4")
    (segment,), kept, lost = episode.segments, Attachment("image", "x", 0, 2), Attachment("image", "y", 2, 4)
    policy.model.context_length = (start := segment.length) + 3
    policy.observe(episode, [9, 9, 9, 9], [kept, lost])
    assert segment.attachments == [dataclasses.replace(kept, start=start, stop=start + 2)]


class TestTheRenderer(RendererContract):
    plugins = ("soft_prompts",)
    messages = ({"role": "user", "content": "Compare {1} and {2}."},)
