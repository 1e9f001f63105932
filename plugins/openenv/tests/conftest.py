import pytest


@pytest.fixture(scope="session")
def url():
    """The address of the servers in small_environments.py."""
    from playing import small_servers

    with small_servers() as (url, _):
        yield url
