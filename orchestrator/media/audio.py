"""Decodes sound."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from numbers import Real
from typing import Any, BinaryIO

import av
import numpy as np

from orchestrator.errors import InvalidRequest
from orchestrator.media.containers import frames_of, main_track, open_container
from orchestrator.media.files import WHOLE, DecodeBudget, TimeRange
from orchestrator.wire.values import MAX_CHANNELS, Audio, Video, as_array

_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
_SAMPLE_BYTES = 4
_BLOCK_SAMPLES = 2**17  # Long enough to tell whether two channels are in opposite phase.


def from_value(source: Any, name: str) -> Audio:
    """Sound from an `Audio`, a `Video`'s sound track or `(samples, sample_rate)`, checked."""
    if isinstance(source, Video):
        if source.audio is None:
            raise InvalidRequest(f"{name} holds no sound.")
        source = source.audio
    elif isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], Real):
        try:
            samples = as_array(source[0], "its samples")
            if samples.ndim == 2 and samples.shape[1] > MAX_CHANNELS:
                samples = samples.T  # Channels first, as librosa and torchaudio give them.
            rate: Any = source[1]
            source = Audio(samples, rate)
        except ValueError as error:
            raise InvalidRequest(f"{name}: {error}") from None
    if not isinstance(source, Audio):
        raise InvalidRequest(
            f"{name} must be an Audio, (samples, sample_rate), or a file's path, bytes or "
            f"data: URL, not {type(source).__name__}"
        )
    if not _LOWEST_RATE <= source.sample_rate <= _HIGHEST_RATE:
        raise InvalidRequest(
            f"{name}: the sample rate must be from {_LOWEST_RATE} to {_HIGHEST_RATE} Hz, "
            f"not {source.sample_rate}"
        )
    if not np.isfinite(source.samples).all():
        raise InvalidRequest(f"{name} holds NaN or infinity")
    return source


def read(file: BinaryIO, name: str, budget: DecodeBudget, mono: bool, times: TimeRange) -> Audio:
    if (audio := read_track(file, name, budget, mono=mono, times=times)) is None:
        raise InvalidRequest(f"{name} holds no sound.")
    if times != WHOLE and not len(audio.samples):
        raise InvalidRequest(f"{name} holds no sound from {times[0]:g} s on. Check the times.")
    return audio


def read_track(
    file: BinaryIO,
    name: str,
    budget: DecodeBudget,
    *,
    start_s: float | None = None,
    mono: bool = False,
    times: TimeRange = WHOLE,
) -> Audio | None:
    """A file's main sound track, if it has one, at the rate and channels that it starts with.

    `start_s` is when the file's video starts. The sound is padded or cut to start then too.
    With `mono` it is mixed down as it is decoded, so that a longer recording fits the budget.
    Only the samples within `times` are kept. They are counted, since few formats seek exactly.
    """
    first_s, last_s = times
    error_text = f"{name} cannot be decoded as sound. Give WAV, FLAC, MP3, Ogg, M4A or WebM."
    before = budget.reserved
    with open_container(file, error_text) as container:
        if (track := main_track(container, "audio")) is None:
            return None
        if not track.codec_context or not 0 < track.channels <= MAX_CHANNELS or not track.rate:
            raise InvalidRequest(error_text)
        rate, channels, seconds = track.rate, 1 if mono else track.channels, 0.0
        for packet in container.demux(track):  # Far quicker than decoding, so it can refuse early.
            # A long packet is a gap in the timestamps, which decodes to nothing.
            seconds += min(float((packet.duration or 0) * track.time_base), 1.0)
            if seconds > last_s:
                break
            budget.reserve(before + int((seconds - first_s) * rate) * channels * _SAMPLE_BYTES)
    data = bytearray()  # It grows in place, where joining a list of arrays would take twice this.
    delay_s, decoded = 0.0, 0
    with open_container(file, error_text) as container:
        for frame in _as_floats(frames_of(container, main_track(container, "audio"), error_text)):
            block = Audio(frame.to_ndarray().reshape(frame.samples, -1), frame.sample_rate)
            block = block.mono() if mono else block
            if not data:
                rate, channels = block.sample_rate, 1 if mono else frame.layout.nb_channels
                if start_s is not None and frame.time is not None:
                    delay_s = frame.time - start_s
                silence = max(round(delay_s * rate), 0) * channels * _SAMPLE_BYTES
                budget.reserve(before + silence)
                data = bytearray(silence)
            start, end = (round(min(max(at * rate - decoded, 0), frame.samples)) for at in times)
            part = block.samples[start:end].tobytes()
            budget.reserve(before + len(data) + len(part))
            data += part
            if (decoded := decoded + frame.samples) >= last_s * rate:
                break
    samples = np.frombuffer(data, np.float32).reshape(-1, channels)
    samples = samples[max(round(-delay_s * rate), 0) :]
    return Audio(samples[:, 0] if channels == 1 else samples, rate)


def _as_floats(frames: Iterator[Any]) -> Iterator[Any]:
    """Interleaved float32. Files that were joined, and broadcasts, change their format midway."""
    first = None
    for (_, layout, rate), alike in groupby(frames, _format_of):
        first = first or (layout, rate)
        resampler = av.AudioResampler("flt", *first, frame_size=_BLOCK_SAMPLES)
        for frame in alike:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def _format_of(frame: Any) -> tuple[str, Any, int]:
    return frame.format.name, frame.layout, frame.sample_rate
