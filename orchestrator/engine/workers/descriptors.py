"""Raises this process's limit on open files, which is often only 1,024, and 256 on macOS."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

_PER_WORKER = 7  # Two for each of its three ZeroMQ sockets, and one for its output.
_HEADROOM = 512


def allow(count: int) -> None:
    """Raise the soft limit to `count`, or to the hard limit if that is lower."""
    with suppress(ImportError, OSError, ValueError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = count if hard == resource.RLIM_INFINITY else min(hard, count)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def make_room(ranks: int) -> None:
    """Make room for one more worker. Rank 0 inherits the limit, and starts the other ranks."""
    with suppress(OSError):
        allow(len(os.listdir("/dev/fd")) + _PER_WORKER * ranks + _HEADROOM)


def advice(error: OSError) -> str:
    """What to append to the message of an error in starting a worker."""
    if error.errno != errno.EMFILE:
        return ""
    return f". Each worker takes {_PER_WORKER}: raise `ulimit -n`, or run fewer replicas"
