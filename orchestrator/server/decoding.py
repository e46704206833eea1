"""Uploaded files as values. A small file may unpack to gigabytes, so all is charged as it grows."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
from PIL import Image, ImageOps

from orchestrator.server.errors import invalid
from orchestrator.wire.values import Audio, Video

Charge = Callable[[int], None]

# Playlists and the like are left out: they make FFmpeg open whatever they name.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,ogg,aac,amr,mov,matroska,avi,mpegts"
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def decode_image(data: bytes, where: str, charge: Charge) -> Image.Image:
    try:
        with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            charge(image.width * image.height * 4)
            return ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        formats = ", ".join(_IMAGE_FORMATS)
        raise invalid(f"{where} can't be read as an image. Send {formats}.", where) from None


def decode_audio(data: bytes, where: str, charge: Charge) -> Audio:
    with _opened(data, where, "sound. Send WAV, FLAC, MP3, Ogg, M4A or WebM") as container:
        if (audio := _sound(container, charge)) is None:
            raise invalid(f"{where} holds no sound.", where)
        return audio


def decode_video(data: bytes, where: str, charge: Charge) -> Video:
    with _opened(data, where, "video. Send MP4 or WebM") as container:
        if not container.streams.video:
            raise invalid(f"{where} holds no video.", where)
        stream, frames = container.streams.video[0], []
        for frame in container.decode(stream):
            charge(frame.width * frame.height * 3)
            frames.append(frame.to_ndarray(format="rgb24"))
        video = Video(np.stack(frames), float(stream.average_rate or stream.guessed_rate or 0))
    with _opened(data, where, "video") as container:
        video.audio = _sound(container, charge)
    return video


DECODERS: dict[str, Callable[[bytes, str, Charge], Any]] = {
    "audio": decode_audio,
    "image": decode_image,
    "video": decode_video,
}


@contextmanager
def _opened(data: bytes, where: str, wanted: str) -> Iterator[Any]:
    try:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            yield container
    except (av.FFmpegError, OSError, ValueError):
        raise invalid(f"{where} can't be read as {wanted}.", where) from None


def _sound(container: Any, charge: Charge) -> Audio | None:
    if not container.streams.audio:
        return None
    floats, parts, rate = av.AudioResampler(format="flt"), [], 0
    for decoded in container.decode(audio=0):
        for frame in floats.resample(decoded):
            parts.append(frame.to_ndarray().reshape(frame.samples, -1))
            charge(parts[-1].nbytes)
            rate = frame.sample_rate
    if not parts:
        return None
    samples: Any = np.concatenate(parts)
    return Audio(samples[:, 0] if samples.shape[1] == 1 else samples, rate)
