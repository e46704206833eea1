"""Sound and pictures in the formats that OpenAI's clients ask for."""

from __future__ import annotations

import base64
import io
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import Image

from orchestrator.wire.media import FORMATS
from orchestrator.wire.values import Audio

PCM_RATE = 24000  # Raw PCM has no header, so it is always OpenAI's: mono, 16 bits, this rate.
_UNKNOWN_LENGTH = 2**32 - 1


@dataclass(frozen=True)
class _Format:
    media_type: str
    container: str
    codec: str
    rates: tuple[int, ...] = ()  # Those that it can hold, if not all. The first stands in.


_MPEG_RATES = (48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000)
AUDIO_FORMATS = {
    "mp3": _Format("audio/mpeg", "mp3", "libmp3lame", _MPEG_RATES),
    "wav": _Format("audio/wav", "s16le", "pcm_s16le"),
    "pcm": _Format("audio/pcm", "s16le", "pcm_s16le", (PCM_RATE,)),
    "flac": _Format("audio/flac", "flac", "flac"),
    "opus": _Format("audio/ogg", "ogg", "libopus", (48000,)),
    "aac": _Format("audio/aac", "adts", "aac", _MPEG_RATES),
}
IMAGE_FORMATS = ("png", "jpeg", "webp")


class AudioEncoder:
    """One file, made piece by piece: what `add` and `finish` return, joined in order."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._format = AUDIO_FORMATS[name]
        self._sink = _Sink()
        self._container: Any = None
        self._stream: Any = None
        self._position = 0

    def add(self, audio: Audio) -> bytes:
        planes = np.nan_to_num(np.atleast_2d(audio.samples.T)).clip(-1, 1)
        if len(planes) > (1 if self._name == "pcm" else 2):
            planes = planes.mean(axis=0, keepdims=True)
        layout = "mono" if len(planes) == 1 else "stereo"
        if self._container is None:
            self._open(audio.sample_rate, layout)
        if planes.size:
            frame = av.AudioFrame.from_ndarray(planes.copy(), format="fltp", layout=layout)
            frame.sample_rate, frame.pts = audio.sample_rate, self._position
            frame.time_base = Fraction(1, audio.sample_rate)
            self._position += frame.samples
            self._container.mux(self._stream.encode(frame))
        return self._sink.take()

    def finish(self) -> bytes:
        if self._container is None:
            self._open(PCM_RATE, "mono")
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._sink.take()

    def _open(self, rate: int, layout: str) -> None:
        kind = self._format
        rate = rate if rate in kind.rates or not kind.rates else kind.rates[0]
        file: Any = self._sink
        self._container = av.open(file, "w", kind.container, options={"flush_packets": "1"})
        self._stream = self._container.add_stream(kind.codec, rate=rate, layout=layout)
        self._container.start_encoding()
        if self._name == "wav":
            self._sink.write(_wav_header(rate, 1 if layout == "mono" else 2))


class _Sink:
    """It can't seek, which tells FFmpeg that what it has written is gone."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


def _wav_header(rate: int, channels: int) -> bytes:
    layout = struct.pack("<IHHIIHH", 16, 1, channels, rate, rate * channels * 2, channels * 2, 16)
    length = struct.pack("<I", _UNKNOWN_LENGTH)
    return b"RIFF%bWAVEfmt %bdata%b" % (length, layout, length)


def encode_audio(audio: Audio, name: str) -> bytes:
    """A whole file. Unlike a streamed one, a WAV then states its length."""
    if name == "wav":
        return FORMATS["audio"][1](audio)
    encoder = AudioEncoder(name)
    return encoder.add(audio) + encoder.finish()


def encode_image(image: Image.Image, name: str = "png", quality: int = 100) -> bytes:
    if name == "png":
        return FORMATS["image"][1](image)
    keeps_alpha = name == "webp" and image.has_transparency_data
    file = io.BytesIO()
    image.convert("RGBA" if keeps_alpha else "RGB").save(file, name, quality=quality)
    return file.getvalue()


def image_url(image: Image.Image, name: str = "png", quality: int = 100) -> str:
    data = base64.b64encode(encode_image(image, name, quality))
    return f"data:image/{name};base64,{data.decode()}"
