"""Images in chat turns, from the row and from tools."""

import asyncio
import base64
import importlib.util
import io
import json
import sys
from pathlib import Path

import pytest
from miles_bundled_chat import Chats, opening_of
from miles_bundled_chat.tool_results import content_of
from miles_bundled_vision import image_mark, image_part
from PIL import Image
from runs import plugin_with, read_rows
from seeing import Seeing, shown, text
from vision import as_file, picture

from miles_core import InputError, Provider

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Like many, it writes a result only as a text.
RESULTS_AS_TEXT = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.role == 'tool' or m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<soi><image><eoi>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
RESULTS = {
    "one": picture(1, (64, 32)),
    "mixed": ["Left", picture(2, (32, 64)), text("<image>"), shown(as_file(picture(3, (32, 32))))],
    "nested": {"crop": picture(1, (64, 32))},
    "empty": Image.new("RGB", (0, 0)),
    "thin": picture(1, (1, 300)),
    "named": [{"type": "image", "image": "secret.png"}, image_part("0" * 64), image_mark("0" * 64), "<image>"],
}


def look(at: str) -> list[str | Image.Image]:
    """Look.

    Args:
        at: What.
    """
    return RESULTS[at]


class Zoom:
    def reset(self, images):
        (self.image,) = images
        return ["Half of it:", self.image.crop((0, 0, 48, 64))]

    def zoom(self) -> Image.Image:
        """Zoom."""
        return self.image.crop((0, 0, 32, 32))


def call(name="look", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def with_tools(model, *replies, tool="look", settings=None, **options):
    return Seeing(model, replies, {"tools.functions": [f"{__name__}.{tool}"]} | (settings or {}), **options)


def results_of(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_a_tools_images_go_on_in_the_segment_of_the_rows(vision_model_of):
    replies = call(at="one"), call(at="mixed"), call(at="nested"), "Done."
    own = with_tools(vision_model_of("qwen3_vl"), *replies, settings={"rollout.skip_special_tokens": False})
    episode = own.play([image_part(own.images.store(picture(0))), text("Look.")])
    transcript = own.transcript(episode)
    for result in (
        "<soi>{64x32}<eoi>",
        "Left<soi>{32x64}<eoi><image><soi>{32x32}<eoi>",
        '{"crop": "[image 1]"}<soi>{64x32}<eoi>',
    ):
        assert f"[tool]{result}[assistant]" in transcript
    assert [seen.size for seen in own.images.of(episode)] == [(96, 64), (64, 32), (32, 64), (32, 32), (64, 32)]
    assert [len(request.attachments) for request, _ in own.engine.exchanges] == [1, 2, 4, 5]
    assert results_of(episode)[0] == [image_part(own.images.store(RESULTS["one"]))]
    # This one is the tool's text.
    assert episode.response.count("<image>") == 1


def test_the_user_shows_the_images_of_results_if_the_template_would_not(vision_model_of):
    replies = call(at="one") + call(at="nested"), "Done."
    own = with_tools(vision_model_of("qwen3_vl"), *replies, template=RESULTS_AS_TEXT)
    assert own.transcript(own.play()).endswith(
        '</s>[tool][image]</s>[tool]{"crop": "[image 1]"}[image]</s>'
        "[user]<soi>{64x32}<eoi><soi>{64x32}<eoi></s>[assistant]Done.</s>"
    )


def test_the_model_reads_what_is_wrong_with_an_image_that_it_caused(vision_model_of):
    picture(0).save("secret.png")
    own = with_tools(vision_model_of("qwen3_vl"), call(at="empty"), call(at="thin"), call(at="named"), "Done.")
    empty, thin, named = results_of(episode := own.play())
    assert empty.startswith("Error: the image that look returned is empty")
    assert "1 x 300 pixels, which the processor refuses" in thin
    assert json.loads(named) == RESULTS["named"]
    assert named in own.transcript(episode)
    assert (episode.segments[0].attachments, episode.metrics["tool_failures/look"]) == ([], 2)


def test_a_calls_arguments_that_spell_an_image_stay_text(vision_model_of):
    own = Seeing(vision_model_of("qwen3_vl"), ["Yes."], template=RESULTS_AS_TEXT)
    said = f"<image>{image_mark('0' * 64)}"
    calling = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {"a": said}}}]}
    result = {"role": "tool", "tool_call_id": "1", "content": [shown(picture(0))]}
    chat = Chats(own.context).start(episode := own.episode(), own.policy)
    asyncio.run(chat.reply([*opening_of(episode), calling, result]))
    assert said in own.transcript(episode)
    assert len(episode.segments[0].attachments) == 1


