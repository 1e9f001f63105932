import pytest

pytest.register_assert_rewrite("real_servers")

from miles_plugin_sglang.endpoint import Endpoint  # noqa: E402
from miles_plugin_sglang.settings import KEY_VARIABLE  # noqa: E402
from real_servers import running_server  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "_one_server" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("sglang"))
        if "_seeing_server" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("sglang-images"))


@pytest.fixture(scope="session")
def _one_server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("sglang") / "server.log") as server:
        yield server


@pytest.fixture
def server(_one_server, monkeypatch):
    """A real server that all tests share, since each takes half a minute to start."""
    monkeypatch.setenv(KEY_VARIABLE, _one_server.key)
    assert _one_server.status is None, _one_server.last_lines
    return _one_server


@pytest.fixture
def attached(server):
    return {"sglang.urls": [server.url]}


@pytest.fixture
def calls(monkeypatch):
    """The path and the body of each call that this process makes to a server."""
    made, call_on = [], Endpoint.call_on

    async def recording(self, session, path, body):
        made.append((path, body))
        return await call_on(self, session, path, body)

    monkeypatch.setattr(Endpoint, "call_on", recording)
    return made
