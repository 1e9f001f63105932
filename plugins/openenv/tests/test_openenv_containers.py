"""OpenEnv's real Docker and Daytona providers, on stand-ins for the services. Neither service is contacted."""

import asyncio
import json
import re
import sys
import threading
import traceback
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import create_autospec

import pytest
from miles_plugin_openenv import ActionFailed, SandboxError, Throttled
from miles_plugin_openenv.sandboxes import containers
from playing import episodes, new_episode, play, rewards, small_servers, transcript
from processes import wait_until
from runs import contents

from miles_core import InputError, PluginError
from miles_core.testing import train_tiny
from miles_core.testing.bench import Bench

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("openenv_containers")]
KEY, SECRET = "dtn_0123456789", "hf_0123456789"
DOCKER = """#!{python}
import json, pathlib, sys
folder = pathlib.Path(__file__).parent
with open(folder / "calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
if sys.argv[1] == "run":
    if (folder / "error").exists():
        sys.exit((folder / "error").read_text())
    print("the-id")
sys.exit((folder / "down").exists())
"""


@pytest.fixture(autouse=True)
def _credentials(monkeypatch):
    monkeypatch.setenv("DAYTONA_API_KEY", KEY)
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    monkeypatch.setitem(sys.modules, "gradio", None)


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """The only docker on the path writes down its arguments."""
    (tmp_path / "docker").write_text(DOCKER.format(python=sys.executable))
    (tmp_path / "docker").chmod(0o755)
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    return lambda: [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]


def provider_of(name, **settings):
    given = {"sandbox.provider": name, "container.image": "env:1", "container.secrets": ["HUB_TOKEN"]} | settings
    return Bench(["openenv"], given).context.built("sandbox")[0]


class Healthy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


