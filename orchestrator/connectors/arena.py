"""One process's access to the shared memory of an engine.

All slots lie in one sparse file with no name, which the workers inherit. A writer copies into a
shared mapping. A reader gets views of a private one (`views.py`), or else copies.

A forked child goes on seeing the slots that its parent held at the fork: it inherits either locks
on them (`slot_locks.py`), or copies of them where there are no views. A child that needs nothing
in the file lets go of it, so that it does not keep the memory after the engine has closed.
"""

from __future__ import annotations

import io
import mmap
import os
import threading
import weakref
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.connectors import slot_locks
from orchestrator.connectors.views import PAGE, Views, page_map_works, unlock_pages
from orchestrator.wire.messages import ArenaSpec, Span

_MAP_NORESERVE = 0x4000
# A much larger memcpy bypasses the processor's caches, and the reader then has to wait for memory.
_COPY_BYTES = 2**19


class Lease:
    """Keeps one slot from being reused, until the last reference to this object goes."""

    __slots__ = ("__weakref__", "arena", "offset", "size")

    def __init__(self, arena: Arena, offset: int, size: int) -> None:
        self.arena = arena
        self.offset = offset
        self.size = size


class Arena:
    """The shared file, opened. It is read and written by offset; `pool.py` hands out the slots."""

    def __init__(self, spec: ArenaSpec) -> None:
        self.fd = -1
        # The leases through which a stage in this process can read, by their `id`.
        self.readable: dict[int, weakref.ref[Lease]] = {}
        if spec.path is not None:
            self.fd = os.open(spec.path, os.O_RDWR | getattr(os, "O_BINARY", 0))
        elif spec.fd >= 0:
            self.fd = os.dup(spec.fd)
        if self.fd >= 0:
            self._close = weakref.finalize(self, os.close, self.fd)
            self._close.atexit = False
            _OPEN[weakref.ref(self, _OPEN.pop)] = None
        # A file that was opened by its name has a position of its own, and needs no `pread`.
        self._seek_lock = threading.Lock() if spec.path is not None else None
        self._size = spec.size
        self._mappable = spec.views
        self._inherited = _ForkState()

    @cached_property
    def shared(self) -> mmap.mmap | None:
        return self._map(mmap.MAP_SHARED) if self._mappable else None

    @cached_property
    def views(self) -> Views[Lease] | None:
        """None where readers must copy."""
        if not self._mappable or not page_map_works():
            return None
        memory = self._map(mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return None if memory is None else Views(memory)

    def _map(self, flags: int) -> mmap.mmap | None:
        try:
            # After `mlockall`, a new mapping is filled at once. One that is unlocked grows empty.
            memory = mmap.mmap(self.fd, PAGE, flags)
            unlock_pages(memory, 0, PAGE)
            memory.madvise(mmap.MADV_DONTNEED)
            memory.resize(self._size)
        except (OSError, ValueError):  # A limit on address space. Copying still works.
            return None
        memory.madvise(mmap.MADV_DONTDUMP)
        return memory

    def write(self, start: int, data: memoryview) -> None:
        if self.shared is not None:
            for at in range(0, len(data), _COPY_BYTES):
                piece = data[at : at + _COPY_BYTES]
                self.shared[start + at : start + at + len(piece)] = piece
        else:
            self._transfer(start, data, write=True)

    def copy(self, span: Span) -> memoryview:
        """A private copy of the bytes."""
        data = _allocate(span.length)
        if (slot := self._inherited.copies.get(span.slot)) is not None:
            data[:] = slot[span.start - span.slot :][: span.length]
        elif self._transfer(span.start, data, write=False) < span.length:
            raise OSError("the shared memory ends before the payload does")
        return data

    def peek(self, span: Span) -> memoryview:
        """The bytes, without a copy if possible. They are valid only while the slot is leased."""
        if self.shared is None:
            return self.copy(span)
        return memoryview(self.shared)[span.start : span.start + span.length]

    def _transfer(self, start: int, data: memoryview, write: bool) -> int:
        """Write or fill `data` with system calls. Returns its length, unless the file ends."""
        done = 0
        while rest := data[done:]:
            if self._seek_lock is None:
                at = start + done
                count = os.pwrite(self.fd, rest, at) if write else os.preadv(self.fd, [rest], at)
            else:
                with self._seek_lock, io.FileIO(self.fd, "r+", closefd=False) as file:
                    file.seek(start + done)
                    count = (file.write if write else file.readinto)(rest)
            if not count:
                break
            done += count
        return done

    def _before_fork(self) -> _ForkState:
        """What the child needs in order to go on reading the slots that are held now."""
        leases = [lease for each in list(self.readable.values()) if (lease := each()) is not None]
        slots = {(lease.offset, lease.size) for lease in leases}
        state = _ForkState()
        if slots and self.views is not None:
            try:
                state.locks = slot_locks.lock(self.fd, sorted(slots))
            except OSError:  # Out of descriptors. To keep the slots for good is at least safe.
                _KEPT_FOR_CHILDREN.extend(leases)
        else:
            for offset, size in slots:
                state.copies[offset] = data = _allocate(size)
                self._transfer(offset, data, write=False)
        return state

    def _after_fork_in_child(self, state: _ForkState) -> None:
        self._inherited = state
        if self.readable and self.views is not None:
            self.views.lock = threading.Lock()  # A thread that is gone may have held the old one.
            return
        self._close()
        self.fd, self.shared, self.views = -1, None, None


@dataclass
class _ForkState:
    """What a forked child keeps of the slots that its parent held."""

    locks: mmap.mmap | None = None
    copies: dict[int, memoryview] = field(default_factory=dict)  # By the slot's offset.


def _allocate(size: int) -> memoryview:
    try:
        import numpy  # Its large allocations use huge pages, which halves the time.
    except ModuleNotFoundError:  # A stage's own interpreter need not have it.
        return memoryview(bytearray(size))
    return numpy.empty(size, numpy.uint8).data


def _before_fork() -> None:
    arenas = [arena for each in list(_OPEN) if (arena := each()) is not None and arena.fd >= 0]
    _FORKING[threading.get_ident()] = {arena: arena._before_fork() for arena in arenas}


def _after_fork_in_parent() -> None:
    _FORKING.pop(threading.get_ident(), None)


def _after_fork_in_child() -> None:
    for arena, state in _FORKING.get(threading.get_ident(), {}).items():
        arena._after_fork_in_child(state)
    _FORKING.clear()


_OPEN: dict[weakref.ref[Arena], None] = {}  # Unlike a WeakSet, it can be listed while it changes.
_FORKING: dict[int, dict[Arena, _ForkState]] = {}  # By the thread that forks.
_KEPT_FOR_CHILDREN: list[Lease] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
