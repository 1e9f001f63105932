"""The settings of images, of the processor and of the vision tower."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from miles_core import Config, setting


@dataclass(frozen=True)
class VisionSettings:
    """Images, for a vision-language model."""

    section: ClassVar[str] = "vision"
    processor_kwargs: Mapping[str, object] = setting(
        {},
        "Settings of the image processor, such as do_image_splitting or max_pixels. The flag takes a JSON object.",
        flag="--processor-kwargs",
        fixed=True,
    )
    train_tower: bool = setting(False, "Train the vision tower and its projector too.", fixed=True)
    cache_gib: float = setting(2.0, "Host memory in which each process keeps the tower's outputs.", minimum=0)
    pixel_limit: int = setting(64_000_000, "A larger image is refused.", flag="--image-pixel-limit", minimum=1)
    file_limit_mib: float = setting(64.0, "A larger image file is refused.", flag="--image-file-limit-mib", above=0)
    allow_urls: bool = setting(False, "Fetch the http and https URLs of the data's images.", flag="--image-allow-urls")


def vision_settings(config: Config) -> VisionSettings:
    """Return the run's, or the defaults if its kind of model has none."""
    settings: VisionSettings = config.sections.get(VisionSettings.section) or VisionSettings()
    return settings


def tower_may_change(config: Config) -> bool:
    """An adapter that the run starts from may have layers in the tower."""
    return vision_settings(config).train_tower or bool(config.lora.adapter_path)
