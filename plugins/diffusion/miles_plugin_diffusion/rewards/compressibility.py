"""The reward `compressibility`."""

import io

from miles_core import Episode
from miles_plugin_diffusion.output import generated_image


def compressibility(episode: Episode) -> float:
    """Minus the image's kilobytes as a JPEG of quality 95."""
    generated_image(episode).save(file := io.BytesIO(), "JPEG", quality=95)
    return -file.tell() / 1000
