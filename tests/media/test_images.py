"""A stage sees the pixels that a viewer shows, by whichever way the image came."""

import base64
import io
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from orchestrator import InvalidRequest, Request, Stage, decode_media, encode_media
from orchestrator.media.encoding import encode_image
from orchestrator.media.probe import kinds_in
from orchestrator.testing import run_stage
from support.media import BLUE, GREEN, RED, WHITE, assert_looks_like, image_file, quarters

RAMP = np.tile(np.linspace(20, 235, 16).astype(np.uint8), (16, 1))
GREY = RAMP[..., None].repeat(3, 2)


class Look(Stage):
    def process(self, request):
        return [np.asarray(image) for image in request.media("image")]


def oriented(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def swapped_profile():
    """sRGB with its red and blue exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def palette_with_clear_red():
    image = Image.fromarray(np.array([[0, 1], [2, 3]], np.uint8).repeat(16, 0).repeat(32, 1))
    image.putpalette([*RED, *GREEN, *BLUE, *WHITE])
    return image


def over_white(pixels, alpha):
    return pixels * (alpha / 255) + (255 - alpha)


CLEAR_RED = np.where((quarters() == RED).all(-1, keepdims=True), 255, quarters())
FILES = {
    "16-bit-png": (image_file(RAMP.astype(np.uint16) * 257), GREY),
    "16-bit-pgm": (image_file(RAMP.astype(np.uint16) * 257, "PPM"), GREY),
    "big-endian-tiff": (image_file((RAMP.astype(np.uint16) * 257).astype(">u2"), "TIFF"), GREY),
    "float-tiff": (image_file(RAMP.astype(np.float32) / 255, "TIFF"), GREY),
    "exif-jpeg": (
        image_file(quarters(), "JPEG", exif=oriented(6), quality=95),
        np.rot90(quarters(), -1),
    ),
    "exif-tiff": (image_file(quarters(), "TIFF", exif=oriented(8)), np.rot90(quarters())),
    "exif-mirrored-png": (image_file(quarters(), exif=oriented(2)), quarters()[:, ::-1]),
    "damaged-exif": (image_file(quarters(), exif=b"Exif\0\0nonsense"), quarters()),
    "alpha": (
        image_file(np.dstack([quarters(), np.full((32, 64), 51, np.uint8)])),
        over_white(quarters(), 51),
    ),
    "grey-alpha": (image_file(np.dstack([RAMP, RAMP * 0 + 102])), over_white(GREY, 102)),
    "clear-palette": (image_file(palette_with_clear_red(), "GIF", transparency=0), CLEAR_RED),
    "clear-colour": (image_file(quarters(), transparency=RED), CLEAR_RED),
    "cmyk": (
        image_file(Image.fromarray(quarters()).convert("CMYK"), "JPEG", quality=95),
        quarters(),
    ),
    "icc": (image_file(quarters(), icc_profile=swapped_profile()), quarters()[..., ::-1]),
    "damaged-icc": (image_file(quarters(), icc_profile=b"nonsense"), quarters()),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_looks_the_same_by_every_way(name, tmp_path):
    data, shown = FILES[name]
    (path := tmp_path / "picture.wav").write_bytes(data)
    url = f"data:text/plain;base64,{base64.b64encode(data).decode()}"
    ways = [str(path), data, url, Image.open(io.BytesIO(data))]
    (result,) = run_stage(Look(), [{"multi_modal_data": {"image": ways}}])
    by_hand = Request(Image.open(io.BytesIO(data))).media("image")
    assert len(result.value) == 4 and len(by_hand) == 1
    for found in [*result.value, *by_hand, decode_media("image", by_hand[0])]:
        assert_looks_like(found, shown, within=3)


@pytest.mark.parametrize("name", ["16-bit-png", "exif-jpeg", "alpha", "cmyk", "icc"])
def test_an_image_that_a_stage_hands_on_is_saved_as_it_looks(name):
    data, shown = FILES[name]
    with Image.open(io.BytesIO(data)) as image:
        for saved in (
            encode_media(image),
            encode_image(image, "jpeg"),
            encode_image(image, "webp"),
        ):
            assert_looks_like(decode_media("image", saved), shown, within=15)


@pytest.mark.parametrize(
    "array",
    [
        GREY,
        RAMP,
        RAMP[..., None],
        GREY.astype(np.int64),
        GREY.astype(np.uint16) * 257,
        GREY / 255,
        GREY / 127.5 - 1,
        GREY.astype(np.float32),
        torch.from_numpy(GREY / 255).permute(2, 0, 1),
    ],
)
def test_arrays_in_their_usual_ranges(array):
    np.testing.assert_array_equal(decode_media("image", array), GREY)


@pytest.mark.parametrize("mode", ["1", "P", "PA", "La", "RGBa", "RGBX", "YCbCr", "HSV", "LAB"])
def test_every_mode_becomes_rgb(mode):
    image = Image.new("RGB", (2, 2), WHITE).convert({"La": "LA", "RGBa": "RGBA"}.get(mode, mode))
    assert_looks_like(decode_media("image", image.convert(mode)), np.full((2, 2, 3), 255))


def test_a_large_image_crosses_whole():
    pixels = np.random.default_rng(0).integers(0, 256, (1001, 701, 3), np.uint8)
    (result,) = run_stage(Look(), [Image.fromarray(pixels)])
    np.testing.assert_array_equal(result.value[0], pixels)


def test_alpha_can_be_kept_and_the_given_image_is_left_alone():
    given = Image.new("RGBA", (2, 2), (*RED, 0))
    assert Request(given).media("image", keep_alpha=True)[0].getpixel((0, 0)) == (*RED, 0)
    assert Request(given).media("image")[0].getpixel((0, 0)) == WHITE
    assert given.getpixel((0, 0)) == (*RED, 0)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, {}) for form in ("PCX", "SGI", "DDS", "DIB", "TGA")),
        *(("ICO", {"sizes": [(64, 64)], "bitmap_format": inner}) for inner in ("png", "bmp")),
    ],
)
def test_rarer_formats_are_read(form, options):
    data = image_file(quarters(64, 64), form, **options)
    assert kinds_in(io.BytesIO(data)) == ["image"]
    np.testing.assert_array_equal(decode_media("image", data), quarters(64, 64))


def icon_around(png):
    """Its directory says that the picture is 16 by 16."""
    return struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(png), 22) + png


def claiming(side):
    header = image_file(quarters(), "BMP")
    return header[:18] + struct.pack("<ii", side, side) + header[26:]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"not a picture", r"image\[1\] cannot be read as an image. Give PNG"),
        (image_file(quarters(), "JPEG")[:-40], "cannot be read as an image: .*truncated"),
        (image_file(quarters(), "EPS"), "cannot be read as an image"),
        (image_file(quarters(), "AVIF")[:-30] + bytes(30), "cannot be read as an image"),
        (claiming(60_000), "too many pixels"),
        (icon_around(image_file(Image.new("1", (4000, 4000)))), "too many pixels"),
        ("gone.png", "no file 'gone.png'"),
        ("https://localhost/a.png", "download the file first"),
        ("data:image/png,abc", "must be data:TYPE;base64,DATA"),
        (np.zeros((9, 9, 9)), "must be shaped"),
        (np.full((2, 2), np.nan), "NaN"),
        (Image.new("RGB", (0, 3)), "no pixels"),
        ({1, 2}, "not set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_refused_by_its_place(source, words):
    with pytest.raises(InvalidRequest, match=words):
        Request(prompt={"multi_modal_data": {"image": [GREY, source]}}).media("image")


def test_a_prompt_without_media_has_none_and_its_text_is_never_a_path(tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILES["alpha"][0])
    assert Request(str(path)).media("image") == []
    with pytest.raises(ValueError, match="Did you mean 'image'"):
        Request("hi").media("images")
