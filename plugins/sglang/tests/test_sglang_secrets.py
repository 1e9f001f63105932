"""No key reaches what is written or shown."""

import sys

import pytest
from miles_plugin_sglang import process
from miles_plugin_sglang.arguments import launch_on
from miles_plugin_sglang.endpoint import Denied, Endpoint
from miles_plugin_sglang.settings import KEY_VARIABLE

from miles_core import InputError, Rank
from miles_core.testing.bench import Bench

SECRET, URL = "hunter2hunter2", "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"sglang.urls": [f"{URL}/?api_key={SECRET}"]}, KEY_VARIABLE),
        ({"sglang.urls": [f"127.0.0.1:1?api_key={SECRET}"]}, KEY_VARIABLE),
        ({"sglang.urls": [f"{URL}#{SECRET}"]}, KEY_VARIABLE),
        ({"sglang.options": {"admin-api": SECRET}}, KEY_VARIABLE),
        ({"sglang.options": {f"api-key={SECRET}": True}}, KEY_VARIABLE),
        ({"sglang.options": {"ssl-keyfile-password": SECRET}}, "plain HTTP"),
        ({"sglang.urls": [URL], "sglang.key_env": SECRET}, "name of an environment variable"),
    ],
)
def test_a_key_in_a_setting_is_refused_and_not_repeated(settings, named):
    with pytest.raises(InputError, match=named) as refusal:
        Bench(["sglang"], settings).plan  # noqa: B018
    assert SECRET not in str(refusal.value)


def test_the_key_comes_from_the_named_variable(miles_train, monkeypatch):
    async def deny(self, session, path, body):
        keys.append(self.key)
        raise Denied("401")

    keys = []
    monkeypatch.setattr(Endpoint, "call_on", deny)
    monkeypatch.setenv(KEY_VARIABLE, "another")
    monkeypatch.setenv("MINE", SECRET)
    with pytest.raises(InputError, match=r"put that key in \$MINE"):
        miles_train(["sglang"], {"sglang.urls": [URL], "sglang.key_env": "MINE"})
    assert keys == [SECRET]


def test_the_secrets_of_options_are_cut_from_a_servers_output(tmp_path, monkeypatch):
    (script := tmp_path / "echo.py").write_text("print(input())")
    monkeypatch.setattr(process, "_SCRIPT", script)
    monkeypatch.setenv("STORE_KEY", f"{SECRET}a")
    options = {"store": {"password": f"{SECRET}a"}, "traces": f"http://me:{SECRET}b@127.0.0.1:1/v1?key={SECRET}c"}
    context = Bench(["sglang"], {"sglang.options": options}).context
    server = process.ServerProcess(launch_on(1, sys.executable, "model", context, Rank()), tmp_path / "log")
    server._reader.join(60)
    server.end()
    log = (tmp_path / "log").read_text()
    assert "--traces=http://<key>@127.0.0.1:1/v1?<key>" in log
    assert SECRET not in log
    assert server.key not in log
