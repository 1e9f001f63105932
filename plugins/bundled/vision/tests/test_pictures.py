"""A file gives the picture that a person sees in it, or says what is wrong."""

import pytest
from miles_bundled_vision import ImageError, Images
from PIL import Image
from vision import as_file, picture

from miles_core.driver.context import Context


@pytest.fixture
def images(plan_of):
    return Images(Context(plan_of({"vision.pixel_limit": 10_000, "vision.file_limit_mib": 0.1})))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(6, Image.ROTATE_90), (8, Image.ROTATE_270), (3, Image.ROTATE_180)]
)
def test_a_photo_is_turned_upright(images, format, orientation, stored):
    (exif := Image.Exif())[0x0112] = orientation
    digest = images.store(as_file(picture(0).transpose(stored), format, exif=exif, lossless=True))
    assert images.open(digest).tobytes() == picture(0).tobytes()
    assert images.size(digest) == picture(0).size


def with_a_clear_colour():
    (image := Image.new("P", (2, 2), 0)).putpalette([9, 9, 9])
    return as_file(image, "GIF", transparency=0)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (as_file(Image.new("RGBA", (2, 2), (255, 0, 0, 0))), (255, 255, 255)),
        (as_file(Image.new("RGBA", (2, 2), (0, 0, 255, 51))), (204, 204, 255)),
        (as_file(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
        (with_a_clear_colour(), (255, 255, 255)),
        (as_file(Image.new("L", (2, 2), 77)), (77, 77, 77)),
        (as_file(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (as_file(Image.new("I;16", (2, 2), 77 * 257)), (77, 77, 77)),
        (as_file(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
    ],
    ids=["clear", "faint", "clear grey", "clear palette", "grey", "bilevel", "16 bits", "CMYK"],
)
def test_every_mode_becomes_the_colour_that_is_seen(images, file, colour):
    assert images.open(images.store(file)).getpixel((1, 1)) == colour


def test_a_pillow_image_is_stored_without_loss(images):
    assert images.open(images.store(picture(0))).tobytes() == picture(0).tobytes()


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "is not an image"),
        (b"<html>Not found</html>", "is not an image"),
        (as_file(picture(0), "EPS"), "is not an image"),
        (as_file(picture(0))[:9000], "is damaged"),
        (as_file(picture(0), "JPEG")[:2000], "is damaged"),
        (as_file(Image.new("L", (101, 100))), "101 x 100 pixels, above --image-pixel-limit"),
        (as_file(picture(0)) + bytes(100_000), "above --image-file-limit-mib"),
        (as_file(Image.new("F", (2, 2)), "TIFF"), "32-bit values"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_a_bad_file_is_refused(images, file, cause):
    with pytest.raises(ImageError, match=cause):
        images.store(file)
