"""Locks on slots, by which a forked child keeps the pool from reusing the memory that it sees.

They are Linux's open file description locks. Such a lock lasts while any process has the
description open or mapped. So it is inherited by `fork`, outlasts the child's closing its
descriptors and the parent's death, and ends when the last descendant exits or calls `exec`.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterable

_FLOCK = struct.Struct("hhqqi0q")  # The kind of lock, whence, start, length and pid.


def lock(fd: int, slots: Iterable[tuple[int, int]]) -> mmap.mmap:
    """Lock these (offset, size) ranges of the file, for as long as what is returned is mapped."""
    import fcntl

    with open(f"/proc/self/fd/{fd}", "rb", buffering=0) as description:
        for offset, size in slots:
            request = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, size, 0)
            fcntl.fcntl(description, fcntl.F_OFD_SETLK, request)
        return mmap.mmap(description.fileno(), 1, prot=mmap.PROT_READ)


def is_locked(fd: int, offset: int, size: int) -> bool:
    import fcntl

    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, size, 0)
    try:
        kind: int = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, query))[0]
    except OSError:  # This kernel has no such locks, so nobody holds one.
        return False
    return kind != fcntl.F_UNLCK
