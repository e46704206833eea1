"""Reads the images that prompts carry."""

from __future__ import annotations

import io
import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from orchestrator import InvalidRequest


def read_image(source: Any, name: str = "multi_modal_data.image") -> Image.Image:
    """A PIL image, in its own mode, from one, an array, or a file's path or bytes."""
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,):
        source = Image.fromarray(source)
    elif isinstance(source, str | os.PathLike | bytes):
        source = _open(source, name)
    if not isinstance(source, Image.Image):
        raise InvalidRequest(
            f"{name} must be a PIL image, a uint8 array shaped (height, width, 3), "
            f"or a file's path or bytes, not {type(source).__name__}"
        )
    if 0 in source.size:
        raise InvalidRequest(f"{name} has no pixels")
    return source


def _open(source: str | os.PathLike[str] | bytes, name: str) -> Image.Image:
    file = io.BytesIO(source) if isinstance(source, bytes) else os.path.expanduser(source)
    if isinstance(file, str) and not os.path.isfile(file):  # Opening a pipe would block.
        raise InvalidRequest(f"{name}: there is no file {file[:200]!r}")
    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InvalidRequest(f"{name} cannot be read as an image: {error}") from None
