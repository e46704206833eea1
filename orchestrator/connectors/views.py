"""Views of shared memory that a stage may write to, with nobody else seeing it.

They are cut from one lasting *private* mapping. The kernel's page map tells whether a view was
written to: if not, it can be passed on by reference; if so, its private pages are dropped before
that memory is read again. A view covers only the pages of one payload, so its cost does not depend
on the size of the slot that it lies in.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
import threading
import weakref
from collections import deque
from functools import cache, lru_cache
from typing import Any, Generic, TypeVar

Lease = TypeVar("Lease")  # Whatever keeps a slot from being reused.

PAGE = mmap.PAGESIZE
# The top byte of a page map entry holds: 0x80 present, 0x40 swapped, 0x20 still the file's page.
_UNWRITTEN = bytes(byte for byte in range(256) if byte & 0x20 or not byte & 0xC0)


class Views(Generic[Lease]):
    def __init__(self, private_mapping: mmap.mmap) -> None:
        self.lock = threading.Lock()
        self._memory = private_mapping
        self._address = _address(private_mapping)
        self._starts: list[int] = []  # Of the open views, in order. No two share a page.
        self._open: dict[int, tuple[int, weakref.ref[Lease]]] = {}  # By start: the end and lease.
        self._closed = deque[int]()  # Their starts. A finalizer can't take the lock, so it appends.

    def open(self, lease: Lease, start: int, end: int) -> memoryview | None:
        """These bytes of the file. The lease is held for as long as any slice of them lives.

        None if another view has one of their pages, as each would see the other's writes.
        """
        first, last = start // PAGE * PAGE, -(-end // PAGE) * PAGE
        with self.lock:
            at = self._count_before(last)
            if at and self._open[self._starts[at - 1]][0] > first:
                return None
            owner = _block(last - first).from_buffer(self._memory, first)
            self._starts.insert(at, first)
            self._open[first] = last, weakref.ref(lease)
            owner.guard = _ViewGuard(self, lease, first, last - first)
        return memoryview(owner).cast("B")[start - first : end - first]

    def locate(self, data: memoryview) -> tuple[Lease, int] | None:
        """The lease and the file offset of `data`, if it lies in a view and is unwritten."""
        if data.readonly or not self._open:
            return None
        start = _address(data) - self._address
        with self.lock:
            if not (at := self._count_before(start + 1)):
                return None
            end, held = self._open[self._starts[at - 1]]
        if start + len(data) > end or _may_be_written(self._address + start, len(data)):
            return None
        return None if (lease := held()) is None else (lease, start)

    def close(self, start: int, length: int) -> None:
        if _may_be_written(self._address + start, length):
            unlock_pages(self._memory, start, length)  # The kernel won't drop locked pages.
            self._memory.madvise(mmap.MADV_DONTNEED, start, length)
        self._closed.append(start)

    def _count_before(self, offset: int) -> int:
        """How many open views start before this offset."""
        while self._closed:
            del self._open[start := self._closed.popleft()]
            del self._starts[bisect.bisect_left(self._starts, start)]
        return bisect.bisect_left(self._starts, offset)


class _ViewGuard:
    """Lives as long as one view, and keeps its slot leased."""

    def __init__(self, views: Views[Lease], lease: Lease, start: int, length: int) -> None:
        self._views, self._lease, self._pages = views, lease, (start, length)

    def __del__(self) -> None:
        self._views.close(*self._pages)


def unlock_pages(memory: mmap.mmap, start: int, length: int) -> None:
    """Undo a stage's `mlock` or `mlockall` for this part of a mapping."""
    _libc().munlock(ctypes.c_void_p(_address(memory) + start), ctypes.c_size_t(length))


@cache
def page_map_works() -> bool:
    """gVisor has no page map, and some sandboxes show one of zeros, which would hide all writes."""
    with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as page:
        page[0] = 1
        return bool(_has_private_pages(_address(page), PAGE))


def _may_be_written(address: int, length: int) -> bool:
    return _has_private_pages(address, length) is not False


def _has_private_pages(address: int, length: int) -> bool | None:
    """None if the page map can't be read."""
    first, last = address // PAGE, (address + length - 1) // PAGE
    wanted = (last - first + 1) * 8
    try:
        fd = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            entries = os.pread(fd, wanted, first * 8)
        finally:
            os.close(fd)
    except OSError:
        return None
    return None if len(entries) < wanted else bool(entries[7::8].translate(None, _UNWRITTEN))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@lru_cache(maxsize=256)
def _block(size: int) -> Any:
    return ctypes.c_ubyte * size


def _address(data: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))
