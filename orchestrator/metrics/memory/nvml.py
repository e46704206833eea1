"""GPU memory, from NVIDIA's driver. Without the driver or nvidia-ml-py, no GPU is reported."""

from __future__ import annotations

import ctypes
from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple


class Device(NamedTuple):
    number: int  # In the order of the PCI bus.
    uuid: str
    total: int
    free: int


def devices() -> list[Device]:
    if (driver := _driver()) is None:
        return []
    nvml, handles = driver
    found = []
    for number, handle in handles.items():
        with suppress(nvml.NVMLError):  # A GPU with unified memory reports no size.
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            found.append(Device(number, nvml.nvmlDeviceGetUUID(handle), memory.total, memory.free))
    return found


def used_by_process() -> dict[int, int]:
    """Bytes of GPU memory by pid. In some containers the driver gives the host's pids."""
    if (driver := _driver()) is None:
        return {}
    nvml, handles = driver
    used = Counter[int]()
    for handle in handles.values():
        with suppress(nvml.NVMLError):
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                used[process.pid] += process.usedGpuMemory or 0
    return {pid: size for pid, size in used.items() if size}


@cache
def driver_present() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # Much quicker than importing pynvml to find out.
    except OSError:
        return False
    return True


@cache
def _driver() -> tuple[Any, dict[int, Any]] | None:
    if not driver_present():
        return None
    try:
        import pynvml
    except ImportError:
        return None
    handles = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for number in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # Skip a GPU that this user may not open.
                handles[number] = pynvml.nvmlDeviceGetHandleByIndex(number)
    return pynvml, handles
