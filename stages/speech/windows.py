"""Cuts sound into the windows that Whisper takes, at pauses, so that no word is split."""

from __future__ import annotations

import numpy as np
import soxr
from numpy.typing import NDArray

from orchestrator import InvalidRequest

Samples = NDArray[np.float32]

_FRAMES_A_SECOND = 50
_PAUSE_FRAMES = 10
_SILENCE = 3e-4  # About -70 dB: the deviation of a frame that holds nothing but dither.
_STEADY = 1.25  # Hiss and hum keep their loudness within this ratio, and speech does not.


class Windows:
    """Takes mono sound in parts, and gives windows of at most `size` samples at `sample_rate`.

    The windows are the same however the sound was divided. Those of silence or steady noise
    are left out: Whisper would hear words in them.
    """

    def __init__(self, sample_rate: int, size: int) -> None:
        self._rate = sample_rate
        self._size = size
        self._frame = sample_rate // _FRAMES_A_SECOND
        self._source_rate: float | None = None
        self._resampler: soxr.ResampleStream | None = None
        self._pending: Samples = np.zeros(0, np.float32)

    def feed(self, samples: Samples, sample_rate: float) -> list[Samples]:
        if self._source_rate is None:
            self._source_rate = sample_rate
            if sample_rate != self._rate:
                self._resampler = soxr.ResampleStream(sample_rate, self._rate, 1)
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
        windows = self._add(tail)
        return [*windows, self._pending] if self._audible(self._pending) else windows

    def _add(self, samples: Samples) -> list[Samples]:
        pending = np.concatenate([self._pending, samples])
        windows = []
        while len(pending) > self._size:
            cut = self._quietest(pending[: self._size])
            windows.append(pending[:cut])
            pending = pending[cut:]
        self._pending = pending
        return [window for window in windows if self._audible(window)]

    def _quietest(self, window: Samples) -> int:
        """The middle of the quietest fifth of a second in the window's last third."""
        start = len(window) * 2 // 3
        levels = _smoothed(self._levels(window[start:]))
        return start + (int(levels.argmin()) + _PAUSE_FRAMES // 2) * self._frame

    def _audible(self, window: Samples) -> bool:
        levels = self._levels(window)
        if not (levels > _SILENCE).any():
            return False
        if len(levels) < _FRAMES_A_SECOND:
            return True  # One word can be as even as a hum.
        levels = _smoothed(levels)
        return bool(levels.max() > _STEADY * levels.min())

    def _levels(self, samples: Samples) -> Samples:
        frames = samples[: len(samples) - len(samples) % self._frame].reshape(-1, self._frame)
        levels: Samples = frames.std(axis=1)
        return levels


def _smoothed(levels: Samples) -> NDArray[np.floating]:
    return np.convolve(levels, np.ones(_PAUSE_FRAMES, np.float32), mode="valid")
