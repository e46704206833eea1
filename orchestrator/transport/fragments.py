"""Messages over TCP, in fragments.

ZeroMQ encrypts a frame in one go, on the thread that all connections share, and silently drops a
connection that sends too large a one. So a large message is announced and then sent in pieces,
and heartbeats and aborts pass between them. Its large buffers follow the message as one *blob*,
which the receiver may put straight into shared memory.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Final, Protocol, TypeVar

from msgspec.structs import replace

from orchestrator.wire import messages as m

T = TypeVar("T")
Parcel = bytes | m.Span

FRAGMENT: Final = 2**18
IN_BLOB: Final = -(2**62)  # A `Span.slot`.
_LARGE = 2**16
_MAPPED = 2**22
_ALIGNMENT = 64
_WHOLE, _ANNOUNCED = b"\0", b"\1"
_SIZES = struct.Struct("<QQ")
_HOLDERS: dict[type, tuple[str, ...]] = {
    m.Run: ("prompt", "inputs", "companions", "meta", "overrides"),
    m.Share: ("run",),
    m.InputChunk: ("chunk",),
    m.EndInput: ("notes",),
    m.RpcRequest: ("arguments",),
    m.Done: ("output",),
    m.End: ("notes",),
    m.Parts: ("parts", "meta", "overrides"),
    m.Chunk: ("chunk",),
    m.RpcReply: ("values",),
    m.Chunks: ("parts", "notes"),
    m.Items: ("parts",),
}


class Malformed(ValueError):
    """A peer has sent what no omni-run would."""


def rewrite(value: T, change: Callable[[Parcel], Parcel]) -> T:
    """A copy of messages, in which each buffer of each payload has been through `change`."""
    given: Any = value
    made, kind = given, type(given)
    if kind is m.Payload:
        if given.buffers:
            made = m.Payload(given.header, tuple(map(change, given.buffers)))
    elif kind is list or kind is tuple:
        made = kind([rewrite(each, change) for each in given])
    elif kind is dict:
        made = {key: rewrite(each, change) for key, each in given.items()}
    elif names := _HOLDERS.get(kind):
        made = replace(given, **{name: rewrite(getattr(given, name), change) for name in names})
    return made  # type: ignore[no-any-return]


class Blob:
    """Gathers the buffers that travel after a message. `take` is a `change` for `rewrite`."""

    def __init__(self, read: Callable[[m.Span], memoryview] | None = None) -> None:
        """With `read`, what is in shared memory travels too: the peer can't see it."""
        self._read = read
        self._parcels: list[Parcel] = []
        self._size = 0

    def take(self, parcel: Parcel) -> Parcel:
        if isinstance(parcel, m.Span):
            length, travels = parcel.length, self._read is not None and parcel.store is None
        else:
            length, travels = len(parcel), len(parcel) >= _LARGE
        if not travels:
            return parcel
        if padding := -self._size % _ALIGNMENT:
            self._parcels.append(bytes(padding))
        self._parcels.append(parcel)
        self._size += padding + length
        return m.Span(IN_BLOB, self._size - length, length)

    def frames(self, header: bytes) -> Iterator[bytes | memoryview]:
        if not self._size and len(header) < FRAGMENT:
            yield _WHOLE + header
            return
        yield _ANNOUNCED + _SIZES.pack(len(header), self._size)
        for parcel in (header, *self._parcels):
            if not isinstance(parcel, m.Span):
                view = memoryview(parcel)
                yield from (view[at : at + FRAGMENT] for at in range(0, len(view), FRAGMENT))
                continue
            assert self._read is not None
            for at in range(0, parcel.length, FRAGMENT):
                length = min(FRAGMENT, parcel.length - at)
                yield self._read(m.Span(parcel.slot, parcel.start + at, length))


class Landing(Protocol):
    """Where a blob is put."""

    def write(self, at: int, data: memoryview) -> None: ...

    def parcel(self, start: int, length: int) -> Parcel: ...


class HeapLanding:
    def __init__(self, size: int) -> None:
        self._data = memoryview(bytearray(size) if size <= _MAPPED else _mapping(size))

    def write(self, at: int, data: memoryview) -> None:
        self._data[at : at + len(data)] = data

    def parcel(self, start: int, length: int) -> Parcel:
        return self._data[start : start + length]  # type: ignore[return-value]


def _mapping(size: int) -> mmap.mmap:
    """It takes pages as the bytes come, so an announcement alone costs no memory."""
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise Malformed(f"there is no memory for a message of {size:,} bytes") from None
    with suppress(AttributeError, OSError):  # Faults on small pages would cost more than the copy.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Arrival:
    """A whole message, still encoded, and its blob."""

    def __init__(self, header: Any, landing: Landing | None = None, size: int = 0) -> None:
        self.header = header
        self.landing = landing
        self.size = size

    def restore(self, messages: T) -> T:
        """Point the decoded messages at their buffers."""
        return messages if self.landing is None else rewrite(messages, self._restored)

    def _restored(self, parcel: Parcel) -> Parcel:
        if not isinstance(parcel, m.Span) or parcel.slot != IN_BLOB:
            return parcel
        if min(parcel.start, parcel.length) < 0 or parcel.start + parcel.length > self.size:
            raise Malformed("a buffer lies outside its message")
        assert self.landing is not None
        return self.landing.parcel(parcel.start, parcel.length)


class Assembler:
    """Puts one connection's frames together."""

    def __init__(self, land: Callable[[int], Landing] = HeapLanding) -> None:
        self._land = land
        self._arrival: Arrival | None = None
        self._header_left = self._written = 0

    @property
    def midway(self) -> bool:
        return self._arrival is not None

    def feed(self, frame: memoryview) -> Arrival | None:
        if len(frame) > FRAGMENT:
            raise Malformed("a frame is too large")
        if (arrival := self._arrival) is None:
            return self._begin(frame)
        if len(frame) > (self._header_left or arrival.size - self._written):
            raise Malformed("a message is longer than announced")
        if self._header_left:
            arrival.header += frame
            self._header_left -= len(frame)
        elif arrival.landing is not None:
            arrival.landing.write(self._written, frame)
            self._written += len(frame)
        if self._header_left or self._written < arrival.size:
            return None
        self._arrival = None
        return arrival

    def _begin(self, frame: memoryview) -> Arrival | None:
        if frame[:1] == _WHOLE:
            return Arrival(frame[1:])
        if frame[:1] != _ANNOUNCED or len(frame) != 1 + _SIZES.size:
            raise Malformed("a frame is of no known kind")
        self._header_left, size = _SIZES.unpack(frame[1:])
        if not self._header_left:
            raise Malformed("an empty message was announced")
        self._arrival = Arrival(bytearray(), self._land(size) if size else None, size)
        self._written = 0
        return None


def parcels(messages: Iterable[Any]) -> list[Parcel]:
    """Every buffer of every payload."""
    found: list[Parcel] = []
    rewrite(list(messages), lambda parcel: found.append(parcel) or parcel)  # type: ignore[func-returns-value]
    return found
