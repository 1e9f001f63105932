"""What a row says about its template reaches the turns of a whole run."""

import pytest
from playing import spelt
from runs import write_rows

from miles_core.testing import make_tiny_model

pytestmark = pytest.mark.xdist_group("openenv_servers")
TEMPLATE = (
    "{{ mood }} {{ tools[0].function.name if tools }} "
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


def test_a_rows_tools_and_template_variables_are_in_what_is_trained(url, miles_train, tmp_path):
    model = make_tiny_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    row = {
        "prompt": [{"role": "user", "content": "Play."}],
        "tools": [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}],
        "chat_template_kwargs": {"mood": "glad"},
    }
    settings = {
        "model.path": str(model),
        "data.path": str(write_rows(tmp_path / "rows.jsonl", [row])),
        "openenv_server.url": f"{url}/adding",
        "chat.max_turns": 1,
        "train.steps": 1,
    }
    run = miles_train(["openenv"], settings)
    assert {spelt(sample["prompt_ids"]) for sample in run.samples} == {"<s>glad add [user]Play.\n\nGo.[assistant]"}
