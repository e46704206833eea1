"""What the processes hold while the engine is at rest, and whether that keeps growing."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

Sample = dict[tuple[str, str], float]  # By holder and unit.
HEADER = "| Held by | What | After warm-up | At the end | Allowed growth |\n|---|---|---|---|---|"

# What may come and go without being a leak. A heap keeps a few freed tensors, a restarted worker
# maps shared memory only once it needs it, and the pool keeps the slots of its last busy seconds.
_NOISE = {"MiB": 8, "descriptors": 2, "threads": 1, "processes": 0, "MiB of shared memory": 64}
_WARM_UP = 0.2  # Of the samples.


@dataclass(frozen=True)
class Trend:
    holder: str
    unit: str
    early: float
    late: float

    @property
    def flat(self) -> bool:
        return self.late <= self.early + _NOISE[self.unit]

    def __str__(self) -> str:
        allowed = f"{_NOISE[self.unit]}{'' if self.flat else ': EXCEEDED'}"
        return f"| {self.holder} | {self.unit} | {self.early:.4g} | {self.late:.4g} | {allowed} |"


def sample(status: dict[str, Any]) -> Sample:
    holders = {"orchestrator": os.getpid()}
    for stage in status["stages"]:
        for replica, worker in enumerate(stage["workers"]):
            holders[f"{stage['name']} {replica}"] = worker["pid"]
    figures: Sample = {
        ("the engine", "processes"): len(psutil.Process().children(recursive=True)),
        ("the engine", "MiB of shared memory"): _pool_bytes() / 2**20,
    }
    for holder, pid in holders.items():
        process = psutil.Process(pid)
        figures[holder, "MiB"] = _private_bytes(pid) / 2**20
        figures[holder, "descriptors"] = process.num_fds()
        figures[holder, "threads"] = process.num_threads()
    return figures


def trends(samples: list[Sample]) -> Iterator[Trend]:
    """The median of the first third of the samples after warm-up, beside that of the last."""
    warm = samples[int(_WARM_UP * len(samples)) :]
    third = max(len(warm) // 3, 1)
    for key in warm[0]:
        figures = [each[key] for each in warm]
        yield Trend(*key, median(figures[:third]), median(figures[-third:]))


def _private_bytes(pid: int) -> int:
    """Resident memory less files and the pool, of which a process touches more as it goes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s*(\d+) kB", status)[0]) * 1024


def _pool_bytes() -> int:
    """The pages behind this process's nameless files, whether leased or idle."""
    sizes = {}
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # Closed meanwhile, as the listing's own is.
            if os.readlink(entry).startswith("/memfd:"):
                file = entry.stat()
                sizes[file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())
