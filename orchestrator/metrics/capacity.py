"""How much memory there is: on the host, in its cgroup and on each GPU."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from orchestrator.config.resources import cgroups
from orchestrator.config.resources.devices import VISIBLE
from orchestrator.metrics import nvml


class Pool(NamedTuple):
    name: str
    total: int
    free: int


def host_pools(root: Path = Path("/")) -> list[Pool]:
    """The host's memory; and after it its cgroup's, if that is less."""
    import psutil  # A pipeline that plans no memory starts without it.

    memory = psutil.virtual_memory()
    host = Pool("this host", memory.total, memory.available)
    if (cgroup := cgroups.memory_limit(root)) is None or cgroup.total >= host.total:
        return [host]
    return [host, Pool("this process's cgroup", *cgroup)]


def gpu_pools(seen: tuple[str, ...] | None, devices: list[nvml.Device]) -> list[Pool]:
    """The GPUs that a worker was dealt; of all visible ones, the first, where it will compute."""
    if seen is None:
        seen = (os.environ.get(VISIBLE, "0").split(",")[0].strip(),)
    return [pool for name in seen if (pool := _gpu(name, devices)) is not None]


def _gpu(name: str, devices: list[nvml.Device]) -> Pool | None:
    for device in devices:
        if name == str(device.number) or (name.startswith("GPU-") and device.uuid.startswith(name)):
            alike = all(each.total == device.total for each in devices)
            # CUDA numbers unlike devices by their speed, so this number may be any of them.
            if name.isdigit() and not alike and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
                largest = max(devices, key=lambda each: each.total)
                return Pool(f"GPU {name}", largest.total, largest.free)
            return Pool(f"GPU {device.number}", device.total, device.free)
    return None
