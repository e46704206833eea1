"""PIL images, taken apart for the codec and put together again.

An opened file arrives as a plain `Image` of its current frame: the file itself stays behind.
"""

from __future__ import annotations

from numbers import Rational
from typing import Any

from PIL import Image

from orchestrator.wire.errors import Unencodable, subclass_error

_STRIP_PIXELS = 2**18


def flatten(image: Image.Image) -> dict[str, Any]:
    kind = type(image)
    if kind is not Image.Image and not kind.format:
        raise subclass_error(kind, "make it a plain image with .copy()")
    try:
        image.load()
        pixels = _pixels(image)
    except (OSError, ValueError, AssertionError) as error:  # Pillow asserts on a closed file.
        reason = str(error) or "its file is closed"
        raise Unencodable(f"is an image whose pixels cannot be read: {reason}") from None
    parts = {
        "mode": image.mode,
        "size": list(image.size),
        "info": {key: _plain(item) for key, item in image.info.items()},
        "buffer": memoryview(pixels),
    }
    if image.palette is not None and image.mode in ("P", "PA"):
        parts["palette"] = [bytes(image.getpalette(None) or ()), image.palette.mode]
    return parts


def _pixels(image: Image.Image) -> bytes | bytearray:
    """`tobytes`, in strips: for a whole image it would hold its result twice."""
    rows = max(_STRIP_PIXELS // max(image.width, 1), 1)
    if image.height <= rows:
        return image.tobytes()
    pixels = bytearray()
    for top in range(0, image.height, rows):
        pixels += image.crop((0, top, image.width, min(top + rows, image.height))).tobytes()
    return pixels


def rebuild(parts: dict[str, Any]) -> Image.Image:
    # Copied, because Pillow treats an image over foreign memory as read-only.
    image = Image.frombytes(parts["mode"], tuple(parts["size"]), parts["buffer"])
    if "palette" in parts:
        image.putpalette(*parts["palette"])
    image.info = parts["info"]
    return image


def _plain(item: Any) -> Any:
    """Pillow's readers put types of their own in `info`, which the user never chose."""
    if type(item) is tuple:
        return tuple(map(_plain, item))
    if type(item) is set:  # An icon's sizes.
        return list(item)
    if not type(item).__module__.startswith("PIL."):
        return item
    if isinstance(item, Image.Exif):
        return item.tobytes()
    if isinstance(item, str):
        return str(item)
    return float(item) if isinstance(item, Rational) else item
