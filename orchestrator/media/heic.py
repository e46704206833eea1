"""HEIC, the format of an iPhone's photos. FFmpeg decodes their tiles, but PyAV cannot join them."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import BinaryIO

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")


def is_heic(file: BinaryIO) -> bool:
    file.seek(4)
    return file.read(4) == b"ftyp" and file.read(4) in _BRANDS


@cache
def register_plugin() -> None:
    """Let Pillow open HEIC in this process, if the `heic` extra is installed."""
    with suppress(ImportError):
        from pillow_heif import register_heif_opener

        register_heif_opener()
