"""Cuts sound into the windows that Whisper takes, at pauses, so that no word is split."""

from __future__ import annotations

import numpy as np
import soxr

from orchestrator import InvalidRequest

from .vad import SAMPLE_RATE, Samples, find_speech

_LEVEL_FRAME = SAMPLE_RATE // 50
_PAUSE_FRAMES = 10
_MARGIN = SAMPLE_RATE // 2  # What is kept around speech, for the soft starts and ends of words.


class Windows:
    """Takes mono sound in parts, and gives windows of at most `size` samples at `SAMPLE_RATE`.

    The windows are the same however the sound was divided. They hold only its speech: in silence
    or noise Whisper makes words up, and at a long pause it often stops.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._source_rate: float | None = None
        self._resampler: soxr.ResampleStream | None = None
        self._pending: Samples = np.zeros(0, np.float32)

    def feed(self, samples: Samples, sample_rate: float) -> list[Samples]:
        if self._source_rate is None:
            self._source_rate = sample_rate
            if sample_rate != SAMPLE_RATE:
                self._resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1)
        elif sample_rate != self._source_rate:
            raise InvalidRequest(
                f"The sample rate changed from {self._source_rate:g} to {sample_rate:g} Hz "
                "within one stream"
            )
        return self._add(self._resampler.resample_chunk(samples) if self._resampler else samples)

    def flush(self) -> list[Samples]:
        """What is left at the end of the sound."""
        tail = np.zeros(0, np.float32)
        if self._resampler:
            tail = self._resampler.resample_chunk(tail, last=True)
        return self._add(tail) + _speech_only([self._pending])

    def _add(self, samples: Samples) -> list[Samples]:
        pending = np.concatenate([self._pending, samples])
        windows = []
        while len(pending) > self._size:
            cut = _quietest(pending[: self._size])
            windows.append(pending[:cut])
            pending = pending[cut:]
        self._pending = pending
        return _speech_only(windows)


def _quietest(window: Samples) -> int:
    """The middle of the quietest fifth of a second in the window's last third."""
    start = len(window) * 2 // 3
    count = (len(window) - start) // _LEVEL_FRAME
    levels = window[start : start + count * _LEVEL_FRAME].reshape(count, -1).std(axis=1)
    smoothed = np.convolve(levels, np.ones(_PAUSE_FRAMES, np.float32), mode="valid")
    return start + (int(smoothed.argmin()) + _PAUSE_FRAMES // 2) * _LEVEL_FRAME


def _speech_only(windows: list[Samples]) -> list[Samples]:
    """The windows that hold speech, without what is far from it, and brought to full scale."""
    found = []
    for window in windows:
        keep = np.zeros(len(window), bool)
        for start, end in find_speech(window):
            keep[max(0, start - _MARGIN) : end + _MARGIN] = True
        if (speech := window[keep]).any():
            found.append(speech / np.abs(speech).max())
    return found
