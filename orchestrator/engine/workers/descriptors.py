"""This process's limit on open files, which is often only 1,024, and 256 on macOS."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

_FOR_A_WORKER = 7  # Two for each of its three ZeroMQ sockets, and one for its output.
_FOR_THE_REST = 512


def allow(count: int) -> None:
    """Raise the soft limit to this, or as near as the hard limit lets it go."""
    with suppress(ImportError, OSError, ValueError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = count if hard == resource.RLIM_INFINITY else min(hard, count)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def make_room(ranks: int) -> None:
    """For one more worker, beside all that is open. It inherits the limit, for its other ranks."""
    with suppress(OSError):
        allow(len(os.listdir("/dev/fd")) + _FOR_A_WORKER * ranks + _FOR_THE_REST)


def advice(error: OSError) -> str:
    """To follow the error's own words."""
    if error.errno != errno.EMFILE:
        return ""
    return f". Each worker takes {_FOR_A_WORKER}: raise `ulimit -n`, or run fewer replicas"
