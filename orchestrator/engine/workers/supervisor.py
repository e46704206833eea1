"""Keeps the workers alive once the pipeline is up: it replaces those that die or hang.

A death with requests in the worker is theirs to answer for, and the scheduler finds out whose.
Only a failed start, or a death with none there, counts toward `max_restarts`.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from orchestrator.engine.workers.failures import FailureNotifier, WorkerFailure, log
from orchestrator.engine.workers.handles import ask_to_stop
from orchestrator.engine.workers.loader import Loader, StartTimeouts
from orchestrator.engine.workers.replicas import Replica, ReplicaSet
from orchestrator.scheduler.interface import (
    WorkerLimits,
    WorkerView,
)
from orchestrator.scheduler.scheduler import Scheduler
from orchestrator.wire import messages as m

_BACK_OFF_S = 0.1  # Before the second restart in a row. It doubles from there.
_LONGEST_BACK_OFF_S = 10.0
_STEADY_S = 60.0  # A worker that has lived this long, or has served a request, clears its record.
_CLOSE_S = 6.0  # For an idle worker to stop when asked.


class Supervisor:
    def __init__(
        self,
        replica_set: ReplicaSet,
        scheduler: Scheduler,
        loader: Loader,
        timeouts: StartTimeouts,
        notifier: FailureNotifier,
    ) -> None:
        self.replica_of: dict[WorkerView, Replica] = {}
        self.fresh: list[Replica] = []  # Loaded, and closed until they have caught up on calls.
        # Given a position, says how a new worker will differ from the old ones.
        self.describe_drift: Callable[[int], str] = lambda position: ""
        self._replica_set = replica_set
        self._scheduler = scheduler
        self._loader = loader
        self._patience = timeouts.whole
        self._start_limit = min(timeouts.whole, timeouts.stage)
        self._notifier = notifier
        self._vacant_until: dict[int, float] = {}  # By position.

    def on_report(self, replica: Replica, report: m.Report, now: float) -> None:
        files = report.files if replica.phase not in ("down", "stopping") else None
        if files is not None and (reason := self._loader.on_files(replica, files)):
            self.down(replica, f"has other code: {reason}", now)
            return
        if replica.worker is not None:
            if (poison := self._scheduler.on_report(report)) is not None:
                charged = all(
                    each.charged for each in report.messages if type(each) is m.GroupFailed
                )
                self.down(replica, poison, now, charged)
            return
        for message in report.messages:
            if replica.phase in ("down", "stopping"):
                return
            if (failure := self._loader.on_message(replica, message, now)) is not None:
                cause = f"did not start: {failure.message}\n{failure.traceback}"
                self.down(replica, cause.rstrip(), now)

    def on_exit(self, replica: Replica, cause: str, now: float) -> None:
        self._replica_set.unsettled = True
        if replica.stranded:
            replica.stranded = replica.given_up = False
            replica.due = now
        if replica.phase == "stopping":
            replica.phase, replica.due = "down", now
        elif replica.phase != "down":
            self.down(replica, cause, now)

    def on_hang(self, worker: WorkerView, now: float) -> None:
        """The scheduler has dealt with this worker's requests already."""
        replica = self.replica_of.pop(worker)
        replica.worker, replica.stranded = None, not worker.limits.killable
        serving = replica.phase == "serving"
        if serving:
            replica.lost_at = now
            if worker.has_served:
                replica.strikes = 0
        assert worker.stuck is not None
        self.down(replica, worker.stuck, now, charged=serving)

    def open(self, replica: Replica, now: float) -> None:
        """It has caught up, and may take work."""
        if replica.lost_at is not None:
            replica.restarting_s += now - replica.lost_at
            replica.lost_at = None
        assert replica.worker is not None
        replica.phase, replica.due = "serving", inf
        self._scheduler.set_accepting(replica.worker.worker_id, True)

    def retire(self, replica: Replica, now: float) -> None:
        """Stop a worker that has no work. Unless its host is leaving, another takes its place."""
        self._detach(replica, "was stopped", now, charged=True)
        self._replica_set.unsettled = replica.planned = True
        replica.given_up, replica.strikes = False, 0
        if replica.handle is None:
            replica.phase, replica.due = "down", now
            return
        ask_to_stop(replica.handle)
        if replica.phase != "serving":
            replica.handle.kill()
        replica.phase, replica.due = "stopping", now + _CLOSE_S

    def down(self, replica: Replica, cause: str, now: float, charged: bool = False) -> None:
        """A worker has died, or is of no more use. `charged`: a request has failed for that."""
        worker, serving = replica.worker, replica.phase == "serving"
        charged |= serving and worker is not None and bool(worker.rpcs)
        if worker is not None and (worker.has_served or now - replica.ready_since > _STEADY_S):
            replica.strikes = 0
        on_trial = replica.order is not None and not serving
        explained = charged or on_trial or (worker is not None and worker.task_count > 0)
        if explained and serving and worker is not None:
            replica.lost_at = now
        replica.strikes += not explained and replica.host is not None
        self._detach(replica, cause, now, charged)
        if on_trial:
            replica.order, replica.planned = None, True
        self._replace(replica, cause, now)

    def advance(self, now: float) -> float:
        """Move on the replicas that are not serving, and return the next time limit."""
        if not self._replica_set.unsettled:
            return inf
        for replica in list(self._replica_set.replicas):
            if replica.departing:
                self._see_off(replica, now)
            self._advance(replica, now)
        self._loader.fetch()
        self._loader.load(now)
        unwell = [
            each for each in self._replica_set.replicas if each.phase != "serving" or each.departing
        ]
        self._replica_set.unsettled = not all(each.absent for each in unwell)
        due = self._await_joiners(now)
        self._replica_set.unsettled |= due < inf
        # One that is down with a handle may still hold its device, and its exit will wake us.
        return min([due, *(r.due for r in unwell if r.phase != "down" or r.handle is None)])

    def _advance(self, replica: Replica, now: float) -> None:
        if replica.phase == "loaded":
            self._attach(replica, now)
        elif replica.phase == "down":
            if replica.absent:
                replica.due = inf
            elif replica.handle is None and replica.due <= now:
                after_failure = bool(replica.worker_id) and not replica.planned
                if not after_failure and (drift := self.describe_drift(replica.position)):
                    log.warning("%s is starting. %s", replica.label, drift)
                replica.restarts += after_failure
                replica.planned = False
                self._loader.launch(replica, self._start_limit, now)
        elif replica.due <= now and replica.phase != "stopping":
            self.down(replica, f"did not start within {self._start_limit:g} s", now)
        elif replica.due <= now and replica.handle is not None:
            replica.handle.kill()
            replica.phase = "down"

    def _see_off(self, replica: Replica, now: float) -> None:
        """Drain a replica whose host wants to leave, and then let the host go."""
        if replica.phase == "down" and replica.handle is None:
            if replica.host is not None:
                replica.host.dismiss("drained", failed=False)
            log.info("%s has left", replica.label)
            replica.host, replica.departing = None, False
            if len(self._replica_set.of(replica.position)) > 1:
                self._replica_set.replicas.remove(replica)
        elif replica.worker is not None and (replica.worker.task_count or replica.worker.rpcs):
            self._scheduler.set_accepting(replica.worker.worker_id, False)
        elif replica.phase not in ("down", "stopping"):
            self.retire(replica, now)

    def _await_joiners(self, now: float) -> float:
        """A stage whose last host has gone waits for another, but not for ever."""
        for position in range(len(self._replica_set.pipeline.stages)):
            if self._scheduler.is_unavailable(position) or not all(
                r.absent for r in self._replica_set.of(position)
            ):
                self._vacant_until.pop(position, None)
            elif self._vacant_until.setdefault(position, now + self._patience) <= now:
                del self._vacant_until[position]
                reason = (
                    f"its last worker has gone, and none joined within init_timeout "
                    f"({self._patience:g} s). Start one, and the stage will serve again."
                )
                self._scheduler.mark_unavailable(position, reason)
        return min(self._vacant_until.values(), default=inf)

    def _attach(self, replica: Replica, now: float) -> None:
        replica.phase, replica.due, replica.ready_since = "replaying", now + self._start_limit, now
        replica.asleep = frozenset()
        limits = WorkerLimits(
            replica.batch, replica.load_s, self._patience, not replica.place.inline
        )
        replica.worker = self._scheduler.add_worker(replica.position, replica.worker_id, limits)
        self.replica_of[replica.worker] = replica
        self.fresh.append(replica)

    def _detach(self, replica: Replica, cause: str, now: float, charged: bool) -> None:
        worker, replica.worker = replica.worker, None
        if worker is not None:
            del self.replica_of[worker]
            self._scheduler.on_worker_died(worker.worker_id, cause, charged)

    def _replace(self, replica: Replica, cause: str, now: float) -> None:
        spec, limit, host = replica.spec, replica.spec.runtime.max_restarts, replica.host
        if replica.handle is not None:
            replica.handle.kill()
        self._replica_set.unsettled = True
        replica.phase, replica.cause, replica.given_up = "down", cause, replica.strikes > limit
        pause = _BACK_OFF_S * 2 ** min(replica.strikes - 2, 10) if replica.strikes > 1 else 0
        replica.due = now + min(pause, _LONGEST_BACK_OFF_S)
        outcome = "Restarting it." if host is not None else "Another may join."
        if replica.given_up:
            times = f"{replica.strikes} times in a row (max_restarts: {limit})"
            outcome = f"Given up: it has failed {times}."
            replica.stranded, replica.lost_at = False, None
        elif replica.stranded:
            replica.given_up = True
            outcome = (
                "It runs inline, so it can't be killed, and starts again only when that code "
                "returns. Give the stage a process of its own to have it replaced."
            )
        if (replica.stranded or not replica.given_up) and (
            drift := self.describe_drift(replica.position)
        ):
            outcome = f"{outcome} {drift}"
        headline, *details = cause.split("\n", 1)
        text = "\n".join([f"its worker {headline}. {outcome}", *details])
        if replica.given_up and host is not None:
            host.dismiss(f"{spec.label}: {text}", failed=True)
            if all(each.given_up for each in self._replica_set.of(replica.position)):
                self._scheduler.mark_unavailable(replica.position, text)
        self._notifier.announce(
            WorkerFailure(
                spec.stage_id,
                spec.name,
                replica.place.replica,
                replica.pid,
                f"{spec.label}: {text}",
                replica.given_up,
            )
        )
