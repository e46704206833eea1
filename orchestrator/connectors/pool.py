"""The orchestrator's pool of shared-memory slots, which every writer borrows from.

One pool makes `shm_limit` exact, lets any stage reuse any warm slot, and leaves nothing to recover
when a worker dies. A slot comes back when the last reference to its `Lease` goes, and no
forked child has a lock on it.

A slot is first cut from a *hole*, a range of the file that has no pages. When it comes back it is
*idle*: it keeps its pages, so that the next writer has no page faults. After `IDLE_S` unused, its
pages are freed and it is a hole again.
"""

from __future__ import annotations

import bisect
import mmap
import os
import sys
import weakref
from collections import deque
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic

from orchestrator.config.resources import cgroups
from orchestrator.connectors.arena import Arena, Lease
from orchestrator.connectors.slot_locks import is_locked
from orchestrator.connectors.views import PAGE
from orchestrator.wire.messages import ArenaSpec

IDLE_S = 5.0
_LOCK_POLL_S = 1.0  # Nothing announces that a forked child has ended.


def portable() -> bool:
    """Whether to do without Linux's own calls. The variable lets that path be tested on Linux."""
    return sys.platform != "linux" or os.environ.get("OMNI_RUN_PORTABLE") == "1"


class SlotPool:
    """For the loop's thread only, which Ctrl-C can't interrupt. Any thread may drop a lease."""

    def __init__(self, limit: int | None, folder: str) -> None:
        """The portable pool is a file in `folder`, which grows as it is written."""
        size = _pool_size(limit) // PAGE * PAGE
        self._views = not portable()
        if self._views:
            with open(os.memfd_create("omni-run"), "r+b") as file:
                file.truncate(size)
                self.arena = Arena(ArenaSpec(file.fileno(), size, views=True))
            self.spec = ArenaSpec(self.arena.fd, size, views=True)
        else:
            Path(path := os.path.join(folder, "pool")).touch(0o600)
            self.spec = ArenaSpec(-1, size, views=False, path=path)
            self.arena = Arena(self.spec)
        self._holes = [(0, size)]  # (offset, size), in order.
        self._idle: dict[int, deque[tuple[int, float]]] = {}  # By size: (offset, when to free it).
        self._leased: dict[weakref.ref[Lease], tuple[int, int]] = {}
        self._returned = deque[weakref.ref[Lease]]()
        self._locked = deque[tuple[int, int]]()  # Returned, but a forked child still sees them.
        self._next_lock_poll = 0.0

    @property
    def leased_bytes(self) -> int:
        leased = sum(size for lease, (_, size) in list(self._leased.items()) if lease() is not None)
        return leased + sum(size for _, size in list(self._locked))

    def take(self, needed: int) -> Lease | None:
        """A slot of at least this size, or None if the pool or the machine has no room."""
        # Eight sizes for each doubling: little waste, and slots of like payloads are alike.
        step = max(PAGE, 1 << max(needed.bit_length() - 4, 0))
        size = -(-needed // step) * step
        self._retry_locked(2)  # More than one, so that they come back faster than they are taken.
        self._collect_returned()
        warm = [each for each, slots in self._idle.items() if slots and size <= each < 2 * size]
        offset: int | None
        if warm:
            size = min(warm)
            offset = self._idle[size].pop()[0]
        elif (offset := self._allocate(size)) is None and size <= self.spec.size:
            self._retry_locked(len(self._locked))
            self._expire(inf)
            offset = self._allocate(size)
        if offset is None:
            return None
        lease = Lease(self.arena, offset, size)
        # The callback runs no Python code, so it can't swallow a signal's exception.
        self._leased[weakref.ref(lease, self._returned.append)] = (offset, size)
        return lease

    def trim(self, now: float) -> float:
        """Give back the pages of slots that have been idle for long. Returns when to call again."""
        if not self._leased and not self._idle and not self._locked:
            return inf
        if self._locked and now >= self._next_lock_poll:
            self._retry_locked(len(self._locked))
            self._next_lock_poll = now + _LOCK_POLL_S
        self._collect_returned()
        due = min(self._expire(now), now + IDLE_S if self._leased else inf)
        return min(due, self._next_lock_poll) if self._locked else due

    def _collect_returned(self) -> None:
        while self._returned:
            self._take_back(*self._leased.pop(self._returned.popleft()))

    def _retry_locked(self, most: int) -> None:
        for _ in range(min(most, len(self._locked))):
            self._take_back(*self._locked.popleft())

    def _take_back(self, offset: int, size: int) -> None:
        if self._views and is_locked(self.arena.fd, offset, size):
            self._locked.append((offset, size))
        else:
            self._idle.setdefault(size, deque()).append((offset, monotonic() + IDLE_S))

    def _expire(self, now: float) -> float:
        """Free the idle slots whose time is up, and return when the next one's is."""
        for size, slots in list(self._idle.items()):
            while slots and slots[0][1] <= now:
                self._free(slots.popleft()[0], size)
            if not slots:
                del self._idle[size]
        return min((slots[0][1] for slots in self._idle.values()), default=inf)

    def _allocate(self, size: int) -> int | None:
        """The offset of a new slot, in the first hole that is large enough."""
        for index, (offset, room) in enumerate(self._holes):
            if room >= size:
                if self._views:
                    try:  # Running out is then an error here, and not SIGBUS in a writer.
                        os.posix_fallocate(self.arena.fd, offset, size)
                    except OSError:
                        return None
                self._holes[index : index + 1] = [(offset + size, room - size)] * (room > size)
                return offset
        return None

    def _free(self, offset: int, size: int) -> None:
        """Give a slot's pages back to the system, and merge it with the holes beside it."""
        removed = False
        if (memory := self.arena.shared) is not None:
            with suppress(OSError):  # gVisor can't make holes in a file.
                memory.madvise(mmap.MADV_REMOVE, offset, size)
                removed = True
        holes = self._holes
        index = bisect.bisect(holes, (offset, 0))
        if index < len(holes) and holes[index][0] == offset + size:
            size += holes.pop(index)[1]
        if index and sum(holes[index - 1]) == offset:
            index -= 1
            offset, before = holes.pop(index)
            size += before
        holes.insert(index, (offset, size))
        if not removed and offset + size == self.spec.size:  # Any file can lose its end.
            os.ftruncate(self.arena.fd, offset)
            if self._views:
                os.ftruncate(self.arena.fd, self.spec.size)


def _usable_memory() -> int:
    """The host's memory, or its cgroup's limit if that is less."""
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * PAGE
    else:
        import psutil

        total = psutil.virtual_memory().total
    return total if (cgroup := cgroups.memory_limit()) is None else min(total, cgroup.total)


def _pool_size(limit: int | None) -> int:
    if limit is None:
        limit = _usable_memory() // 2
    try:
        import resource
    except ImportError:
        return limit
    largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return limit if largest_file == resource.RLIM_INFINITY else min(limit, largest_file)
