"""The value types that omni-run adds to Python's, NumPy's and torch's."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_CHANNELS = 64
# How much of each channel a player mixes into mono, for 5.1 and 7.1 in WAV's order of channels:
# front left and right, centre, low frequencies, and then the surrounds.
_SURROUND_GAINS = {6: (0.707, 0.707, 1, 0, 0.5, 0.5), 8: (0.707, 0.707, 1, 0, 0.5, 0.5, 0.5, 0.5)}


@dataclass(eq=False)
class Audio:
    """Sound: float32 samples from -1 to 1, shaped `(n,)` or `(n, channels)`.

    Other floats, lists and tensors are converted, and 8, 16 and 32-bit PCM is scaled.
    """

    samples: NDArray[np.float32]
    sample_rate: int

    def __post_init__(self) -> None:
        self.samples = _as_samples(self.samples)
        rate = _positive(self.sample_rate, "Audio's sample_rate", 24000)
        if not rate.is_integer():
            raise ValueError(f"Audio's sample_rate must be a whole number, not {rate}")
        self.sample_rate = int(rate)

    def mono(self) -> Audio:
        """This sound mixed down to one channel, shaped `(n,)`.

        A channel that was wired in opposite phase is inverted first, or it would cancel the rest.
        """
        import numpy as np

        if self.samples.ndim == 1:
            return self
        channels = self.samples.shape[1]
        gains = np.array(_SURROUND_GAINS.get(channels, [1] * channels), np.float32)
        gains /= gains.sum()
        products = self.samples.T @ self.samples
        for index in range(1, channels):
            earlier = gains[:index]
            energy = (earlier @ products[:index, :index] @ earlier) * products[index, index]
            if earlier @ products[:index, index] < -0.5 * np.sqrt(abs(energy)):
                gains[index] *= -1
        return Audio(self.samples @ gains, self.sample_rate)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Audio):
            return NotImplemented
        return self.sample_rate == other.sample_rate and _same(self.samples, other.samples)


@dataclass(eq=False)
class Video:
    """Moving pictures: uint8 RGB frames, shaped `(n, height, width, 3)`.

    Lists of frames or of PIL images and tensors are converted, and floats from 0 to 1 are scaled.
    """

    frames: NDArray[np.uint8]
    fps: float
    audio: Audio | None = None

    def __post_init__(self) -> None:
        self.frames = _as_frames(self.frames)
        self.fps = _positive(self.fps, "Video's fps", 24)
        if not isinstance(self.audio, Audio | None):
            raise ValueError(
                f"Video's audio is a {type(self.audio).__name__}; "
                "wrap it as Audio(samples, sample_rate)"
            )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Video):
            return NotImplemented
        alike = self.fps == other.fps and self.audio == other.audio
        return alike and _same(self.frames, other.frames)


@dataclass
class Output:
    """A stage's result with extras: `meta` reaches the caller and the next stages, and `params`
    overrides those stages' sampling parameters for this request."""

    value: Any
    meta: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)


class Drop:
    """Returned or yielded by a stage: the request ends here, and has not failed.

    In a `for_each` stage, only the item leaves its list.
    """

    def __init__(self, reason: str) -> None:
        if not isinstance(reason, str) or not reason:
            raise TypeError(f"Drop takes a reason, such as Drop('too short'), not {reason!r}")
        self.reason = reason

    def __repr__(self) -> str:
        return f"Drop({self.reason!r})"


def is_a(value: Any, library: str, name: str) -> bool:
    """`isinstance` for a library's class, without importing the library."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, vars(module).get(name, ()))


def _same(left: NDArray[Any], right: NDArray[Any]) -> bool:
    import numpy as np

    return np.array_equal(left, right, equal_nan=True)


def _positive(number: Any, what: str, example: int) -> float:
    try:
        if not isinstance(number, bool | str | bytes) and 0 < float(number) < math.inf:
            return float(number)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{what} must be a positive number, such as {example}, not {number!r:.40}")


def as_array(data: Any, what: str) -> NDArray[Any]:
    import numpy as np

    if is_a(data, "torch", "Tensor"):
        data = data.detach().cpu()
        data = data.float() if data.is_floating_point() else data  # NumPy has no bfloat16.
        data = data.numpy()
    try:
        array = np.asarray(data)
    except ValueError:
        raise ValueError(f"{what} differ in size; make them all alike") from None
    if array.dtype.kind not in "fiu":
        found = f"{array.dtype} values" if array.ndim else f"a {type(data).__name__}"
        raise ValueError(f"{what} must be an array of numbers, not {found}; decode them first")
    return array


def _as_samples(data: Any) -> NDArray[np.float32]:
    import numpy as np

    samples = as_array(data, "Audio's samples")
    shape = samples.shape
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and not 0 < shape[1] <= MAX_CHANNELS):
        advice = "transpose them with .T" if samples.ndim == 2 else "squeeze or reshape them"
        raise ValueError(
            f"Audio's samples must be shaped (n,) or (n, channels), not {shape}; {advice}"
        )
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    pcm = {"u1": (128, 2**7), "i1": (0, 2**7), "i2": (0, 2**15), "i4": (0, 2**31)}
    zero, full = pcm.get(samples.dtype.str[1:], (0, 1))
    scaled = (samples.astype(np.float32) - np.float32(zero)) / np.float32(full)
    if scaled.size and np.abs(scaled).max() > 1:
        raise ValueError(
            f"Audio's samples are {samples.dtype} values beyond -1 to 1; "
            "pass floats, or PCM as an int16 array"
        )
    return scaled.astype(np.float32, copy=False)


def _as_frames(data: Any) -> NDArray[np.uint8]:
    import numpy as np

    frames = as_array(data, "Video's frames")
    if frames.ndim != 4 or frames.shape[3] != 3:
        raise ValueError(
            f"Video's frames must be shaped (n, height, width, 3), not {frames.shape}; "
            "stack RGB frames, with the channels last"
        )
    if frames.dtype == np.uint8:
        return frames
    scaled = np.rint(frames * 255.0) if frames.dtype.kind == "f" else frames
    if scaled.size and not 0 <= scaled.min() <= scaled.max() <= 255:
        raise ValueError(
            f"Video's frames are {frames.dtype} values from {frames.min()} to {frames.max()}; "
            "pass uint8, or floats from 0 to 1"
        )
    return scaled.astype(np.uint8)
