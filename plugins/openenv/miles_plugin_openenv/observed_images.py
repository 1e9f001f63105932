"""Finding the images in an environment's observation."""

import re
from typing import Any

from miles_bundled_chat import Part
from miles_bundled_vision import ImageError, is_image_file

# Only such a field is looked at, since another may repeat what the model has said.
_FOR_IMAGES = re.compile(
    r"(?<![a-z])(image|img|screen|screenshot|frame|picture|photo|pixel|render|rgb|png|jpe?g)s?(?![a-z])"
)


def split_off_images(observation: dict[str, Any]) -> tuple[dict[str, Any], list[Part]]:
    """Return the observation without its images, and a part for each of them."""
    images: list[Part] = []

    def rest(fields: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, value in fields.items():
            if _FOR_IMAGES.search(name.lower()) and (found := _images_in(value, fields.get(f"{name}_shape"))):
                images.extend({"type": "image", "image": own} for own in found)
            else:
                kept[name] = rest(value) if isinstance(value, dict) and name != "metadata" else value
        return kept

    return rest(observation), images


def _images_in(value: Any, shape: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    if items and all(is_image_file(own.get("data") if isinstance(own, dict) else own) for own in items):
        return items
    match value, shape:
        case [[[int(), int(), int()] | [int(), int(), int(), int()], *_], *_], _:
            return [_from_pixels(value, None)]
        case [int(), *_], [int(), int()] | [int(), int(), 3 | 4]:
            return [_from_pixels(value, shape)]
    return []


def _from_pixels(values: list[Any], shape: list[int] | None) -> Any:
    import numpy
    from PIL import Image

    try:
        pixels = numpy.array(values, numpy.uint8)
        return Image.fromarray(pixels.reshape(shape) if shape else pixels)
    except (ValueError, TypeError, OverflowError) as error:
        raise ImageError(f"is no array of 8-bit pixels: {error}") from None
