"""Decodes images, and works out the pixels that a viewer would show for one."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, IcoImagePlugin, Image, ImageCms, ImageOps, UnidentifiedImageError

from orchestrator.errors import InvalidRequest
from orchestrator.media import heic
from orchestrator.media.files import DecodeBudget
from orchestrator.wire.values import as_array, is_a

# Every other format that Pillow or one of its plugins knows is read.
_REFUSED_FORMATS = {
    "EPS",  # Pillow runs Ghostscript on it.
    *("BLP", "FITS", "ICNS", "IPTC"),  # They unpack more than their header says.
    *("BUFR", "GRIB", "HDF5", "MPEG", "WMF"),  # Pillow only recognizes them.
}
_MAX_ICON_PIXELS = 2048**2
# What Pillow's readers raise on a damaged file.
_DAMAGED = (
    OSError,
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    EOFError,
    RuntimeError,
    struct.error,
)
# Bytes for each pixel, besides the packed copies that are sent on. Pillow's own image takes 4, and
# some decoders keep whole images of their own.
_WORKING_BYTES = {"WEBP": 12, "AVIF": 8, "HEIF": 12, "JPEG2000": 20}


@contextmanager
def open_image(file: BinaryIO, name: str) -> Iterator[Image.Image]:
    """The image with only its header read. Pillow's errors become `InvalidRequest`."""
    try:
        with _open(file) as image:
            yield image
    except InvalidRequest:
        raise
    except Image.DecompressionBombError as error:
        raise InvalidRequest(f"{name} has too many pixels. Scale it down. {error}") from None
    except UnidentifiedImageError:
        if heic.is_heic(file) and "HEIF" not in Image.ID:
            raise InvalidRequest(
                f"{name} is a HEIC photo. Convert it to JPEG, or run `pip install pillow-heif` "
                "where omni-run is installed and start it again."
            ) from None
        raise InvalidRequest(
            f"{name} cannot be read as an image. Give PNG, JPEG, WebP, AVIF, GIF, BMP or TIFF."
        ) from None
    except _DAMAGED as error:
        raise InvalidRequest(f"{name} cannot be read as an image: {error}") from None


def is_image(file: BinaryIO) -> bool:
    """Whether the file starts as an image does, even as one with too many pixels to decode."""
    try:
        with _open(file):
            return True
    except Image.DecompressionBombError:
        return True
    except _DAMAGED:
        return False


def _open(file: BinaryIO) -> Image.Image:
    _check_icon_size(file)
    Image.init()
    if heic.is_heic(file):
        heic.register_plugin()
    formats = [each for each in Image.ID if each not in _REFUSED_FORMATS]
    formats.sort(key=lambda each: Image.OPEN[each][1] is None)  # Those with no signature go last.
    return Image.open(file, formats=formats)


def _check_icon_size(file: BinaryIO) -> None:
    """Pillow decodes an ICO as it opens it, though the picture inside may be of any size."""
    file.seek(0)
    try:
        file.seek(IcoImagePlugin.IcoFile(file).entry[0].offset)
    except _DAMAGED:
        return  # Not an icon.
    with Image.open(io.BytesIO(file.read()), formats=("PNG", "DIB")) as picture:
        if picture.width * picture.height > _MAX_ICON_PIXELS:
            raise Image.DecompressionBombError(f"An icon may have {_MAX_ICON_PIXELS:,}.")


def read(file: BinaryIO, name: str, budget: DecodeBudget) -> Image.Image:
    """The file's first frame, upright, in the mode that it is stored in."""
    with open_image(file, name) as image:
        pixels = image.width * image.height
        budget.charge(pixels * _WORKING_BYTES.get(str(image.format), 4))
        budget.reserve(pixels * (4 if image.mode[0] in "IF" else len(image.getbands())))
        image.load()
        return upright(image)


def from_value(source: Any, name: str) -> Image.Image:
    """An image from a PIL image, an array or a tensor."""
    if isinstance(source, np.ndarray) or is_a(source, "torch", "Tensor"):
        source = _from_array(source, name)
    if not isinstance(source, Image.Image):
        raise InvalidRequest(
            f"{name} must be a PIL image, an array shaped (height, width, 3), or a file's path, "
            f"bytes or data: URL, not {type(source).__name__}"
        )
    if 0 in source.size:
        raise InvalidRequest(f"{name} has no pixels")
    return source


def upright(image: Image.Image) -> Image.Image:
    """Turned as its EXIF orientation says. Like a viewer, this ignores EXIF that is damaged."""
    with suppress(*_DAMAGED):
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def as_displayed(image: Image.Image, name: str, keep_alpha: bool = False) -> Image.Image:
    """A new image: upright, 8-bit sRGB, and over white unless `keep_alpha` asks for RGBA."""
    image = upright(image)
    profile = image.info.get("icc_profile")
    alpha = None
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if (key := image.info.get("transparency")) is not None:
            alpha = Image.fromarray(values != key).convert("L")
        image = Image.fromarray(_to_8_bits(values, name))
    elif image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
    shown = _to_srgb(image, profile)
    shown.info = {}
    if alpha is not None and keep_alpha:
        shown.putalpha(alpha)
    elif alpha is not None:
        shown.paste("white", mask=ImageOps.invert(alpha))
    return shown


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        mode = {"L": "L", "LA": "L", "CMYK": "CMYK", "LAB": "LAB"}.get(image.mode, "RGB")
        stored = image if image.mode == mode else image.convert(mode)
        # A viewer, too, ignores a profile that is damaged or is for another colour space.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(stored, io.BytesIO(profile), srgb, outputMode="RGB")
            assert shown is not None
            return shown
    return image.convert("RGB")


def _from_array(source: Any, name: str) -> Image.Image:
    try:
        is_mask = str(source.dtype).endswith("bool")
        pixels = as_array(source * 255 if is_mask else source, "its pixels")
    except ValueError as error:
        raise InvalidRequest(f"{name}: {error}") from None
    if pixels.ndim == 3 and pixels.shape[2] > 4 and pixels.shape[0] <= 4:
        pixels = pixels.transpose(1, 2, 0)  # Channels first, as torch has them.
    if not pixels.size or pixels.ndim not in (2, 3) or pixels.shape[2:] > (4,):
        raise InvalidRequest(
            f"{name} must be shaped (height, width) or (height, width, channels), with up to 4 "
            f"channels, not {tuple(source.shape)}"
        )
    pixels = _to_8_bits(pixels, name)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _to_8_bits(values: Any, name: str) -> Any:
    """Only uint8 and uint16 say which value is white. For the rest, take the first of the usual
    ranges that holds the values, or else the values' own range."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.str[1:] == "u2":
        black, white = 0.0, 65535.0
    else:
        black, white = float(values.min()), float(values.max())
        if not np.isfinite([black, white]).all():
            raise InvalidRequest(f"{name} holds NaN or infinity")
        usual = [(0, 1), (-1, 1), (0, 255)] if values.dtype.kind == "f" else [(0, 255), (0, 65535)]
        for low, high in usual:
            slack = (high - low) / 10 if values.dtype.kind == "f" else 0  # Filters overshoot.
            if low - slack <= black and white <= high + slack:
                black, white = low, high
                break
    scaled = values.astype(np.float32)
    scaled -= black
    scaled *= 255 / (white - black or 1)
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
