"""Follows each worker's peak memory, and how much of the processor it asks for."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from orchestrator.metrics.memory.usage import KINDS, MemorySample, cpu_demand, sample
from orchestrator.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from orchestrator.engine.workers.replicas import Replica

_PERIOD_S = 1.0
_IDLE_PERIODS = 10  # With no requests, memory still moves in a call, a reload or a restart.
_STALLED_S = 5.0


class Track(msgspec.Struct):
    """One rank of one replica, through all its restarts."""

    pid: int | None = None
    peaks: MemorySample = msgspec.field(default_factory=lambda: dict.fromkeys(KINDS))
    cpu_s: float = 0.0  # Since it loaded.
    counted: tuple[int, float] | None = None  # A process, and its total when that was last read.

    def note(self, pid: int | None, found: MemorySample) -> None:
        self.pid = pid
        for kind in KINDS:
            if (size := found.get(kind)) is not None:
                self.peaks[kind] = max(size, self.peaks[kind] or 0)

    def count(self, pid: int) -> None:
        if (total := cpu_demand(pid, waiting=pid != os.getpid())) is not None:
            if self.counted is not None and self.counted[0] == pid:
                self.cpu_s += max(0.0, total - self.counted[1])
            self.counted = pid, total


class Sampler:
    def __init__(self, replicas: Sequence[Replica], scheduler: Scheduler) -> None:
        self.own = Track()
        self._tracks: dict[tuple[int, int, int], Track] = {}  # By position, replica and rank.
        self._replicas = replicas
        self._scheduler = scheduler
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A signal's handler may close the engine.
        self._closing = threading.Event()
        self._count()  # Before any request.
        self._thread = threading.Thread(target=self._run, name="omni-sampler", daemon=True)
        self._thread.start()

    def tracks(self, replica: Replica) -> list[Track]:
        """One for each rank. Inline stages share the orchestrator's."""
        if replica.place.inline and not replica.remote:
            return [self.own]
        key = replica.position, replica.place.replica
        ranks = range(replica.spec.runtime.group_size)
        return [self._tracks.setdefault((*key, rank), Track()) for rank in ranks]

    def refresh(self, hurry: bool = False) -> None:
        if self._closing.is_set() or os.getpid() != self._pid:
            return
        with self._lock:
            self.own.note(self._pid, *sample([self._pid], hurry))
            for replica in list(self._replicas):
                pids = _pids(replica)
                found = replica.memory if replica.remote else sample(pids, hurry)
                for track, pid, each in zip(self.tracks(replica), pids, found, strict=False):
                    track.note(pid, each)
            self._count()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_STALLED_S)

    def _count(self) -> None:
        self.own.count(self._pid)
        for replica in list(self._replicas):
            if replica.phase == "serving" and not replica.remote:
                for track, pid in zip(self.tracks(replica), _pids(replica), strict=False):
                    track.count(pid)

    def _run(self) -> None:
        scheduler, seen, skipped = self._scheduler, None, 0
        while not self._closing.wait(_PERIOD_S):
            skipped += 1
            if scheduler.in_flight or scheduler.submitted != seen or skipped >= _IDLE_PERIODS:
                seen, skipped = scheduler.submitted, 0
                self.refresh()


def _pids(replica: Replica) -> list[int]:
    """None for a worker that has ended: another process may have its id by now."""
    pid, followers = replica.pid, replica.followers
    if pid is None or replica.handle is None:
        return []
    return [pid, *followers] if replica.phase in ("replaying", "serving") else [pid]
