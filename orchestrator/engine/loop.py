"""The event loop: one thread that waits on the sockets, the callers and the next deadline at once.

Other threads reach it only through `post`. It hands events to the scheduler, and carries out the
actions that the scheduler leaves.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.connectors.arena import Lease
from orchestrator.connectors.pool import SlotPool, portable
from orchestrator.engine.busy_polling import SpinPolicy
from orchestrator.engine.control.controller import Controller
from orchestrator.engine.control.operations import Operation
from orchestrator.engine.setup import Setup
from orchestrator.engine.workers.failures import FailureNotifier, log
from orchestrator.engine.workers.local import LocalHost
from orchestrator.engine.workers.process import ProcessGroup
from orchestrator.engine.workers.replicas import Replica, ReplicaSet, WorkerExited, store_specs
from orchestrator.engine.workers.shutdown import stop_workers
from orchestrator.engine.workers.startup import Startup
from orchestrator.engine.workers.supervisor import Supervisor
from orchestrator.errors import EngineDeadError, OmniError
from orchestrator.metrics.recorder import Recorder
from orchestrator.scheduler import actions
from orchestrator.scheduler.interface import (
    RequestEvent,
    Submission,
)
from orchestrator.scheduler.scheduler import Scheduler
from orchestrator.transport.channel import Channel
from orchestrator.transport.poller import Poller, Waker
from orchestrator.transport.zmq_ipc import IpcChannel, IpcTransport
from orchestrator.wire.messages import Report

if TYPE_CHECKING:
    from orchestrator.engine.cluster.gateway import Gateway
    from orchestrator.engine.store_cleanup import Stored

T = TypeVar("T")
Command = Submission | Report | WorkerExited | Callable[[float], object]  # The last takes the time.


class Engine:
    scheduler: Scheduler
    controller: Controller
    startup: Startup

    def __init__(self, setup: Setup) -> None:
        self.notifier = FailureNotifier()
        self.ended: str | None = None  # Why it takes no more work.
        self.replica_set = ReplicaSet(setup.pipeline, self.post)
        self._setup = setup
        self._pid = os.getpid()
        self._commands = deque[Command]()
        self._rung = False
        self._closing = False
        self._waker = Waker()
        self._pool: SlotPool | None = None
        self._gateway: Gateway | None = None
        self._stored: Stored | None = None
        self._started = SimpleQueue[BaseException | None]()
        self._thread = threading.Thread(target=self._run, name="omni-loop", daemon=True)

    def start(self) -> None:
        """Returns once every stage is ready; or, with `check_only`, imported."""
        try:
            self._thread.start()
            if (error := self._started.get()) is not None:
                raise error
        except BaseException:
            self.close()
            raise

    # For any thread.

    def post(self, command: Command) -> bool:
        """Have the loop act on this. False if the engine has ended."""
        self._commands.append(command)
        self._waker.wake()
        return self.ended is None

    def submit(self, requests: list[Submission]) -> None:
        """As `post`, with no system call while the loop has yet to wake.

        If Ctrl-C lands between the flag and the ring, the caller's abort rings.
        """
        self._commands.extend(requests)
        if not self._rung:
            self._rung = True
            self._waker.wake()
        if self.ended is not None or self._pid != _process_id:
            self.check_open()

    def call(self, function: Callable[[], T]) -> T:
        """Run a function on the loop, after all that was posted before, and wait for it."""
        if threading.current_thread() is self._thread or self._pid != _process_id:
            return function()
        answer = SimpleQueue[T]()
        return answer.get() if self.post(_Call(function, answer)) else function()

    def lend(self, size: int) -> Lease | None:
        pool = self._pool
        return self.call(lambda: None if pool is None or self.ended else pool.take(size))

    def check_open(self) -> None:
        if self._pid != _process_id:
            raise EngineDeadError("an engine can't be used after a fork: make one in this process")
        if self.ended is not None:
            raise EngineDeadError(self.ended)

    def act(self, action: Callable[[], object]) -> bool:
        """As `call`, for a change. False if the engine has ended, and nothing was done."""

        def attempt() -> bool:
            if is_open := self.ended is None and self._pid == _process_id:
                action()
            return is_open

        return self.call(attempt)

    def operate(self, operation: Operation[T]) -> Future[T]:
        """Start an operation on the loop."""
        future = Future[T]()
        future.set_running_or_notify_cancel()  # It runs to its end, whoever waits.
        if not self.act(lambda: self.controller.operations.start(operation, future)):
            self.check_open()
        return future

    def status(self) -> dict[str, Any]:
        snapshot = self.scheduler.snapshot()
        stages = [
            {
                "stage_id": spec.stage_id,
                "name": spec.name,
                "queued": snapshot.stages[position].queued,
                "workers": [rank for r in self.replica_set.of(position) for rank in r.status()],
            }
            for position, spec in enumerate(self._setup.pipeline.stages)
        ]
        return {
            "in_flight": snapshot.in_flight,
            "shared_bytes": 0 if (pool := self._pool) is None else pool.leased_bytes,
            "sessions": {"open": snapshot.stages[0].sessions, "waiting": snapshot.waiting_sessions},
            "paused": self.controller.sleep.paused,
            "stages": stages,
            **(self._gateway.status() if self._gateway else {}),
        }

    def close(self) -> None:
        if self._pid != _process_id:
            return
        self._closing = True
        self._waker.wake()
        # The collector may get here on a thread of the engine's own, which the loop will wait for.
        ours = threading.current_thread().name in _OWN_THREADS
        if not ours and self._thread.ident is not None:
            self._thread.join()

    # The loop's thread.

    def _run(self) -> None:
        reason = "the engine has been closed"
        supervisor = None
        with ExitStack() as closers:
            closers.callback(self._let_go)
            try:
                self._assemble(closers)
                self._start()
                self._process_group.before_requests = False
                if self._closing:
                    raise EngineDeadError("the engine was closed while it was starting")
                if not self._setup.check_only:
                    supervisor = self._supervise()
                self._started.put(None)
                if supervisor is not None:
                    self._serve(supervisor)
            except BaseException as error:
                self._started.put(error)
                if supervisor is not None or not isinstance(error, OmniError):
                    reason = f"the engine has stopped on an error of its own: {error!r}"
                    log.exception("%s", reason)
            finally:
                self.ended = reason
                if supervisor is not None:
                    self._abandon(reason)

    def _assemble(self, closers: ExitStack) -> None:
        """Make the parts, which end in the opposite order."""
        setup, replica_set, cluster = self._setup, self.replica_set, self._setup.cluster
        self.recorder = closers.enter_context(
            closing(Recorder(setup.pipeline, setup.wishes, self._describe_worker))
        )
        process_group = self._process_group = closers.enter_context(closing(ProcessGroup()))
        process_group.before_requests = True
        self._pool = pool = SlotPool(setup.pipeline.shm_limit, process_group.folder)
        self._poller = closers.enter_context(closing(Poller(self._waker)))
        if not portable():
            self._ipc = closers.enter_context(
                closing(IpcTransport(self._poller, process_group.folder))
            )
        recruits = closers.enter_context(ExitStack())
        if cluster is not None or portable():
            from orchestrator.engine.cluster.gateway import Gateway

            self._gateway = closers.enter_context(
                closing(Gateway(setup, self._poller, pool, replica_set))
            )
        here = LocalHost(setup.pipeline, process_group, self._open_channel, pool.spec, self.post)
        for place in setup.placement.workers:
            replica_set.add(place, here, remote=False)
        for place in cluster.awaited if cluster else ():
            replica_set.add(place, None, remote=True)
        self.startup = Startup(setup, replica_set)
        if store_specs(setup.pipeline):
            from orchestrator.engine.store_cleanup import Stored

            stored = Stored(setup.pipeline, self.startup.loader.store_prefix)
            self._stored = closers.enter_context(closing(stored))
        closers.callback(stop_workers, replica_set.replicas, process_group)
        if cluster is not None and self._gateway is not None:
            recruits.enter_context(cluster.recruiter(self._gateway.port.number, self._fail_start))

    def _open_channel(self, replica: Replica) -> Channel:
        def kill() -> None:
            if replica.handle is not None:
                replica.handle.kill()

        if self._gateway is not None and portable():
            return self._gateway.open_local_channel(replica.worker_id, kill)
        return IpcChannel(self._ipc, replica.worker_id, kill)

    def _fail_start(self, error: OmniError) -> None:
        def fail(now: float) -> None:
            if not self.startup.done:
                raise error
            log.warning("%s", error)

        self.post(fail)

    def _start(self) -> None:
        startup, due = self.startup, 0.0
        while not startup.done and not self._closing:
            reports, now = self._poller.wait(due)
            self._take(startup, reports, now)
            due = min(startup.advance(now), self._gateway.write(now) if self._gateway else inf)

    def _let_go(self) -> None:
        self._commands.clear()
        self._waker.close()
        self._pool = None
        for replica in self.replica_set.replicas:
            replica.host = None

    def _supervise(self) -> Supervisor:
        loader = self.startup.loader
        stepped = [stage_id for stage_id, traits in loader.traits.items() if traits.stepped]
        self.scheduler = Scheduler(self.startup.pipeline, stepped, self.lend)
        supervisor = self._supervisor = Supervisor(
            self.replica_set, self.scheduler, loader, self._setup.timeouts, self.notifier
        )
        self.controller = Controller(self.scheduler, supervisor)
        supervisor.advance(now := monotonic())
        self.controller.advance(now)
        return supervisor

    def _serve(self, supervisor: Supervisor) -> None:
        scheduler, controller, pool, due = self.scheduler, self.controller, self._pool, 0.0
        assert pool is not None
        spinning = SpinPolicy(scheduler, self._setup.placement)
        while not self._closing:
            reports, now = self._poller.wait(due, spinning.should_spin())
            self._rung = False
            scheduler.set_time(now)
            self._take(supervisor, reports, now)
            self._perform(scheduler.expire(), now)
            due = min(supervisor.advance(now), controller.advance(now))
            admitted = scheduler.admitted
            self._perform(scheduler.dispatch(), now)
            if scheduler.admitted < admitted:
                due = now  # An operation may be waiting for the request that dispatch has ended.
            due = min(due, scheduler.next_deadline(), pool.trim(now))
            if self._gateway is not None:
                due = min(due, self._gateway.write(now))

    def _take(self, keeper: Startup | Supervisor, reports: list[Report], now: float) -> None:
        by_worker_id, on_report = self.replica_set.by_worker_id, keeper.on_report
        if self._stored is not None:
            on_report = partial(self._stored.before, on_report)
        if self._gateway is not None:
            self._gateway.read(on_report, now)
        for report in reports:
            if (replica := by_worker_id.get(report.worker_id)) is not None:
                on_report(replica, report, now)
        for _ in range(len(self._commands)):
            command = self._commands.popleft()  # If the loop fails, `_abandon` must find the rest.
            if isinstance(command, Submission):
                self.scheduler.submit(command)
            elif isinstance(command, Report):
                if (replica := by_worker_id.get(command.worker_id)) is not None:
                    on_report(replica, command, now)
            elif isinstance(command, WorkerExited):
                keeper.on_exit(self.replica_set.reap(command.worker_id), command.cause, now)
            else:
                command(now)

    def _perform(self, todo: list[actions.Action], now: float) -> None:
        for action in todo:
            if type(action) is actions.SendToWorker:
                replica = self.replica_set.by_worker_id.get(action.worker_id)
                if replica is not None and replica.handle is not None:
                    replica.handle.send(action.inbox, action.control)
            elif type(action) is actions.RecordStats:
                self.recorder.add_stats(action.stats)
            elif type(action) is actions.DeliverEvents:
                self.recorder.add_events(action.events)
                _deliver(action.events)
            elif type(action) is actions.NotifySession:
                action.session.sink(action.kind, action.place, action.reason)
            elif type(action) is actions.CompleteRpc:
                self.controller.rpc.on_reply(action.reply, action.values)
            elif type(action) is actions.ReplaceWorker:
                self._supervisor.on_hang(action.worker, now)

    def _describe_worker(self, worker_id: int) -> tuple[str, int | None] | None:
        if (replica := self.replica_set.by_worker_id.get(worker_id)) is None:
            return None
        return replica.label, None if replica.remote or replica.place.inline else replica.pid

    def _abandon(self, reason: str) -> None:
        """End every request, those that the scheduler has not seen included."""
        self.scheduler.set_time(now := monotonic())
        self.controller.close(reason)
        unsubmitted = []
        while self._commands:
            command = self._commands.popleft()
            if isinstance(command, Submission):
                unsubmitted.append(command)
            elif isinstance(command, _Call):
                command(now)
        self._perform(self.scheduler.shut_down(reason, unsubmitted), now)


class _Call:
    def __init__(self, function: Callable[[], T], answer: SimpleQueue[T]) -> None:
        self._run: Callable[[], None] = lambda: answer.put(function())

    def __call__(self, now: float) -> None:
        self._run()


def _deliver(events: list[RequestEvent]) -> None:
    """Hand the events to their callers, each caller's in one piece, and empty the list."""
    by_sink: dict[Any, list[RequestEvent]] = {}
    for event in events:
        if (sink := event.request.sink) is None:
            continue
        if (batch := by_sink.get(sink)) is None:
            by_sink[sink] = [event]
        else:
            batch.append(event)
        if event.last:
            event.request.sink = None  # Unread events would otherwise keep themselves alive.
    events.clear()
    while by_sink:
        sink, batch = by_sink.popitem()
        sink.push(batch)


_OWN_THREADS = {
    f"omni-{name}"
    for name in ("loop", "waiter", "relay", "inline", "watchdog", "sampler", "writer", "stores")
}
_process_id = os.getpid()


def _after_fork() -> None:
    global _process_id
    _process_id = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
