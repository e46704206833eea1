"""Raises this process's limit on open files, which is often only 1,024, and 256 on macOS."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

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


@contextmanager
def launching(ranks: int, on_exit: Callable[[str], None]) -> Iterator[None]:
    """Make room for a worker and its ranks, and report a failure to launch it as its exit."""
    with suppress(OSError):
        allow(len(os.listdir("/dev/fd")) + _PER_WORKER * ranks + _HEADROOM)
    try:
        yield
    except OSError as error:
        advice = f". Each worker takes {_PER_WORKER}: raise `ulimit -n`, or run fewer replicas"
        on_exit(f"could not be started: {error}{advice if error.errno == errno.EMFILE else ''}")
