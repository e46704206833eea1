"""The operations that change a running pipeline: calls, sleep and pauses."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Collection, Hashable
from math import inf
from pathlib import Path
from typing import TypeVar

from orchestrator.engine.control.reload import Reloader
from orchestrator.engine.control.replay_log import (
    TAGS,
    ReplayLog,
    UserCall,
    replay_key,
    sleep_call,
    wake_call,
)
from orchestrator.engine.control.rpc import Broadcast, Calls, Operation, RpcCall, RpcResult, failure
from orchestrator.engine.workers.loader import Loader
from orchestrator.engine.workers.replicas import Replica, ReplicaSet
from orchestrator.engine.workers.supervisor import Supervisor
from orchestrator.errors import OmniError, RpcError
from orchestrator.scheduler.interface import (
    RpcState,
)
from orchestrator.scheduler.scheduler import Scheduler

T = TypeVar("T")


class Controller:
    def __init__(
        self, replica_set: ReplicaSet, scheduler: Scheduler, loader: Loader, supervisor: Supervisor
    ) -> None:
        self.calls = Calls(scheduler)
        nodes = self._stages = replica_set.pipeline.stages
        self.replay_log = ReplayLog(
            {at for at, n in enumerate(nodes) if loader.traits[n.stage_id].sleeps}
        )
        self.reloader = Reloader(
            replica_set, scheduler, loader, supervisor, self.calls, self.replay_log
        )
        supervisor.describe_drift = self.replay_log.describe_drift
        loader.on_written = self._note_written
        self.sleeping = False  # From the start of a sleep until all is awake. Any thread may read.
        self.paused = False
        self._replica_set = replica_set
        self._scheduler = scheduler
        self._loader = loader
        self._supervisor = supervisor
        self._turns = deque[object]()
        self._replaying = False
        # By position, the calls of `collective_rpc` that are under way, oldest first.
        self._in_flight = [OrderedDict[UserCall, None]() for _ in nodes]

    def advance(self, now: float) -> float:
        fresh = self._supervisor.fresh
        while fresh:
            self.calls.operations[self._prime(fresh.pop())] = None
        return self.calls.advance(now) if self.calls.operations else inf

    def in_turn(self, operation: Operation[T], deadline: float = inf) -> Operation[T]:
        """Changes of state happen one at a time, in the order asked."""
        self._turns.append(operation)
        try:
            if not (yield from self.calls.until(lambda: self._turns[0] is operation, deadline)):
                raise OmniError("the time ran out while an earlier operation was at work")
            return (yield from operation)
        finally:
            self._turns.remove(operation)

    # Calls.

    def replicas(self, positions: Collection[int] | None = None) -> list[Replica]:
        return [
            r for r in self._replica_set.replicas if positions is None or r.position in positions
        ]

    def need_workers(self, what: str, positions: Collection[int]) -> None:
        """Nobody can tell what such a stage would have made of a call, or whether it needs it."""
        for position in positions:
            if all(each.gone for each in self._replica_set.of(position)):
                label = self._stages[position].label
                raise RpcError(f"{what} was not called: {label} has no worker")

    def call(
        self, what: str, entry: UserCall, replay: Hashable, deadline: float
    ) -> Operation[list[RpcResult]]:
        """A `collective_rpc`."""
        # An older call that waking repeats would otherwise come after this one, and undo it.
        if not (yield from self.calls.until(lambda: not self._replaying, deadline)):
            raise RpcError(f"{what} was not called: the time ran out while the weights were waking")
        self.need_workers(what, entry.positions)
        for position in entry.positions:
            self._in_flight[position][entry] = None
        try:
            outcomes, error = yield from self._call_in_order(what, entry, replay, deadline)
        finally:
            for position in entry.positions:
                del self._in_flight[position][entry]
        if error is not None:
            for each in outcomes:
                if each.worker is not None and (each.values or each.error):
                    self.replay_log.note_unsaved(what, each.replica.position)
            raise error
        if not (answers := {each.replica.position: each for each in outcomes if each.values}):
            labels = (self._stages[position].label for position in entry.positions)
            raise RpcError(f"there is no method {what} on {' or '.join(labels)}")
        for outcome in answers.values():
            self.replay_log.record(what, entry, replay, outcome)
        return outcomes

    def _call_in_order(
        self, what: str, entry: UserCall, replay: Hashable, deadline: float
    ) -> Operation[tuple[list[RpcResult], RpcError | None]]:
        """Calls go to each worker in the order asked, and must enter the replay_log in it too."""

        def is_saved(outcome: RpcResult) -> bool:
            return replay_key(entry.procedure, replay, outcome) is not None

        def follows_another() -> bool:
            return any(next(iter(self._in_flight[at])) is not entry for at in entry.positions)

        def is_over() -> bool:
            answered = broadcast.advance(self.replicas(entry.positions))
            if entry.abandoned:  # It goes on, so that it is saved if it does succeed.
                broadcast.abandon()
            outcomes = broadcast.outcomes
            saved = any(map(is_saved, outcomes)) and not any(each.error for each in outcomes)
            return answered and not (saved and follows_another())

        state: RpcState = "wanted" if deadline == inf else "timed"
        broadcast = Broadcast(self.calls, entry.procedure, state, is_saved, retries=0)
        if (yield from self.calls.until(is_over, deadline)):
            return broadcast.outcomes, failure(what, broadcast.outcomes)
        broadcast.abandon()
        for outcome in broadcast.outcomes:
            self.calls.time_out(outcome)
        late = f"{what} has run, but is not replayed: the time ran out on an earlier call"
        return broadcast.outcomes, failure(what, broadcast.outcomes) or RpcError(late)

    def everywhere(
        self, procedure: RpcCall, positions: Collection[int] | None = None
    ) -> Operation[list[RpcResult]]:
        """Call a control hook until one fails, or every worker that is there has answered.

        The caller writes the replay_log before anything else happens, so no worker misses the call.
        """
        broadcast = Broadcast(self.calls, procedure, "control", lambda _: True, retries=1)
        yield from self.calls.until(lambda: broadcast.advance(self.replicas(positions)))
        return broadcast.outcomes

    def _note_written(self, position: int, files: list[str]) -> None:
        self.replay_log.note_written(position, set(map(Path, files)), self._in_flight[position])

    def _prime(self, replica: Replica) -> Operation[None]:
        worker, stripped = replica.worker, self.reloader.is_stripped(replica)
        # A reload replaces every worker of the stage, so they agree whatever the files hold.
        if worker is not None and replica.order is None:
            under_way = self._in_flight[replica.position]
            if reason := self.replay_log.overwritten(replica.position, under_way):
                self._supervisor.down(replica, f"could not catch up: {reason}", self.calls.now)
        for procedure in list(
            self.replay_log.catching_up(replica.position, replica.order, stripped)
        ):
            if replica.worker is not worker:
                return
            [outcome] = yield from self.calls.ask(procedure, [replica], phase="replaying")
            if outcome.error is not None and replica.worker is worker:
                cause = f"could not catch up: {procedure.method} {outcome.error}"
                self._supervisor.down(replica, cause, self.calls.now)
        if replica.worker is worker and worker is not None:
            replica.asleep = self.replay_log.asleep
            self._supervisor.open(replica, self.calls.now)

    # Sleep and pauses.

    def sleep(self, level: int, abort: bool, deadline: float) -> Operation[list[RpcResult]]:
        self.sleeping = True
        try:
            yield from self._drain(abort, deadline)
            yield from self._until_stopped(deadline)
            outcomes = yield from self.everywhere(sleep_call(level))
            if error := failure("sleep", outcomes):
                yield from self._undo_sleep(level, outcomes)
                raise error
            self._note_asleep(level, outcomes)
            return outcomes
        finally:
            self._settle()

    def _until_stopped(self, deadline: float) -> Operation[None]:
        """A stage may work on at a request that has been aborted."""

        def busy() -> list[Replica]:
            return [
                each
                for each in self._replica_set.replicas
                if each.worker and each.worker.task_count
            ]

        self._scheduler.set_quiescing(True)
        stopped = yield from self.calls.until(lambda: not busy(), deadline)
        self._scheduler.set_quiescing(False)
        if not stopped:
            raise OmniError(
                f"the time ran out while {busy()[0].label} was still at a request that has been "
                "aborted, and nothing is asleep. Wait longer, or have it read request.cancelled."
            )

    def _note_asleep(self, level: int, outcomes: list[RpcResult]) -> None:
        self.replay_log.fall_asleep(level)
        for outcome in outcomes:
            if outcome.worker is outcome.replica.worker:
                outcome.replica.asleep = TAGS

    def _undo_sleep(self, level: int, outcomes: list[RpcResult]) -> Operation[None]:
        """Nobody knows how far a worker got before its `sleep` raised, so it is replaced."""
        awake = TAGS - self.replay_log.asleep
        failed = [e.replica for e in outcomes if e.error and e.worker is e.replica.worker]
        yield from self.reloader.replace(failed, "its sleep raised")
        yield from self.reloader.until_settled()
        self._note_asleep(level, outcomes)
        yield from self._wake(awake)

    def wake_up(self, tags: frozenset[str]) -> Operation[None]:
        try:
            if tags & self.replay_log.asleep:
                yield from self._wake(tags)
        finally:
            self._settle()

    def _wake(self, tags: frozenset[str]) -> Operation[None]:
        self._replaying = "weights" in tags and self.replay_log.dropped
        try:
            yield from self._wake_workers(tags | (TAGS - self.replay_log.asleep))
        finally:
            self._replaying = False
        self.replay_log.wake(tags)

    def _wake_workers(self, tags: frozenset[str]) -> Operation[None]:
        """A worker that fails stays asleep, and only such are asked the next time."""
        retries = 1
        while True:
            yield from self.reloader.until_settled()
            if not (late := [r for r in self.replicas() if r.asleep & tags and not r.gone]):
                break
            waking = late[0].asleep & tags
            alike = [each for each in late if each.asleep & tags == waking]
            outcomes = yield from self.calls.ask(wake_call(waking), alike)
            for outcome in outcomes:
                yield from self._after_waking(outcome, waking)
            final = [e for e in outcomes if e.hung or not (e.died and retries)]
            if error := failure("wake_up", final):
                raise error
            retries -= any(each.died for each in outcomes)

    def _after_waking(self, outcome: RpcResult, tags: frozenset[str]) -> Operation[None]:
        replica = outcome.replica
        again = (
            self.replay_log.after_reloading_weights(replica.position) if "weights" in tags else []
        )
        for procedure in again:
            if outcome.error is None and outcome.worker is replica.worker:
                [repeated] = yield from self.calls.ask(procedure, [replica])
                outcome.died, outcome.number = repeated.died, repeated.number
                outcome.error = repeated.error and (
                    f"could not repeat a `replay` call: {procedure.method} {repeated.error}. "
                    "To wake without it, call forget_replay first"
                )
                if repeated.error and outcome.worker is replica.worker:
                    replica.asleep = TAGS  # Its hook has run, and must not run twice.
                    yield from self.calls.ask(sleep_call(self.replay_log.level), [replica])
        if outcome.error is None and outcome.worker is replica.worker:
            replica.asleep -= tags

    def pause(self, abort: bool, deadline: float) -> Operation[None]:
        try:
            yield from self._drain(abort, deadline)
            self.paused = True
        finally:
            self._settle()

    def resume(self) -> Operation[None]:
        self.paused = False
        self._settle()
        yield from ()

    def _drain(self, abort: bool, deadline: float) -> Operation[None]:
        scheduler = self._scheduler
        scheduler.set_paused(True)
        if abort:
            scheduler.abort_admitted()
        scheduler.set_draining(True)
        drained = yield from self.calls.until(lambda: not scheduler.admitted, deadline)
        scheduler.set_draining(False)
        if not drained:
            raise OmniError(
                f"the time ran out with requests still running ({scheduler.admitted}), "
                "and nothing has changed. Wait longer, or pass mode='abort'."
            )

    def _settle(self) -> None:
        self.sleeping = bool(self.replay_log.asleep)
        self._scheduler.set_paused(self.sleeping or self.paused)