@contextmanager
def healthy_at(port):
    with ThreadingHTTPServer(("127.0.0.1", port), Healthy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.mark.parametrize("abandoned", [False, True])
def test_docker_publishes_on_loopback_and_removes_what_it_started(docker, abandoned):
    provider = provider_of("docker", **{"container.variables": {"LEVEL": "2"}})

    async def main():
        opening = asyncio.create_task(provider.open(new_episode({"image": "task:7"})))
        (run,) = await asyncio.to_thread(wait_until, lambda: docker()[1:])
        (port,) = re.findall(r"^127\.0\.0\.1:(\d+):8000$", run[run.index("-p") + 1])
        assert run[-5:] == ["-e", "LEVEL=2", "-e", f"HUB_TOKEN={SECRET}", "task:7"]
        with healthy_at(int(port)):
            if abandoned:
                opening.cancel()
            else:
                sandbox = await opening
                assert sandbox.url == f"http://127.0.0.1:{port}"
                await sandbox.close()
            await asyncio.wait([opening])
            await provider.close()

    asyncio.run(main())
    assert docker()[2:] == [["stop", "the-id"], ["rm", "the-id"]]


def test_a_containers_server_that_ends_is_the_agents_doing_unless_docker_is_down(docker, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "_PATIENCE_SECONDS", 2)
    provider = provider_of("docker")

    async def main():
        opening = asyncio.create_task(provider.open(new_episode()))
        (run,) = await asyncio.to_thread(wait_until, lambda: docker()[1:])
        with healthy_at(int(run[run.index("-p") + 1].split(":")[1])):
            sandbox = await opening
            await sandbox.check()
        with pytest.raises(ActionFailed):
            await sandbox.check()
        (tmp_path / "down").touch()
        with pytest.raises(SandboxError, match="service has failed"):
            await sandbox.check()
        await provider.close()

    asyncio.run(main())


def test_dockers_throttling_is_told_from_its_failures(docker, tmp_path):
    (tmp_path / "error").write_text("toomanyrequests: You have reached your pull rate limit.")
    with pytest.raises(Throttled):
        asyncio.run(provider_of("docker").open(new_episode()))
    with pytest.raises(InputError, match="name of an image"):
        asyncio.run(provider_of("docker").open(new_episode({"image": "--privileged"})))


def test_a_failing_run_leaves_no_secret_in_its_folder_or_its_error(docker, tmp_path):
    (tmp_path / "error").write_text("no such image")
    settings = {"sandbox.provider": "docker", "container.image": "env:1", "container.secrets": ["HUB_TOKEN"]}
    with pytest.raises(PluginError, match=r"(?s)HUB_TOKEN=\[redacted\].*no such image") as raised:
        train_tiny(tmp_path / "run", ["openenv"], settings | {"rollout.max_failed_groups": 1, "rollout.n_samples": 2})
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert b"HUB_TOKEN" in contents(tmp_path / "run")["config.yaml"]
    assert not any(SECRET.encode() in data for data in contents(tmp_path / "run").values())


def test_dockers_error_does_not_show_a_variable_that_came_from_the_environment(docker, tmp_path):
    (tmp_path / "error").write_text("no such image")
    settings = {"sandbox.provider": "docker", "container.image": "env:1", "container.variables": {"KEY": SECRET}}
    with episodes(settings) as part, pytest.raises(SandboxError, match=r"KEY=\[redacted\]"):
        play(part, ["1"])


@pytest.fixture
def sdk(monkeypatch):
    """Refuses any call that the SDK's classes would. Their parameter objects are the real ones."""
    import daytona
    from daytona._sync.process import Process

    client, sandbox = create_autospec(daytona.Daytona), create_autospec(daytona.Sandbox, instance=True)
    sandbox.process = create_autospec(Process, instance=True)
    sandbox.process.exec.return_value.result = "RUNNING"
    client.return_value.create.return_value = sandbox
    monkeypatch.setattr(daytona, "Daytona", client)
    return client, sandbox, daytona


DAYTONA = {"sandbox.provider": "daytona", "container.image": "env:1", "daytona.command": "serve"}


def test_an_episode_on_daytona(sdk):
    client, sandbox, daytona = sdk
    service = client.return_value
    service.create.side_effect = [daytona.DaytonaRateLimitError("slow down"), sandbox]
    settings = DAYTONA | {"container.secrets": ["HUB_TOKEN"], "sandbox.retry_delay": 0.01}
    with small_servers() as (url, _), episodes(settings) as part:
        sandbox.create_signed_preview_url.return_value.url = f"{url}/adding"
        episode = play(part, ["2", "stop"], opening=f"{KEY} {SECRET} {url}/adding")
        assert part.step_metrics()["perf/openenv/sandboxes_throttled"] == 1
    assert episode.reward == 2
    assert "[redacted] [redacted] [redacted][assistant]" in transcript(episode)[0]
    assert client.call_args.args[0].api_key == KEY
    (parameters,) = service.create.call_args.args
    assert isinstance(parameters, daytona.CreateSandboxFromImageParams)
    assert (parameters.image, parameters.auto_stop_interval) == ("env:1", 30)
    assert parameters.env_vars == {"HUB_TOKEN": SECRET}
    assert not parameters.public
    service.delete.assert_called_once_with(sandbox)


def test_a_daytona_sandbox_whose_server_dies_is_deleted(sdk):
    client, sandbox, _ = sdk
    sandbox.process.exec.return_value.result = f"DEAD {KEY}"
    with small_servers() as (url, _), episodes(DAYTONA) as part:
        sandbox.create_signed_preview_url.return_value.url = f"{url}/nothing"
        with pytest.raises(SandboxError, match=r"DEAD \[redacted\]"):
            play(part, ["1"])
    client.return_value.delete.assert_called_once_with(sandbox)


@pytest.mark.parametrize("service_is_up", [True, False])
def test_an_action_that_ends_its_server_on_daytona_is_a_wrong_answer(sdk, service_is_up):
    _, sandbox, daytona = sdk

    def crash(_):
        sandbox.process.exec.return_value.result = "DEAD"
        sandbox.process.exec.side_effect = None if service_is_up else daytona.DaytonaError("down")
        return "crash"

    with small_servers() as (url, _), episodes(DAYTONA) as part:
        sandbox.create_signed_preview_url.return_value.url = f"{url}/adding"
        assert rewards(part, crash) == [0 if service_is_up else None]


def test_daytona_needs_its_key(monkeypatch):
    monkeypatch.delenv("DAYTONA_API_KEY")
    with pytest.raises(InputError, match="DAYTONA_API_KEY"):
        provider_of("daytona")
