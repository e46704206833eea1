"""Keeps the workers alive once the pipeline is up: it replaces those that die or hang.

A death with requests in the worker is theirs to answer for, and the scheduler finds out whose.
Only a failed start, or a death with none there, counts toward `max_restarts`.
"""

from __future__ import annotations

from math import inf

from orchestrator.runtime.failures import Announcer, WorkerFailure
from orchestrator.runtime.replicas import Fleet, Replica
from orchestrator.runtime.startup import Startup, Timeouts
from orchestrator.scheduler.core import Scheduler
from orchestrator.scheduler.state import Worker
from orchestrator.wire import messages as m

_BACK_OFF_S = 0.1  # Before the second restart in a row. It doubles from there.
_LONGEST_BACK_OFF_S = 10.0
_STEADY_S = 60.0  # A worker that has lived this long, or has served a request, clears its record.


class Supervisor:
    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        startup: Startup,
        timeouts: Timeouts,
        announcer: Announcer,
        now: float,
    ) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._loads = startup.loads
        self._start_limit = min(timeouts.whole, timeouts.stage)
        self._announcer = announcer
        self._unwell: set[Replica] = set()  # Those with a time limit or a restart ahead.
        self.replica_of: dict[Worker, Replica] = {}
        for replica, batch in startup.batches.items():
            self._admit(replica, batch, now)

    def on_report(self, replica: Replica, report: m.Report, now: float) -> None:
        if replica.worker is not None:
            if (poison := self._scheduler.report(replica.worker, report, now)) is not None:
                self._down(replica, f"lost its device ({poison})", now, charged=True)
            return
        for message in report.messages:
            if replica.state == "starting":
                self._handshake(replica, message, now)

    def on_exit(self, replica: Replica, cause: str, now: float) -> None:
        if replica.state != "dead":
            self._down(replica, cause, now)

    def on_hang(self, worker: Worker, now: float) -> None:
        """The scheduler has dealt with this worker's requests already."""
        replica = self.replica_of.pop(worker)
        replica.worker = None
        cause = f"gave no result or chunk within timeout_s ({replica.spec.runtime.timeout_s:g} s)"
        self._replace(replica, cause, now)

    def expire(self, now: float) -> float:
        """Restart those whose time has come, and return the next such time."""
        due = inf
        for replica in list(self._unwell):
            if replica.state == "starting" and replica.due <= now:
                self._down(replica, f"did not start again within {self._start_limit:g} s", now)
            if replica.state == "dead" and replica.handle is not None:
                continue  # It may still hold its device's memory, and its exit will wake us.
            if replica.state == "dead" and replica.due <= now:
                replica.restarts += 1
                replica.due = now + self._start_limit
                self._fleet.launch(replica)
            due = min(due, replica.due)
        return due

    def _handshake(self, replica: Replica, message: m.FromWorker, now: float) -> None:
        if isinstance(message, m.Hello):
            message = self._fleet.greet(replica, message) or message
        if isinstance(message, m.Described):
            replica.send(self._loads[replica.spec.stage_id])
        elif isinstance(message, m.Ready):
            self._admit(replica, message.max_batch_size, now)
        elif isinstance(message, m.StartFailed):
            cause = f"did not start again: {message.message}\n{message.traceback}"
            self._down(replica, cause.rstrip(), now)

    def _admit(self, replica: Replica, batch: int, now: float) -> None:
        replica.state, replica.due, replica.ready_since = "ready", inf, now
        replica.loaded = True
        replica.worker = self._scheduler.add_worker(replica.position, batch)
        self.replica_of[replica.worker] = replica
        self._unwell.discard(replica)

    def _down(self, replica: Replica, cause: str, now: float, charged: bool = False) -> None:
        worker, replica.worker = replica.worker, None
        explained = charged
        if worker is not None:
            explained |= bool(worker.held)
            if worker.served or now - replica.ready_since > _STEADY_S:
                replica.strikes = 0
            del self.replica_of[worker]
            self._scheduler.worker_died(worker, cause, now, charged)
        replica.strikes += not explained
        self._replace(replica, cause, now)

    def _replace(self, replica: Replica, cause: str, now: float) -> None:
        spec, limit = replica.spec, replica.spec.runtime.max_restarts
        if replica.handle is not None:
            replica.handle.kill()
        replica.state, replica.given_up = "dead", replica.strikes > limit
        headline, *details = cause.split("\n", 1)
        if replica.given_up:
            replica.due = inf
            self._unwell.discard(replica)
            outcome = (
                f"Given up: it has failed {replica.strikes} times in a row (max_restarts: {limit})."
            )
        else:
            pause = _BACK_OFF_S * 2 ** min(replica.strikes - 2, 10) if replica.strikes > 1 else 0
            replica.due = now + min(pause, _LONGEST_BACK_OFF_S)
            self._unwell.add(replica)
            outcome = "Restarting it."
        text = "\n".join([f"its worker {headline}. {outcome}", *details])
        if all(each.given_up for each in self._fleet.replicas if each.spec is spec):
            self._scheduler.give_up(replica.position, text, now)
        self._announcer.announce(
            WorkerFailure(
                spec.stage_id,
                spec.name,
                replica.place.replica,
                replica.pid,
                f"{spec.label}: {text}",
                replica.given_up,
            )
        )
