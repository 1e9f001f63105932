"""Fine-tuning on the rows' own replies."""

import pytest
import torch
from runs import write_rows
from tiny_models import make_model

from miles_core import InputError
from miles_core.testing.tiny import load_plain, make_tokenizer, plain_logprobs

SFT = {"loss.objective": "sft_loss", "rollout.n_samples": None, "rollout.temperature": None, "reward.type": None}
TURNS = "{% for m in messages %}[{{ m.role }}]CONTENT<end>\n{% endfor %}"
TURNS += "{% if add_generation_prompt %}[assistant]{% endif %}"
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "hm|Hello"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "so|Later"},
]


@pytest.fixture
def tune(train, tmp_path):
    def run(rows, changes=None, template=None):
        model = make_model(tmp_path / "model", generation={"eos_token_id": [2, 3]})
        if template:
            (model / "chat_template.jinja").write_text(template)
        files = {"data.path": write_rows(tmp_path / "rows.jsonl", rows), "model.path": model}
        return train(SFT | files | {"train.steps": None, "train.epochs": 1} | (changes or {}))

    return run


def marked(run):
    """Each segment's text, with its trained stretches in braces."""
    texts = []
    for sample in run.samples:
        tokens, mask = sample["prompt_ids"] + sample["response_ids"], [0] * len(sample["prompt_ids"])
        pairs = zip(map(make_tokenizer().decode, tokens), mask + sample["loss_mask"], strict=True)
        texts.append("".join(f"{{{text}}}" if trained else text for text, trained in pairs).replace("}{", ""))
    return texts


def test_only_the_assistants_turns_are_trained_with_their_ends(tune):
    unweighted = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]
    run = tune([{"messages": CHAT}, {"messages": unweighted}], template=TURNS.replace("CONTENT", "{{ m.content }}"))
    assert marked(run) == [
        "<s>[user]Hi<end>\n[assistant]{hm|Hello<end>}\n[user]Bye<end>\n[assistant]{so|Later<end>}",
        "<s>[user]Hi<end>\n[assistant]hm|Hello<end>\n[user]Bye<end>\n[assistant]{so|Later<end>}",
    ]


def test_a_template_that_drops_earlier_reasoning_gives_each_turn_its_own_context(tune):
    template = TURNS.replace("CONTENT", "{{ m.content if loop.last else m.content.split('|')[-1] }}")
    assert marked(tune([{"messages": CHAT}], template=template)) == [
        "<s>[user]Hi<end>\n[assistant]{hm|Hello<end>}",
        "<s>[user]Hi<end>\n[assistant]Hello<end>\n[user]Bye<end>\n[assistant]{so|Later<end>}",
    ]


@pytest.mark.parametrize(
    ("row", "changes", "expected"),
    [
        # Tokenised together, a and b would be one token.
        ({"prompt": "a", "completion": "bc"}, {}, "<s>a{bc</s>}"),
        ({"prompt": "1+1", "answer": 2}, {"data.apply_chat_template": True}, "<s>[user]1+1[assistant]{2</s>}"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:2]}, {}, "<s>[user]Hi[assistant]{hm|Hello</s>}"),
    ],
)
def test_a_reply_may_have_a_column_of_its_own(tune, row, changes, expected):
    assert marked(tune([row], changes)) == [expected]


def test_the_loss_is_the_cross_entropy_and_falls_until_the_model_says_the_replies(tune, tmp_path):
    rows = [{"prompt": f"{n}?", "label": f"It is {n * 111}"} for n in (1, 2, 3)]
    evaluation = {"eval_sets.temperature": 0, "reward.type": "gsm8k"}
    write_rows(tmp_path / "labels.jsonl", [{"prompt": f"{n}?", "label": n * 111} for n in (1, 2, 3)])
    evaluation |= {"eval_sets.paths": {"same": "labels.jsonl"}, "eval_sets.max_response_len": 16}
    run = tune(rows, evaluation | {"train.epochs": 60, "rollout.batch_size": 3, "loss.per_token": True})
    plain = load_plain(tmp_path / "model")
    first = torch.cat([plain_logprobs(plain, s["prompt_ids"], s["response_ids"]) for s in run.samples[:3]])
    assert run.steps[0]["train/loss"] == pytest.approx(-first.mean().item(), rel=1e-5)
    assert [point["eval/same"] for point in run.evals] == [0, 1]
    assert not [name for step in run.steps for name in step if name.endswith("_diff")]
    assert set(run.column("rollout/staleness_max")) == {0}


def test_it_resumes_exactly_and_counts_rows_that_are_too_long(tune, logs):
    rows = [{"prompt": f"{n}?", "label": "x" * n} for n in (1, 2, 600, 3, 4, 5)]
    changes = {"train.epochs": 2, "data.shuffle": True}
    stopped = tune(rows, changes | {"train.steps": 2})
    tune(rows, changes | {"run.load": stopped.folder, "run.save": stopped.folder}).assert_same_as(tune(rows, changes))
    assert sorted(stopped.trained_rows) == [0, 0, 1, 1, 3, 3, 4, 4, 5, 5]
    assert [line for line in logs if "Left out 1 of 6" in line]


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ({"messages": CHAT[:1]}, {}, "line 1 has no assistant's turn"),
        ({"prompt": "a"}, {}, r"line 1: the reply \(--label-key\)"),
        ({"messages": CHAT}, {"data.chat_template_kwargs": {"opening": "<think>"}}, "cannot be told from its prompt"),
        ({"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{"function": {"name": "f"}}]}]}, {}, "leaves out tool_calls"),
        ({"messages": CHAT}, {"rollout.temperature": 0.5}, "temperature 1"),
        ({"messages": CHAT}, {"rollout.n_samples": 2}, "each row once"),
        ({"messages": CHAT}, {"tis.enabled": True}, "would do nothing"),
    ],
)
def test_what_cannot_be_learnt_from_is_refused(tune, row, changes, message):
    with pytest.raises(InputError, match=message):
        tune([row], changes)
