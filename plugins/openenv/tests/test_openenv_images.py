"""Images from environments, and from agents through the real clients."""

# ruff: noqa: F811

import base64
import json

import pytest
from fixtures import isolated, model, model_of, vision_model_of  # noqa: F401
from miles_bundled_vision import image_part
from miles_plugin_openenv.agents import AgentRaised
from miles_plugin_openenv.errors import ActionFailed, SandboxError
from miles_plugin_openenv.observed_images import split_off_images
from seeing import Seeing, text
from vision import as_file, picture

from miles_core import InputError

pytestmark = pytest.mark.integration
BASE64 = base64.b64encode(as_file(picture(1, (64, 32)))).decode()
URL = f"data:image/png;base64,{BASE64}"
CALL = '<tool_call>{"name": "paint", "arguments": {"colour": "red"}}</tool_call>'
SCHEMA = {"type": "object", "properties": {"colour": {"type": "string"}}}
current = []


def environment(model, url, *replies, **settings):
    return Seeing(model, replies, {"reward.type": None, "openenv_server.url": url} | settings, ["openenv"])


def colours(own, episode):
    return [seen.getpixel((0, 0)) for seen in own.images.of(episode)]


def test_an_observations_image_is_shown_with_its_text(vision_model_of, url):
    picture(0).save("secret.png")
    own = environment(vision_model_of("qwen3_vl"), f"{url}/painting", "red", "blue", "path", "stop")
    episode = own.play()
    assert colours(own, episode) == [(255, 255, 255), (255, 0, 0), (0, 0, 255)]
    assert "[assistant]red</s>[user]<soi>{32x32}<eoi>red[assistant]" in own.transcript(episode)
    assert "iVBOR" not in episode.response + json.dumps(episode.messages)
    assert episode.reward > 0


def test_an_mcp_tools_image_is_shown(vision_model_of, url):
    own = environment(vision_model_of("qwen3_vl"), f"{url}/camera", CALL, "Done.", **{"openenv.actions": "tools"})
    episode = own.play()
    assert "[tool]Here:<soi>{32x32}<eoi>[assistant]" in own.transcript(episode)
    assert colours(own, episode) == [(255, 0, 0)]


def test_a_broken_image_is_the_policys_only_after_an_action(vision_model_of, url, monkeypatch):
    with pytest.raises(ActionFailed, match="gave an image that is damaged"):
        environment(vision_model_of("qwen3_vl"), f"{url}/painting", "broken").play()
    own = environment(vision_model_of("qwen3_vl"), f"{url}/painting")
    (episode := own.episode()).metadata["opening"] = "broken"
    monkeypatch.setattr(own, "episode", lambda _: episode)
    with pytest.raises(SandboxError, match="gave an image that is damaged"):
        own.play()


def only_text(observation):
    return observation["text"]


def own_picture(observation):
    return [picture(0), observation["text"]]


def test_a_function_chooses_what_is_shown(vision_model_of, model, url):
    with pytest.raises(InputError, match=r"takes no images.*--openenv-observation-path"):
        environment(model, f"{url}/painting").play()
    for folder, name, count in (model, "only_text", 0), (vision_model_of("qwen3_vl"), "own_picture", 2):
        own = environment(
            folder, f"{url}/painting", "red", "stop", **{"openenv.observation_path": f"{__name__}.{name}"}
        )
        assert [seen.size for seen in own.images.of(own.play())] == [(96, 64)] * count


def test_a_flat_screen_with_its_shape_is_an_image_and_a_board_is_not():
    others = {"screen_shape": [1, 2, 3], "board": [[[0, 1, 0]]], "text": URL, "metadata": {"image": URL}}
    rest, (part,) = split_off_images({"screen": [1, 2, 3, 4, 5, 6]} | others)
    assert (rest, part["image"].getpixel((1, 0))) == (others, (4, 5, 6))


async def scripted(base_url, api_key, prompt):
    return await current[-1]({"base_url": base_url, "api_key": api_key, "max_retries": 0}, prompt)


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start(function, model, *replies):
        current.append(function)
        return Seeing(model, replies, {"reward.type": None, "agent.path": f"{__name__}.scripted"}, ["openenv"])

    return start


