"""Lets an agent on the master's own machine use its shared memory, if it can open the very file.

The two must also see the same process ids. A worker that is taken for dead must not write into a
slot that has been lent to another, so the master has to be able to kill it.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator.connectors.pool import portable
from orchestrator.engine.workers import reaper
from orchestrator.wire.cluster import ArenaOffer
from orchestrator.wire.messages import NO_ARENA, ArenaSpec


def offer(arena: ArenaSpec) -> ArenaOffer:
    if not arena.views:
        return ArenaOffer(None, 0, NO_ARENA, 0)
    return ArenaOffer(_system_id(), os.getpid(), arena, os.fstat(arena.fd).st_ino)


def accept(offered: ArenaOffer) -> ArenaSpec:
    """The master's shared memory, opened; or `NO_ARENA`."""
    if offered.system is None or offered.system != _system_id():
        return NO_ARENA
    try:
        fd = os.open(f"/proc/{offered.pid}/fd/{offered.arena.fd}", os.O_RDWR)
    except OSError:
        return NO_ARENA
    if os.fstat(fd).st_ino == offered.inode:
        return ArenaSpec(fd, offered.arena.size, views=True)
    os.close(fd)
    return NO_ARENA


def kill_worker(pid: int, token: bytes) -> None:
    """The worker reported this pid itself, so the process is killed only if it has its token."""
    with suppress(psutil.Error, OverflowError, ValueError):
        if token.hex() in psutil.Process(pid).environ().get("OMNI_RUN_WORKER", ""):
            reaper.kill_all(reaper.process_trees([pid]))


def _system_id() -> str | None:
    """Identifies this boot of this machine, the user, and the pid and mount namespaces."""
    if portable():
        return None
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt")]
    except OSError:
        return None
    return " ".join([boot, *namespaces, str(os.geteuid())])
