"""Which GPUs each worker sees. `devices` indexes the visible list, as CUDA's own numbers do."""

from __future__ import annotations

import os
import subprocess
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from orchestrator.config.graph import StageSpec

VISIBLE = "CUDA_VISIBLE_DEVICES"
_PROBE_TIMEOUT_S = 30
_ON_CPU = "--set '*.runtime.devices=cpu'"

Seen = tuple[str, ...] | None  # None is every visible device; empty is the CPU.


def visible_devices() -> tuple[str, ...]:
    """What `devices` indexes. The driver is slow to ask, so CUDA_VISIBLE_DEVICES is trusted."""
    if VISIBLE in os.environ:
        return _split_visible(os.environ[VISIBLE])
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT_S,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    count = sum(line.startswith(b"GPU ") for line in listing.splitlines())
    return tuple(map(str, range(count)))


class GpuAllocator:
    """Assigns one host's GPUs to worker processes: first those that stages name, then the rest.

    For each stage id, `seen` lists each process's devices: replica 0's ranks, then replica 1's.
    """

    def __init__(self, stages: Sequence[StageSpec], max_gpus: int | None, flag: bool) -> None:
        self.seen: dict[int, list[Seen]] = {}
        self._max_gpus = max_gpus
        self._flag = flag  # The devices came from --devices, so errors suggest that flag.
        self._bytes: Counter[str] = Counter()
        self._workers: Counter[str] = Counter()
        for stage in stages:
            if (named := self._named_devices(stage)) is not None:
                self._assign(stage, named)
        self.named = tuple(self._workers)
        free = [stage for stage in stages if stage.stage_id not in self.seen]
        for stage in sorted(free, key=lambda stage: -(stage.runtime.device_memory or 0)):
            self._assign_least_used(stage)

    def problem(self, stage: StageSpec) -> str | None:
        """Why the stage cannot start on the devices that it was assigned, or None."""
        for entry in _listed(stage):
            if self._look_up(entry) is None:
                return f"{stage.label} asks for device {entry}, but {self._shortage(stage)}"
        ranks, seen = stage.runtime.group_size, self.seen[stage.stage_id]
        for start in range(0, len(seen), ranks):
            firsts = [devices[0] for devices in seen[start : start + ranks] if devices]
            if len(set(firsts)) < len(firsts):
                return (
                    f"each of the {ranks} ranks of {stage.label} needs a GPU of its own, and they "
                    f"have {len(set(firsts))}. List more in its devices, make the group smaller, "
                    f"or for the CPU use {self._option_for(stage, 'cpu')}."
                )
        return None

    @cached_property
    def _visible(self) -> tuple[str, ...]:
        return visible_devices()

    @cached_property
    def _pool(self) -> tuple[str, ...]:
        """The GPUs that may be used. Those that stages name count toward `max_gpus` first."""
        if self._max_gpus is None:
            return self._visible
        spare = [device for device in self._visible if device not in self.named]
        unused = spare[max(0, self._max_gpus - len(self.named)) :]
        return tuple(device for device in self._visible if device not in unused)

    def _named_devices(self, stage: StageSpec) -> list[Seen] | None:
        runtime = stage.runtime
        count = runtime.num_replicas * runtime.group_size
        if VISIBLE in runtime.env:
            return [_split_visible(runtime.env[VISIBLE])] * count
        if runtime.devices in (None, "auto"):
            return None
        devices = [self._look_up(entry) or entry for entry in _listed(stage)]
        return [_share_of(devices, position, count) for position in range(count)]

    def _assign_least_used(self, stage: StageSpec) -> None:
        runtime = stage.runtime
        if runtime.devices is None and runtime.group_size == 1:
            everything = None if self._max_gpus is None else self._pool
            self.seen[stage.stage_id] = [everything] * runtime.num_replicas
            return
        # A group's ranks would all compute on the first GPU if each saw every one.
        for _ in range(runtime.num_replicas):
            emptiest = sorted(self._pool, key=lambda gpu: (self._bytes[gpu], self._workers[gpu]))
            taken, ranks = emptiest[: runtime.group_size], runtime.group_size
            self._assign(stage, [_share_of(taken, rank, ranks) for rank in range(ranks)])

    def _assign(self, stage: StageSpec, assigned: Sequence[Seen]) -> None:
        self.seen.setdefault(stage.stage_id, []).extend(assigned)
        for device in (device for devices in assigned for device in devices or ()):
            self._workers[device] += 1
            self._bytes[device] += stage.runtime.device_memory or 0

    def _look_up(self, entry: str) -> str | None:
        if not entry.isdigit():
            return entry  # A UUID.
        return self._visible[int(entry)] if int(entry) < len(self._visible) else None

    def _shortage(self, stage: StageSpec) -> str:
        if not self._visible:
            return f"no GPU is visible. To run on the CPU, use {self._option_for(stage, 'cpu')}."
        first, cpu = self._option_for(stage, "0"), self._option_for(stage, "cpu")
        last = len(self._visible) - 1
        return f"the last visible one is {last}. Use {first}, or for the CPU {cpu}."

    def _option_for(self, stage: StageSpec, devices: str) -> str:
        if self._flag:
            return f"--devices {devices}"
        return _ON_CPU if devices == "cpu" else f"--set {stage.name}.runtime.devices={devices}"


def _listed(stage: StageSpec) -> list[str]:
    devices = stage.runtime.devices
    if devices is None or devices in ("cpu", "auto") or VISIBLE in stage.runtime.env:
        return []
    return devices.split(",")


def _share_of(devices: Sequence[str], position: int, count: int) -> tuple[str, ...]:
    """Processes take equal runs of the list, or share its devices in turn if it is too short."""
    if 0 < len(devices) < count:
        return (devices[position % len(devices)],)
    run = devices[position * len(devices) // count : (position + 1) * len(devices) // count]
    return tuple(dict.fromkeys(run))  # CUDA hides every device if its list repeats one.


def _split_visible(text: str) -> tuple[str, ...]:
    """CUDA stops reading the list at an entry such as -1."""
    devices = []
    for entry in map(str.strip, text.split(",")):
        if not entry or entry.startswith("-"):
            break
        devices.append(entry)
    return tuple(devices)
