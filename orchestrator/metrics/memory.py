"""Reads the memory and the processor time of this host's processes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, thread_time
from typing import NamedTuple

import psutil

from orchestrator.metrics import nvml

Sample = dict[str, int | None]  # Bytes of "rss" (the most so far, on Linux), "pss" and "device".
KINDS = ("rss", "pss", "device")
_RESTING = 200  # PSS walks all of a process's pages, so the next is this many times its cost away.
_ACTIVE_S = 0.05
_REMEMBERED = 4096


class _Reading(NamedTuple):
    resident: int
    cpu_s: float
    again_at: float
    sample: Sample


_last: dict[int, _Reading] = {}


def sample(pids: Sequence[int], hurry: bool = False) -> list[Sample]:
    """None stands for what can't be known. PSS and the device are read only for a process that
    has been active, and unless in a `hurry`, the more rarely the longer that takes."""
    if len(_last) > _REMEMBERED:
        _last.clear()
    samples = []
    for pid in pids:
        try:
            samples.append(_sample(pid, hurry))
        except psutil.Error:
            _last.pop(pid, None)
            samples.append(dict.fromkeys(KINDS))
    return samples


def _sample(pid: int, hurry: bool) -> Sample:
    process, last = psutil.Process(pid), _last.get(pid)
    resident, cpu_s = process.memory_info().rss, sum(process.cpu_times()[:2])
    peak = max(resident, _kib(pid, "status", b"VmHWM") or 0)
    if last is not None:
        idle = resident == last.resident and abs(cpu_s - last.cpu_s) < _ACTIVE_S
        if idle or (monotonic() < last.again_at and not hurry):
            return last.sample | {"rss": peak}
    began = thread_time()
    pss, device = _kib(pid, "smaps_rollup", b"Pss"), nvml.used_by_process().get(pid)
    found: Sample = {"rss": peak, "pss": pss, "device": device}
    _last[pid] = _Reading(resident, cpu_s, monotonic() + _RESTING * (thread_time() - began), found)
    return found


def cpu_demand(pid: int, waiting: bool) -> float | None:
    """Seconds of processor time; with `waiting`, also those in which it was denied a core."""
    try:
        seconds = float(sum(psutil.Process(pid).cpu_times()[:4]))
    except psutil.Error:
        return None
    if waiting:
        with suppress(IndexError):
            seconds += int(_read(pid, "schedstat").split()[1]) / 1e9
    return seconds


def _kib(pid: int, file: str, key: bytes) -> int | None:
    found = re.search(b"\n" + key + rb":\s*(\d+) kB", _read(pid, file))
    return int(found[1]) * 1024 if found else None


def _read(pid: int, file: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{file}", "rb") as opened:
            return opened.read()
    except OSError:
        return b""
