"""GPU memory, from NVIDIA's driver. Without the driver, no GPU is reported."""

from __future__ import annotations

import ctypes
import os
from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from orchestrator.config.resources.devices import VISIBLE


class Device(NamedTuple):
    number: int  # In the order of the PCI bus.
    uuid: str
    total: int
    free: int


def devices() -> list[Device]:
    nvml, handles = _driver()
    found = []
    for number, handle in handles.items():
        with suppress(nvml.NVMLError):  # A GPU with unified memory reports no size.
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            found.append(Device(number, nvml.nvmlDeviceGetUUID(handle), memory.total, memory.free))
    return found


def select(devices: list[Device], assigned: tuple[str, ...] | None) -> list[Device]:
    """The devices that were assigned to a worker. With no assignment, the first visible one."""
    if assigned is None:
        assigned = (os.environ.get(VISIBLE, "0").split(",")[0].strip(),)
    by_number = devices
    # CUDA orders GPUs by speed and NVML by bus, so with mixed GPUs assume the largest.
    is_mixed = len({each.total for each in devices}) > 1
    if is_mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        largest = max(devices, key=lambda each: each.total)
        by_number = [largest._replace(number=each.number) for each in devices]
    found = []
    for name in assigned:
        if name.startswith("GPU-"):  # The start of a UUID is enough for CUDA.
            found += [each for each in devices if each.uuid.startswith(name)][:1]
        else:
            found += [each for each in by_number if str(each.number) == name]
    return found


def used_by_process() -> dict[int, int]:
    """Bytes of GPU memory by pid. In some containers the driver gives the host's pids."""
    nvml, handles = _driver()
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
def _driver() -> tuple[Any, dict[int, Any]]:
    """The pynvml module, and the handle of each GPU by its number."""
    if not driver_present():
        return None, {}
    import pynvml

    handles = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for number in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # Skip a GPU that this user may not open.
                handles[number] = pynvml.nvmlDeviceGetHandleByIndex(number)
    return pynvml, handles
