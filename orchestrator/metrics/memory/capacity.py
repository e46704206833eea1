"""How much memory there is: on the host, in its cgroup and on each GPU."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from orchestrator.config.resources import cgroups
from orchestrator.config.resources.devices import VISIBLE
from orchestrator.metrics.memory import nvml


class MemoryPool(NamedTuple):
    name: str
    total: int
    free: int


def host_pools(root: Path = Path("/")) -> list[MemoryPool]:
    """The host's memory, followed by this process's cgroup if its limit is lower."""
    import psutil  # Slow to import, and most pipelines start without it.

    memory = psutil.virtual_memory()
    host = MemoryPool("this host", memory.total, memory.available)
    if (cgroup := cgroups.memory_limit(root)) is None or cgroup.total >= host.total:
        return [host]
    return [host, MemoryPool("this process's cgroup", *cgroup)]


def gpu_pools(assigned: tuple[str, ...] | None, devices: list[nvml.Device]) -> list[MemoryPool]:
    """The GPUs that were assigned to a worker. With no assignment, the first visible one."""
    if assigned is None:
        assigned = (os.environ.get(VISIBLE, "0").split(",")[0].strip(),)
    return [pool for name in assigned if (pool := _gpu(name, devices)) is not None]


def _gpu(name: str, devices: list[nvml.Device]) -> MemoryPool | None:
    for device in devices:
        if name == str(device.number) or (name.startswith("GPU-") and device.uuid.startswith(name)):
            alike = all(each.total == device.total for each in devices)
            # CUDA orders GPUs by speed and NVML by bus, so with mixed GPUs assume the largest.
            if name.isdigit() and not alike and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
                largest = max(devices, key=lambda each: each.total)
                return MemoryPool(f"GPU {name}", largest.total, largest.free)
            return MemoryPool(f"GPU {device.number}", device.total, device.free)
    return None
