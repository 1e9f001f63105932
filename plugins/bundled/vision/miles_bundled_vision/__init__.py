"""Images in conversations, and the processor that turns them into tokens. Importing it loads no torch."""

from miles_bundled_vision.parts import IMAGE, digests_in, image_mark, image_part
from miles_bundled_vision.pictures import ImageError
from miles_bundled_vision.processor import Processor, placeholder_ids
from miles_bundled_vision.settings import VisionSettings, vision_settings
from miles_bundled_vision.store import Images

__all__ = [
    "IMAGE",
    "ImageError",
    "Images",
    "Processor",
    "VisionSettings",
    "digests_in",
    "image_mark",
    "image_part",
    "placeholder_ids",
    "vision_settings",
]
