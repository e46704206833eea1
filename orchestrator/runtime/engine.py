"""The event loop: one thread that waits on the sockets, the callers and the next deadline at once.

Other threads reach it only through `post`. It hands events to the scheduler, and carries out the
actions that the scheduler leaves.
"""

from __future__ import annotations

import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from orchestrator.config.graph import Pipeline
from orchestrator.config.placement import Placement
from orchestrator.connectors.arena import Lease
from orchestrator.connectors.pool import Pool
from orchestrator.errors import EngineDeadError, OmniError, RequestFailed
from orchestrator.runtime.failures import Announcer, log
from orchestrator.runtime.hub import Hub
from orchestrator.runtime.replicas import Exited, Fleet
from orchestrator.runtime.shutdown import stop_workers
from orchestrator.runtime.startup import Startup, Timeouts
from orchestrator.runtime.supervisor import Supervisor
from orchestrator.scheduler.core import Scheduler
from orchestrator.scheduler.state import Event, Request
from orchestrator.wire.messages import Report

T = TypeVar("T")
Command = Request | Report | Exited | Callable[[float], object]  # The last takes the time.


class Engine:
    scheduler: Scheduler
    startup: Startup

    def __init__(
        self,
        pipeline: Pipeline,
        placement: Placement,
        timeouts: Timeouts,
        check_only: bool = False,
    ) -> None:
        """Returns once every stage is ready; or, with `check_only`, imported."""
        self.announcer = Announcer()
        self.ended: str | None = None  # Why it takes no more work.
        self._pid = os.getpid()
        self._commands = deque[Command]()
        self._rung = False
        self._closing = False
        self._pool: Pool | None = Pool(pipeline.shm_limit)
        self._hub = Hub()
        self._fleet = Fleet(pipeline, placement, self._hub, self._pool.spec, self.post)
        started = SimpleQueue[BaseException | None]()
        self._thread = threading.Thread(
            target=self._run,
            args=(pipeline, timeouts, check_only, started),
            name="omni-loop",
            daemon=True,
        )
        try:
            self._thread.start()
            if (error := started.get()) is not None:
                raise error
        except BaseException:
            self.close()
            raise

    # For any thread.

    def post(self, command: Command) -> bool:
        """Have the loop act on this. False if the engine has ended."""
        self._commands.append(command)
        self._hub.ring()
        return self.ended is None

    def submit(self, requests: list[Request]) -> None:
        """As `post`, with no system call while the loop has yet to wake.

        If Ctrl-C lands between the flag and the ring, the caller's abort rings.
        """
        self._commands.extend(requests)
        if not self._rung:
            self._rung = True
            self._hub.ring()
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

    def status(self) -> dict[str, Any]:
        board, host = self.scheduler.board, socket.gethostname()
        stages = [
            {"stage_id": n.spec.stage_id, "name": n.spec.name, "queued": n.queued, "workers": []}
            for n in board.nodes
        ]
        for each in self._fleet.replicas:
            worker = {"pid": each.pid, "host": host, "state": each.state, "restarts": each.restarts}
            stages[each.position]["workers"].append(worker)  # type: ignore[attr-defined]
        shared = 0 if (pool := self._pool) is None else pool.leased_bytes
        return {"in_flight": len(board.requests), "shared_bytes": shared, "stages": stages}

    def close(self) -> None:
        if self._pid != _process_id:
            return
        self._closing = True
        self._hub.ring()
        # The collector may get here on a thread of the engine's own, which the loop will wait for.
        ours = threading.current_thread().name in _OWN_THREADS
        if not ours and self._thread.ident is not None:
            self._thread.join()

    # The loop's thread.

    def _run(
        self,
        pipeline: Pipeline,
        timeouts: Timeouts,
        check_only: bool,
        started: SimpleQueue[BaseException | None],
    ) -> None:
        reason = "the engine has been closed"
        supervisor = None
        try:
            self.startup = Startup(pipeline, self._fleet, timeouts, check_only, monotonic())
            self._start(self.startup)
            if not check_only and not self._closing:
                supervisor = self._supervise(timeouts)
            started.put(None)
            if supervisor is not None:
                self._serve(supervisor)
        except BaseException as error:
            started.put(error)
            if supervisor is not None or not isinstance(error, OmniError):
                reason = f"the engine has stopped on an error of its own: {error!r}"
                log.exception("%s", reason)
        finally:
            self.ended = reason
            try:
                if supervisor is not None:
                    self._abandon(reason)
            finally:
                stop_workers(self._fleet.replicas, self._hub.mark)
                self._hub.close()
                self._commands.clear()
                self._pool = None

    def _start(self, startup: Startup) -> None:
        while startup.step != "done" and not self._closing:
            reports = self._hub.wait(startup.expire(monotonic()) - monotonic())
            commands = [self._commands.popleft() for _ in range(len(self._commands))]
            for each in (*reports, *commands):
                if isinstance(each, Exited):
                    startup.on_exit(self._fleet.reap(each.epoch), each.cause)
                elif isinstance(each, Report):
                    for message in each.messages:
                        startup.on_message(self._fleet.by_epoch[each.epoch], message, monotonic())

    def _supervise(self, timeouts: Timeouts) -> Supervisor:
        startup = self.startup
        stepped = [stage_id for stage_id, traits in startup.traits.items() if traits.stepped]
        self.scheduler = Scheduler(startup.pipeline, stepped, self.lend)
        return Supervisor(
            self._fleet, self.scheduler, startup, timeouts, self.announcer, monotonic()
        )

    def _serve(self, supervisor: Supervisor) -> None:
        scheduler, pool, due = self.scheduler, self._pool, inf
        assert pool is not None
        while not self._closing:
            reports = self._hub.wait(due - monotonic())
            self._rung = False
            now = monotonic()
            self._take(supervisor, reports, now)
            scheduler.expire(now)
            while scheduler.board.hung:
                supervisor.on_hang(scheduler.board.hung.pop(), now)
            due = supervisor.expire(now)
            scheduler.pump()
            self._act(supervisor)
            due = min(due, scheduler.next_deadline(), pool.trim(now))

    def _take(self, supervisor: Supervisor, reports: list[Report], now: float) -> None:
        scheduler, by_epoch = self.scheduler, self._fleet.by_epoch
        commands = [self._commands.popleft() for _ in range(len(self._commands))]
        for each in (*reports, *commands):
            if isinstance(each, Report):
                if (replica := by_epoch.get(each.epoch)) is not None:
                    supervisor.on_report(replica, each, now)
            elif isinstance(each, Request):
                scheduler.submit(each, now)
            elif isinstance(each, Exited):
                supervisor.on_exit(self._fleet.reap(each.epoch), each.cause, now)
            else:
                each(now)

    def _act(self, supervisor: Supervisor) -> None:
        board = self.scheduler.board
        for worker in board.dirty:
            replica = supervisor.replica_of.get(worker)
            if replica is not None and replica.handle is not None:
                replica.handle.send(worker.inbox, worker.control)
                worker.inbox, worker.control = [], []
        board.dirty.clear()
        if board.events:
            _deliver(board.events)

    def _abandon(self, reason: str) -> None:
        """End every request. It trusts little of the scheduler, which may be what failed."""
        board, now = self.scheduler.board, monotonic()
        _deliver(board.events)
        left = list(board.requests.values())
        board.requests.clear()
        for node in (*board.nodes, board.caller):
            node.queue.clear()
            node.queued = 0
            for worker in node.workers:
                worker.held.clear()
                worker.pinned.clear()
        while self._commands:
            command = self._commands.popleft()
            if isinstance(command, Request):
                left.append(command)
            elif isinstance(command, _Call):
                command(now)
        for request in left:
            request.prompt = request.joins = request.source = None
            request.visits.clear()
        error = RequestFailed("aborted", reason)
        _deliver([Event(each, "error", now, last=True, error=error) for each in left if each.sink])


class _Call:
    def __init__(self, function: Callable[[], T], answer: SimpleQueue[T]) -> None:
        self._run: Callable[[], None] = lambda: answer.put(function())

    def __call__(self, now: float) -> None:
        self._run()


def _deliver(events: list[Event]) -> None:
    """Hand the events to their callers, each caller's in one piece, and empty the list."""
    by_sink: dict[Any, list[Event]] = {}
    for event in events:
        sink = event.request.sink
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


_OWN_THREADS = ("omni-loop", "omni-waiter", "omni-relay", "omni-inline", "omni-watchdog")
_process_id = os.getpid()


def _after_fork() -> None:
    global _process_id
    _process_id = os.getpid()


os.register_at_fork(after_in_child=_after_fork)
