"""Linux's control groups, which may leave a process fewer cores and less memory than its host."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# By version: the limit, the usage, and the prefix of the hierarchy's totals in `memory.stat`.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


class Memory(NamedTuple):
    total: int
    free: int


def host_memory(root: Path = Path("/")) -> Memory:
    """The bytes that this process may use, and those that are free, by its host and cgroups."""
    import psutil  # Slow to import, and a pipeline that plans no memory starts without it.

    host = psutil.virtual_memory()
    limit = memory_limit(root) or Memory(host.total, host.available)
    return Memory(min(host.total, limit.total), min(host.available, limit.free))


def memory_limit(root: Path = Path("/")) -> Memory | None:
    """What this process's cgroups allow, if any has a limit. It may be above the host's size."""
    totals, free = [], []
    for folder, version in levels("memory", root):
        limit, usage, prefix = _MEMORY_FILES[version]
        with suppress(ValueError):  # "max" is no limit.
            totals.append(int(read(folder / limit)))
            free.append(max(0, totals[-1] - _used(folder, usage, prefix)))
    # A parent with busy siblings may have less free than the level whose limit is the lowest.
    return Memory(min(totals), min(free)) if totals else None


def _used(folder: Path, usage: str, prefix: str) -> int:
    used = 0
    with suppress(ValueError):
        used = int(read(folder / usage))
        words = read(folder / "memory.stat").split()
        # Cached files count as free, as on the host. One that was read twice, as a model's weights
        # are, is "active", and can fill the limit.
        for name in ("inactive_file", "active_file"):
            used -= int(words[words.index(prefix + name) + 1])
    return used


def levels(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder and the version of this process's cgroup, and of each above it.

    In a container only the top one may be mounted.
    """
    for line in read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            yield mount / level, 1 if controllers else 2


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
