"""The value types that omni-run adds to Python's, NumPy's and torch's."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(eq=False)
class Audio:
    """Sound: float32 samples from -1 to 1, shaped `(n,)` or `(n, channels)`."""

    samples: NDArray[np.float32]
    sample_rate: int


@dataclass(eq=False)
class Video:
    """Moving pictures: uint8 RGB frames, shaped `(n, height, width, 3)`."""

    frames: NDArray[np.uint8]
    fps: float
    audio: Audio | None = None


@dataclass
class Output:
    """A result with notes: `meta` reaches the caller and the readers, and `params` overrides the
    readers' sampling parameters for this request."""

    value: Any
    meta: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
