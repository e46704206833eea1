"""Reads the forms in which a prompt can hold sound."""

from __future__ import annotations

import io
import os
from numbers import Real
from typing import Any, BinaryIO

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from orchestrator import Audio, InvalidRequest

_FORMS = "an Audio, (samples, sample_rate), a file's path or a file's bytes"
_MAX_CHANNELS = 64
# Playlists and the like are left out: they make FFmpeg open whatever files they name.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,ogg,aac,amr,mov,matroska,asf,avi,mpegts"


def read_audio(source: Any, sample_rate: int) -> NDArray[np.float32]:
    """`source` as mono float32 samples at `sample_rate`."""
    samples, rate = read_mono(source)
    if rate != sample_rate and samples.size:
        samples = soxr.resample(samples, rate, sample_rate)
    return samples


def read_mono(source: Any) -> tuple[NDArray[np.float32], float]:
    """`source` as mono float32 samples, with their own rate."""
    if isinstance(source, Audio):
        return _mono(source.samples), _rate(source.sample_rate)
    if isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], Real):
        return _mono(source[0]), _rate(source[1])
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(source), "The audio's bytes")
    if isinstance(source, str | os.PathLike):
        return _read_file(os.fspath(source))
    raise InvalidRequest(f"Audio must be {_FORMS}, not {type(source).__name__}")


def _rate(rate: Any) -> float:
    if not isinstance(rate, Real) or not 1000 <= float(rate) <= 768_000:
        raise InvalidRequest(f"The sample rate must be from 1000 to 768000 Hz, not {rate!r}")
    return float(rate)


def _mono(samples: Any) -> NDArray[np.float32]:
    try:
        array = np.asarray(samples)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The audio's samples are not an array of numbers: {error}") from None
    if array.dtype in (np.int16, np.int32):
        array = array.astype(np.float32) / -float(np.iinfo(array.dtype).min)
    elif array.dtype.kind != "f":
        raise InvalidRequest(f"Audio samples must be floats, int16 or int32, not {array.dtype}")
    if array.ndim == 2 and array.shape[1] > _MAX_CHANNELS:
        array = array.T  # Channels first, as librosa and torchaudio give them.
    if array.ndim == 2 and 0 < array.shape[1] <= _MAX_CHANNELS:
        array = array.mean(axis=1, dtype=np.float32)
    if array.ndim != 1:
        shape = np.shape(samples)
        raise InvalidRequest(f"Audio samples must be shaped (n,) or (n, channels), not {shape}")
    if not np.isfinite(array).all():
        raise InvalidRequest("The audio's samples hold NaN or infinity")
    return np.ascontiguousarray(array, dtype=np.float32)


def _read_file(path: str) -> tuple[NDArray[np.float32], float]:
    # Opened here and not by FFmpeg, which would take some names for addresses and fetch them.
    name = os.path.expanduser(path)
    if not os.path.isfile(name):
        raise InvalidRequest(f"There is no audio file {path[:200]!r}. Give {_FORMS}.")
    try:
        with open(name, "rb") as file:
            return _decode(file, f"File {path!r}")
    except OSError as error:
        raise InvalidRequest(f"File {path!r} cannot be read: {error.strerror}") from None


def _decode(file: BinaryIO, what: str) -> tuple[NDArray[np.float32], float]:
    try:
        with av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.audio:
                raise InvalidRequest(f"{what}: there is no sound track")
            stream = container.streams.audio[0]
            rate = _rate(stream.rate)
            floats = av.AudioResampler(format="flt", rate=stream.rate)
            parts = [
                _mono(frame.to_ndarray().reshape(frame.samples, -1))
                for decoded in container.decode(stream)
                for frame in floats.resample(decoded)
            ]
    except av.FFmpegError:
        raise InvalidRequest(
            f"{what} cannot be decoded as sound. Give WAV, FLAC, MP3, Ogg, M4A or WebM."
        ) from None
    return np.concatenate(parts) if parts else np.zeros(0, np.float32), rate