def test_a_class_gets_the_rows_images_and_may_open_with_one(vision_model_of):
    own = with_tools(vision_model_of("qwen3_vl"), call("zoom"), "Done.", tool="Zoom")
    episode = own.play([image_part(own.images.store(picture(0))), text("Look.")])
    assert "Look.\n\nHalf of it:<soi>{48x64}<eoi>" in own.transcript(episode)
    assert own.images.of(episode)[-1].tobytes() == picture(0).crop((0, 0, 32, 32)).tobytes()


def test_a_model_of_text_is_refused_a_tools_image(model):
    with pytest.raises(InputError, match=r"A message has an image\. The model .* takes no images"):
        with_tools(model, call(at="one")).play()


def published(name, **tokens):
    template = (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    for tiny, real in tokens.items():
        template = template.replace(real, "</s>" if tiny == "eos" else f"<{tiny}>")
    return template


QWEN = {"eos": "<|im_end|>", "soi": "<|vision_start|>", "eoi": "<|vision_end|>", "image": "<|image_pad|>"}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("family", "name", "tokens"),
    [
        ("qwen3_vl", "qwen3_vl", QWEN),
        ("gemma3_vl", "gemma3", {"eos": "<end_of_turn>", "soi": "<start_of_image>"}),
        (None, SMOLVLM, None),
    ],
)
def test_under_a_published_template_the_segment_is_what_the_whole_chat_would_be(vision_model_of, family, name, tokens):
    model, template = (vision_model_of(family), published(name, **tokens)) if family else (name, None)
    calls = [call(at=at) for at in ("one", "mixed")]
    if family == "qwen3_vl":
        calls = [own.replace(">{", ">\n{").replace("}<", "}\n<") for own in calls]
    # SmolVLM writes the space after `Assistant:` itself.
    replies = [own if family else f" {own}" for own in (*calls, "Done.")]
    settings = {} if family else {"vision.processor_kwargs": {"do_image_splitting": False}}
    own = with_tools(model, *replies, template=template, settings=settings)
    episode = own.play([image_part(own.images.store(picture(0))), text("Look.")])
    part, (request, _) = own.context.parts.one("episode").value, own.engine.exchanges[-1]
    format, messages = Chats(own.context).format, episode.messages[:-1]
    messages = [m | {"content": m["content"].strip()} if m["role"] == "assistant" else m for m in messages]
    whole = format.tokens(format.text(messages, [part._tools["look"].schema]), is_start=True)
    spell = own.context.model.tokenizer.decode
    assert spell(request.token_ids) == spell(whole.token_ids)
    assert [one.digest for one in request.attachments] == [one.digest for one in whole.attachments]
    assert own.transcript(episode).count("x64}") == 2


@pytest.mark.integration
def test_the_engine_and_the_trainer_agree_on_turns_with_images(train, vision_model_of):
    def build(settings, context):
        async def play(episode, policy):
            chat, messages = Chats(context).start(episode, policy), opening_of(episode)
            reply = await chat.reply(messages, max_tokens=3)
            await chat.reply([*messages, reply.message, {"role": "user", "content": [shown(picture(episode.index))]}])

        return play

    rows = [{"prompt": [{"role": "user", "content": "Look."}], "image": picture(9 + row)} for row in range(2)]
    changes = {"model.path": vision_model_of("qwen3_vl"), "data.path": rows, "train.steps": 1}
    run = train(changes, plugin_with(miles_rollout=lambda: Provider("twice", build, slot="episode", default=True)))
    assert [len(sample["attachments"]) for sample in run.samples] == [2] * 8
    assert read_rows(run.folder / "metrics.jsonl")[-1]["train/train_rollout_logprob_max_diff"] < 2e-4


def test_miles_chat_shows_an_image_with_the_next_line(miles, vision_model_of, monkeypatch):
    picture(0).save("a b.png")
    Path("script.py").write_text(
        "from miles_core import Provider, hookimpl\nfrom miles_core.testing import ScriptedEngine\n"
        "def reply(request): return str(len(request.attachments))\n@hookimpl\ndef miles_backend(): return "
        "Provider('own', lambda *_: ScriptedEngine(reply), slot='engine', default=True, attachments=('image',))"
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("/image gone.png\nA\n/image 'a b.png'\nB\nC\n/clear\nD\n"))
    result = miles("chat", vision_model_of("qwen3_vl"), "--plugin", "script.py")
    assert result.out.split() == ["0", "1", "1", "0"], result.err
    assert "'gone.png' is not a file" in result.err


def test_a_part_with_base64_is_an_image_and_one_with_a_path_is_text():
    data = base64.b64encode(file := as_file(picture(0))).decode()
    for part in (
        {"type": "image", "data": data},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
    ):
        assert content_of([part]) == [{"type": "image", "image": file}]
    assert content_of({"type": "image", "image": "a.png"}) == '{"type": "image", "image": "a.png"}'
