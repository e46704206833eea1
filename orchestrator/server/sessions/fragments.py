"""The `moof` and `mdat` boxes of a fragmented MP4 (ISO/IEC 14496-12, section 8.8).

FFmpeg's muxer keeps a fragment until the next begins, and PyAV can't make it flush. A step's video
must not wait for the next step, so PyAV writes the header and encodes, and this frames the packets.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

_START_CODE = re.compile(b"\x00?\x00\x00\x01")
_BASE_IS_MOOF = 0x020000
_VERSION_1 = 0x01000000
_OFFSET_DURATIONS_SIZES_FLAGS = 0x000701
_SYNC, _DEPENDENT = 0x02000000, 0x01010000


class Sample(NamedTuple):
    data: bytes
    duration: int  # In its track's time scale.
    is_key: bool = True


def fragment(number: int, track: int, start: int, samples: Sequence[Sample]) -> bytes:
    """One track's run of samples, of which the first is due at `start`."""
    rows = b"".join(
        struct.pack(">III", each.duration, len(each.data), _SYNC if each.is_key else _DEPENDENT)
        for each in samples
    )

    def moof(offset: int) -> bytes:
        run = struct.pack(">IIi", _OFFSET_DURATIONS_SIZES_FLAGS, len(samples), offset)
        traf = _box(
            b"traf",
            _box(b"tfhd", struct.pack(">II", _BASE_IS_MOOF, track)),
            _box(b"tfdt", struct.pack(">IQ", _VERSION_1, start)),
            _box(b"trun", run, rows),
        )
        return _box(b"moof", _box(b"mfhd", struct.pack(">II", 0, number)), traf)

    return moof(len(moof(0)) + 8) + _box(b"mdat", *(each.data for each in samples))


def length_prefixed(packet: bytes) -> bytes:
    """An H.264 encoder marks its units with start codes, and MP4 with their lengths."""
    return b"".join(struct.pack(">I", len(unit)) + unit for unit in _START_CODE.split(packet)[1:])


def _box(kind: bytes, *parts: bytes) -> bytes:
    return b"".join((struct.pack(">I", 8 + sum(map(len, parts))), kind, *parts))
