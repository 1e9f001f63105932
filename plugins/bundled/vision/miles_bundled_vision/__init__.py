"""Images in conversations, and the processor that turns them into tokens. Importing it loads no torch."""

from miles_bundled_vision.embedded import embedded_image, image_source, is_image_file, is_picture
from miles_bundled_vision.locations import check_header, is_url, read_image
from miles_bundled_vision.parts import IMAGE, MARK, digests_in, image_mark, image_part, opening_with_images
from miles_bundled_vision.pictures import ImageError
from miles_bundled_vision.processor import (
    ADAPTERS_SETTINGS,
    Processor,
    placeholder_ids,
    processor_of,
    processor_settings,
)
from miles_bundled_vision.settings import VisionSettings, tower_may_change, vision_settings
from miles_bundled_vision.store import Images, digests_of

__all__ = [
    "ADAPTERS_SETTINGS",
    "IMAGE",
    "MARK",
    "ImageError",
    "Images",
    "Processor",
    "VisionSettings",
    "check_header",
    "digests_in",
    "digests_of",
    "embedded_image",
    "image_mark",
    "image_part",
    "image_source",
    "is_image_file",
    "is_picture",
    "is_url",
    "opening_with_images",
    "placeholder_ids",
    "processor_of",
    "processor_settings",
    "read_image",
    "tower_may_change",
    "vision_settings",
]
