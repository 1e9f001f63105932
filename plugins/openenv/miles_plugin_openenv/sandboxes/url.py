"""A server that is already running. Each episode gets a session of it, and whatever isolation it has."""

from urllib.parse import urlsplit

from miles_core import Episode, InputError, RunContext
from miles_plugin_openenv.sandboxes.protocol import Sandbox
from miles_plugin_openenv.sandboxes.redaction import secret_in
from miles_plugin_openenv.settings import ServerSettings


def check_url(settings: ServerSettings) -> None:
    """The messages leave the URL out, as it may hold a credential."""
    try:
        parts = urlsplit(settings.url or "")
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise InputError("The sandbox url needs --openenv-url, such as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            "--openenv-url may hold no user, password or query, as settings are shown and saved in the run folder. "
            "Put a token in an environment variable, and name that in --openenv-token-variable."
        )


class RunningServer:
    def __init__(self, settings: ServerSettings, context: RunContext) -> None:
        assert settings.url is not None
        variable = settings.token_variable
        secrets = (secret_in(variable, "--openenv-token-variable"),) if variable else ()
        headers = {"Authorization": f"Bearer {secrets[0]}"} if secrets else {}
        self._sandbox = Sandbox(settings.url, headers=headers, secrets=secrets)

    async def open(self, episode: Episode) -> Sandbox:
        return self._sandbox
