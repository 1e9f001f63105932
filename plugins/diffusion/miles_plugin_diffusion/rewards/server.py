"""The reward `image_server`: `remote_rm`, with the image in place of a reply."""

import base64
import io
from dataclasses import dataclass

from miles_bundled_graders.remote import RemoteReward, RemoteSettings
from miles_bundled_graders.servers import check_address

from miles_core import Episode, InputError, RunContext, in_own_thread, setting
from miles_plugin_diffusion.output import generated_image


@dataclass(frozen=True)
class ImageServerSettings:
    """The reward `image_server`."""

    url: str | None = setting(
        None, "Where to POST `prompt`, `label` and `image`, a PNG in Base64, as JSON.", flag="--diffusion-rm-url"
    )
    token_variable: str | None = setting(
        None, "The environment variable that holds the server's bearer token.", flag="--diffusion-rm-token-variable"
    )
    concurrency: int = setting(32, "Most requests at once.", flag="--diffusion-rm-concurrency", minimum=1)

    def check(self) -> None:
        if self.url is None:
            raise InputError("The reward image_server needs --diffusion-rm-url.")
        check_address(self.url, self.token_variable, "--diffusion-rm")


def _as_base64(episode: Episode) -> str:
    generated_image(episode).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


class ImageServer(RemoteReward):
    def __init__(self, settings: ImageServerSettings, context: RunContext) -> None:
        super().__init__(RemoteSettings(settings.url, settings.token_variable, settings.concurrency), context)

    async def __call__(self, episode: Episode) -> float | None:
        image = await in_own_thread(_as_base64, episode)
        return await self._server.grade({"prompt": episode.prompt.text, "label": episode.label, "image": image})