async def with_completions(access, prompt):
    import openai

    async with openai.AsyncOpenAI(**access) as client:
        request = {"model": "m", "tools": [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}]}
        said = (await client.chat.completions.create(messages=prompt, **request)).choices[0].message
        content = [text("Here:"), {"type": "image_url", "image_url": {"url": URL}}]
        result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": content}
        await client.chat.completions.create(messages=[*prompt, said, result], **request)
    return 0.5


async def with_responses(access, prompt):
    import openai

    image, words = prompt[0]["content"]
    first = [{"type": "input_image", "image_url": image["image_url"]["url"]}, words | {"type": "input_text"}]
    async with openai.AsyncOpenAI(**access) as client:
        request = {"model": "m", "tools": [{"type": "function", "name": "paint", "parameters": SCHEMA}]}
        said = await client.responses.create(input=[{"role": "user", "content": first}], **request)
        output = [{"type": "input_text", "text": "Here:"}, {"type": "input_image", "image_url": URL}]
        result = {"type": "function_call_output", "call_id": said.output[0].call_id, "output": output}
        await client.responses.create(input=[result], previous_response_id=said.id, **request)
    return 0.5


async def with_messages(access, prompt):
    import anthropic

    def block(data):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    image, words = prompt[0]["content"]
    messages = [{"role": "user", "content": [block(image["image_url"]["url"].partition(",")[2]), words]}]
    async with anthropic.AsyncAnthropic(**access) as client:
        request = {"model": "m", "tools": [{"name": "paint", "input_schema": SCHEMA}]}
        counted = await client.messages.count_tokens(messages=messages, **request)
        said = await client.messages.create(messages=messages, max_tokens=500, **request)
        assert counted.input_tokens == said.usage.input_tokens
        result = {"type": "tool_result", "tool_use_id": said.content[0].id, "content": [text("Here:"), block(BASE64)]}
        messages += [{"role": "assistant", "content": said.content}, {"role": "user", "content": [result]}]
        await client.messages.create(messages=messages, max_tokens=500, **request)
    return 0.5


@pytest.mark.xdist_group("openenv_clients")
@pytest.mark.parametrize("function", [with_completions, with_responses, with_messages])
def test_each_api_takes_the_rows_image_and_a_results_in_one_segment(agent, vision_model_of, function):
    own = agent(function, vision_model_of("qwen3_vl"), CALL, "Done.")
    episode = own.play([image_part(digest := own.images.store(picture(0))), text("Look.")])
    assert own.transcript(episode).endswith(
        f"[user]<soi>{{96x64}}<eoi>Look.[assistant]{CALL}</s>[tool]Here:<soi>{{64x32}}<eoi>[assistant]Done.</s>"
    )
    assert (episode.reward, episode.segments[0].attachments[0].digest) == (0.5, digest)
    assert "iVBOR" not in episode.response + json.dumps(episode.messages)


@pytest.mark.xdist_group("openenv_clients")
@pytest.mark.parametrize(
    ("sees", "part", "cause"),
    [
        (True, {"type": "image_url", "image_url": {"url": "secret.png"}}, "No path is read"),
        (True, {"type": "image_url", "image_url": {"url": "OWN"}}, "no URL is fetched"),
        (True, image_part("0" * 64), "must be given as base64"),
        (True, {"type": "image_url", "image_url": {"url": URL[:202]}}, "an image is damaged"),
        (False, {"type": "image_url", "image_url": {"url": URL}}, "takes no images"),
    ],
    ids=["path", "url", "digest", "broken", "model of text"],
)
def test_a_bad_image_is_an_invalid_request_which_is_scored(agent, vision_model_of, model, sees, part, cause):
    async def sending(access, prompt):
        import openai

        content = [json.loads(json.dumps(part).replace("OWN", f"{access['base_url']}/models"))]
        async with openai.AsyncOpenAI(**access) as client:
            said = (await client.chat.completions.create(model="m", messages=prompt)).choices[0].message
            messages = [*prompt, said, {"role": "user", "content": content}]
            await client.chat.completions.create(model="m", messages=messages)

    picture(0).save("secret.png")
    with pytest.raises(AgentRaised, match=cause):
        agent(sending, vision_model_of("qwen3_vl") if sees else model, "Show me.").play()
