"""`trace`: every request's way through the workers, as Chrome's trace JSON.

The slices of one track must nest, and requests overlap. So each process has *lanes*, and a request
takes one that is free: a worker shows as many as its largest batch. Arrows join a request's slices.
"""

from __future__ import annotations

import os
from bisect import bisect_right, insort
from collections.abc import Callable
from itertools import count
from time import monotonic
from typing import Any

import msgspec

from orchestrator.config.graph import Pipeline
from orchestrator.metrics.figures import of_task
from orchestrator.metrics.files import BackgroundWriter
from orchestrator.scheduler.interface import RequestEvent
from orchestrator.scheduler.stats import BatchStats

# From a worker's id to its label, and its pid if it is a process of this host. None if it is gone.
DescribeWorker = Callable[[int], tuple[str, int | None] | None]

_NO_PID = 2**22  # Above any real one: for a worker that is a thread, or on another host.
_FIRST_LANE = {"request": 10**7, "work": 10**7, "waiting": 2 * 10**7}  # Viewers sort by this.
_Point = tuple[int, int, int]  # Time, process and lane.


class Timeline:
    def __init__(self, pipeline: Pipeline, path: str, describe_worker: DescribeWorker) -> None:
        self._describe_worker = describe_worker
        self._pids: dict[int, int] = {}  # By worker id.
        self._stages = pipeline.stages
        self._pid = os.getpid()
        self._zero = monotonic()
        self._lanes: dict[tuple[int, str], list[tuple[int, int]]] = {}  # (Free from, lane), sorted.
        self._lane_ids = count()
        self._flow_ids = count(1)
        self._stops: dict[str, list[_Point]] = {}  # For each request in flight.
        self._slices: list[dict[str, Any]] = []
        self._names: list[dict[str, Any]] = []
        self._file = BackgroundWriter("trace", path, os.O_TRUNC)
        first = {"ph": "M", "name": "process_name", "pid": self._pid, "tid": 0}
        first["args"] = {"name": "requests"}
        self._file.write(b'{"traceEvents":[\n' + msgspec.json.encode(first), vital=True)
        self._name(self._pid, 0, "process_sort_index", sort_index=-1)

    def add_stats(self, stats: list[BatchStats]) -> None:
        for each in stats:
            self._task(each)
        self._flush()

    def add_events(self, events: list[RequestEvent]) -> None:
        for event in events:
            if event.last and event.kind != "refused":
                self._request(event)
        self._flush()

    def _flush(self) -> None:
        for entries in (self._names, self._slices):
            if entries:
                piece = b",\n" + msgspec.json.encode(entries)[1:-1]
                self._file.write(piece, vital=entries is self._names)
                entries.clear()

    def close(self) -> None:
        self._file.write(b"\n]}\n", vital=True)
        self._file.close()

    def _task(self, stats: BatchStats) -> None:
        if (detail := stats.detail) is None or not detail.spans:
            return
        (task,) = stats.rows()  # A task with spans is never batched.
        pid, own = self._process(stats), {"request_id": task.request_id}
        spans = [(kind, self._us(start), self._us(end)) for kind, start, end in detail.spans]
        detail.spans = None  # The caller's outputs would keep them.
        start, end = spans[0][1], spans[-1][2]
        spec = self._stages[task.position]
        if (queued := self._us(task.queued)) < start:
            self._slice("wait", pid, self._lane(pid, "waiting", queued, start), queued, start, own)
        lane = self._lane(pid, "work", start, end)
        self._slice(spec.name, pid, lane, start, end, own | of_task(task, spec), "visit")
        for kind, begun, ended in spans:
            self._slice(kind, pid, lane, begun, ended, own)
        if not stats.late:
            self._stops.setdefault(task.request_id, []).append((start, pid, lane))

    def _request(self, event: RequestEvent) -> None:
        request, pid = event.request, self._pid
        start, end = self._us(request.submitted_at), self._us(event.at)
        lane = self._lane(pid, "request", start, end)
        outcome = event.error.code if event.error else "dropped" if event.reason else "ok"
        args = {"request_id": request.id, "outcome": outcome}
        self._slice(request.id, pid, lane, start, end, args, "request")
        if stops := self._stops.pop(request.id, None):
            flow = {"name": "request", "cat": "flow", "id": next(self._flow_ids), "bp": "e"}
            points = sorted([(start, pid, lane), *stops])
            for phase, (at, process, tid) in zip(f"s{'t' * len(stops[1:])}f", points, strict=True):
                self._slices.append(flow | {"ph": phase, "ts": at, "pid": process, "tid": tid})

    def _slice(
        self, name: str, pid: int, lane: int, start: int, end: int, args: object, kind: str = ""
    ) -> None:
        entry = {"ph": "X", "name": name, "cat": kind or name, "pid": pid, "tid": lane}
        self._slices.append(entry | {"ts": start, "dur": max(end - start, 0), "args": args})

    def _lane(self, pid: int, kind: str, start: int, end: int) -> int:
        """The lane that was freed last before `start`, or a new one."""
        lanes = self._lanes.setdefault((pid, kind), [])
        if free := bisect_right(lanes, (start + 1, 0)):
            lane = lanes.pop(free - 1)[1]
        else:
            lane = _FIRST_LANE[kind] + next(self._lane_ids)
            self._name(pid, lane, "thread_name", name=f"{kind} {len(lanes)}")
        insort(lanes, (end, lane))
        return lane

    def _process(self, task: BatchStats) -> int:
        if (pid := self._pids.get(task.worker_id)) is None:
            name, pid = self._describe_worker(task.worker_id) or (
                self._stages[task.position].label,
                0,
            )
            pid = self._pids[task.worker_id] = pid or _NO_PID + task.worker_id
            self._name(pid, 0, "process_name", name=name)
            self._name(pid, 0, "process_sort_index", sort_index=task.position)
        return pid

    def _name(self, pid: int, lane: int, what: str, **args: object) -> None:
        self._names.append({"ph": "M", "name": what, "pid": pid, "tid": lane, "args": args})

    def _us(self, time: float) -> int:
        return int((time - self._zero) * 1e6)
