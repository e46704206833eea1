"""One process's access to the shared memory of an engine.

All slots lie in one sparse file with no name, which the workers inherit. A writer copies into a
shared mapping. A reader gets views of a lasting *private* mapping, so what it writes nobody else
sees. The kernel's page map tells whether it did write: if not, the view can be passed on by
reference; if so, its private pages are dropped before the slot is read again.
"""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from orchestrator.wire.messages import ArenaSpec, Span

PAGE = mmap.PAGESIZE
_MAP_NORESERVE = 0x4000
# The top byte of a page map entry holds: 0x80 present, 0x40 swapped, 0x20 still the file's page.
_UNWRITTEN = bytes(byte for byte in range(256) if byte & 0x20 or not byte & 0xC0)


class Lease:
    """A hold on one slot, which ends with the last reference to it."""

    __slots__ = ("__weakref__", "arena", "offset", "size")

    def __init__(self, arena: Arena, offset: int, size: int) -> None:
        self.arena = arena
        self.offset = offset
        self.size = size


class Arena:
    def __init__(self, spec: ArenaSpec) -> None:
        self.fd = -1
        if spec.path is not None:
            self.fd = os.open(spec.path, os.O_RDWR | getattr(os, "O_BINARY", 0))
        elif spec.fd >= 0:
            self.fd = os.dup(spec.fd)
        if self.fd >= 0:
            weakref.finalize(self, os.close, self.fd).atexit = False
        # A file that was opened by its name has a position of its own, and needs no `pread`.
        self._seeking = threading.Lock() if spec.path is not None else None
        self._size = spec.size
        self._views = spec.views
        self._viewed: dict[int, Lease] = {}

    @cached_property
    def shared(self) -> mmap.mmap | None:
        return self._map(mmap.MAP_SHARED) if self._views else None

    @cached_property
    def _private(self) -> _PrivateMapping | None:
        memory = self._map(mmap.MAP_PRIVATE | _MAP_NORESERVE) if self._views else None
        return None if memory is None else _PrivateMapping(memory)

    def _map(self, flags: int) -> mmap.mmap | None:
        try:
            memory = mmap.mmap(self.fd, self._size, flags)
        except OSError:  # A limit on address space. Copying still works.
            return None
        memory.madvise(mmap.MADV_DONTDUMP)
        return memory

    def write(self, start: int, data: memoryview) -> None:
        if self.shared is not None:
            self.shared[start : start + len(data)] = data
            return
        done = 0
        while done < len(data):
            if self._seeking is None:
                done += os.pwrite(self.fd, data[done:], start + done)
            else:
                done += self._at(start + done, io.FileIO.write, data[done:])

    def copy(self, span: Span) -> memoryview:
        data = _allocate(span.length)
        done = 0
        while done < span.length:
            if self._seeking is None:
                count = os.preadv(self.fd, [data[done:]], span.start + done)
            else:
                count = self._at(span.start + done, io.FileIO.readinto, data[done:])
            if not count:
                raise OSError("the shared memory ends before the payload does")
            done += count
        return data

    def peek(self, span: Span) -> memoryview:
        """The bytes, with no copy if that can be. They are good only while the slot is held."""
        if self.shared is None:
            return self.copy(span)
        return memoryview(self.shared)[span.start : span.start + span.length]

    def _at(self, position: int, move: Callable[..., Any], data: memoryview) -> int:
        assert self._seeking is not None
        with self._seeking, io.FileIO(self.fd, "r+", closefd=False) as file:
            file.seek(position)
            return int(move(file, data))

    def view(self, lease: Lease) -> memoryview | None:
        """The whole slot, held for as long as any slice of it lives.

        None if the reader must copy instead: a second view would see the first one's writes.
        """
        private = self._private
        if private is None or lease.offset in self._viewed:
            return None
        owner = _block(lease.size).from_buffer(private.memory, lease.offset)
        self._viewed[lease.offset] = lease
        owner.guard = _ViewGuard(private, self._viewed, lease)
        return memoryview(owner).cast("B")

    def locate(self, data: memoryview) -> tuple[Lease, Span] | None:
        """Where `data` lies, if it is part of a view and has not been written to."""
        if not self._viewed or data.readonly or (private := self._private) is None:
            return None
        start = _address(data) - private.address
        if 0 <= start < self._size and not private.written(start, len(data)):
            for lease in reversed(list(self._viewed.values())):
                if lease.offset <= start and start + len(data) <= lease.offset + lease.size:
                    return lease, Span(lease.offset, start, len(data))
        return None


class _PrivateMapping:
    def __init__(self, memory: mmap.mmap) -> None:
        self.memory = memory
        self.address = _address(memory)

    def written(self, start: int, length: int) -> bool:
        """Whether any of these pages may differ from the file's."""
        return not _page_map_works() or _has_private_pages(self.address + start, length)


class _ViewGuard:
    def __init__(self, mapping: _PrivateMapping, viewed: dict[int, Lease], lease: Lease) -> None:
        self._mapping = mapping
        self._viewed = viewed
        self._lease = lease

    def __del__(self) -> None:
        offset, size = self._lease.offset, self._lease.size
        if self._mapping.written(offset, size):
            self._mapping.memory.madvise(mmap.MADV_DONTNEED, offset, size)
        del self._viewed[offset]


def _allocate(size: int) -> memoryview:
    try:
        import numpy  # Its large allocations use huge pages, which halves the time.
    except ModuleNotFoundError:  # A stage's own interpreter need not have it.
        return memoryview(bytearray(size))
    return numpy.empty(size, numpy.uint8).data


@lru_cache(maxsize=256)
def _block(size: int) -> Any:
    return ctypes.c_ubyte * size


def _address(data: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def _has_private_pages(address: int, length: int) -> bool:
    first, last = address // PAGE, (address + length - 1) // PAGE
    wanted = (last - first + 1) * 8
    try:
        fd = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            entries = os.pread(fd, wanted, first * 8)
        finally:
            os.close(fd)
    except OSError:
        return True
    return len(entries) < wanted or bool(entries[7::8].translate(None, _UNWRITTEN))


@lru_cache(maxsize=1)
def _page_map_works() -> bool:
    """Some sandboxes show a page map of zeros, which would hide every write."""
    with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as page:
        page[0] = 1
        return _has_private_pages(_address(page), PAGE)
