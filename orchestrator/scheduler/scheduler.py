"""The scheduler's face: events and the time go in, and actions come out.

After any calls, `pump` dispatches what can run. The loop then takes the actions off `board`:
frames for the `dirty` workers, `events` for callers, and `hung` workers to kill.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from heapq import heappop
from itertools import groupby
from math import inf
from typing import Any, get_args

from orchestrator.config.graph import Pipeline
from orchestrator.scheduler import (
    admission,
    batching,
    dispatch,
    hangs,
    recovery,
    routing,
    sessions,
    streams,
    tasks,
)
from orchestrator.scheduler.plans import downstream_first, make_board
from orchestrator.scheduler.state import (
    RUNNING,
    Event,
    Node,
    Request,
    Result,
    StageTask,
    Worker,
    WorkerLimits,
)
from orchestrator.wire import messages as m

_TICKETED = frozenset(get_args(m.Ending | m.Chunk | m.Consumed | m.Progress))


class Scheduler:
    def __init__(
        self, pipeline: Pipeline, stepped: Collection[int], lend: Callable[[int], Any]
    ) -> None:
        """`lend` gives a lease on shared memory of at least a size, or None."""
        self.board = make_board(pipeline, stepped)
        self._lend = lend
        self._max_queued = pipeline.max_queued
        self._order = [*downstream_first(self.board.nodes), self.board.caller]

    # From callers.

    def submit(self, request: Request, now: float) -> None:
        board = self.board
        board.now = now
        if request.id in board.requests:
            request.prompt = None
            board.events.append(Event(request, "refused", now, last=True))
            return
        board.submitted = request.order = board.submitted + 1
        request.finals_left = request.plan.finals
        if request.bounded and (most := self._max_queued) is not None:
            self._admit_within(request, most)
        else:
            board.requests[request.id] = request
            if not batching.admit(board, request):
                admission.admit(board, request)
        if request.timeout is not None and request.prompt is not None:
            board.set_timer(request.born + request.timeout - now, request, None)

    def _admit_within(self, request: Request, most: int) -> None:
        """A quick first stage has room for any request, so those that wait at later ones count."""
        board, full = self.board, False
        if len(board.requests) >= max(most, 1):
            self.pump()
            full = board.waiting >= max(most, 1)
        board.requests[request.id] = request
        if not full:
            admission.admit(board, request)
            if not most:  # It must start at once.
                self.pump()
                full = not any(task.state == RUNNING for task in request.tasks)
        if full:
            reason = f"the queue is full (runtime.max_queued is {most})"
            tasks.fail(board, request, "overloaded", reason)

    def abort(self, request: Request, code: str, message: str, now: float) -> None:
        self.board.now = now
        self._find(request)
        tasks.fail(self.board, request, code, message)

    def _find(self, request: Request) -> None:
        """If it is in a batch, nothing says which. Dissolving all costs each request only once."""
        if not request.tasks and request.prompt is not None:
            batching.dissolve(self.board, self.board.batches)

    def abort_all(self, requests: Iterable[Request], now: float) -> None:
        for request in requests:
            if self.board.requests.get(request.id) is request:
                self.abort(request, "aborted", "the request was aborted", now)

    def abort_ids(self, request_ids: Iterable[str], now: float) -> None:
        for request_id in request_ids:
            if (request := self.board.requests.get(request_id)) is not None:
                self.abort_all([request], now)
            elif (request := self.board.unread.get(request_id)) is not None:
                request.silenced = True

    def prompt_chunk(self, request: Request, chunk: Result | None, now: float) -> None:
        """The next chunk of a streamed prompt; or, with None, its end."""
        self.board.now = now
        if (source := request.source) is None:
            return
        if chunk is None:
            request.source = None
            streams.on_end(self.board, source, None)
        else:
            streams.on_chunk(self.board, source, chunk)

    def read(self, request: Request, units: int, now: float) -> None:
        self.board.now = now
        streams.on_read(self.board, request, units)

    # From the supervisor.

    def add_worker(self, position: int, batch: int, epoch: int = 0, **limits: Any) -> Worker:
        """`limits` are the other fields of `WorkerLimits`."""
        node = self.board.nodes[position]
        base = dispatch.base_credit(node, batch)
        worker = Worker(node, base, base, epoch, WorkerLimits(batch, **limits))
        node.workers.append(worker)
        self.board.given_up.pop(node, None)
        return worker

    def worker_died(self, worker: Worker, cause: str, now: float, charged: bool = False) -> None:
        self.board.now = now
        charged |= self._write_off(worker)
        recovery.on_death(self.board, worker, cause, charged)

    def _write_off(self, worker: Worker) -> bool:
        """Count the work that is lost with a worker. True if a failure came before its end."""
        board = self.board
        batching.dissolve(board, worker.batches)
        worker.node.busy_s += hangs.unreported_seconds(worker, board.now)
        interrupted, seconds = hangs.interrupted_visits(worker, board.now)
        for task in interrupted:
            self._account_failed(worker, task, m.Usage(seconds))
        failures = worker.running.failures if isinstance(worker.running, m.RunningHook) else []
        for failure in failures:
            self._other(worker, failure)
        return bool(failures)

    def give_up(self, position: int, reason: str, now: float) -> None:
        self.board.now = now
        batching.dissolve(self.board, self.board.batches)
        recovery.give_up(self.board, self.board.nodes[position], reason)

    # From workers.

    def report(self, worker: Worker, report: m.Report, now: float) -> str | None:
        """Returns why the worker must be replaced, if it says so."""
        board, held = self.board, worker.held
        board.now = now
        ended, poisoned = 0, None
        for kind, group in groupby(report.messages, type):
            messages: list[Any] = list(group)
            if kind is m.CompactDone:
                ended += len(messages)
                for answer in batching.take(board, worker, messages):
                    self._done(worker, answer.in_full())
                continue
            if (
                worker.batches
                and kind in _TICKETED
                and any(x.attempt_id not in held for x in messages)
            ):
                batching.dissolve(board, worker.batches)
            before = len(held)
            if kind is m.DeviceLost:
                poisoned = f"lost its device ({messages[0].message})"
            elif kind is m.GroupFailed:
                poisoned = messages[0].cause
            else:
                take = _TAKERS.get(kind, Scheduler._other)
                for message in messages:
                    take(self, worker, message)
            if kind is not m.Cancelled:  # That says nothing of the stage's speed.
                ended += before - len(held)
        worker.busy += report.busy
        worker.node.busy_s += report.busy
        dispatch.adjust_credit(board, worker, ended, report.slow)
        worker.heard_at = now
        if report.running or worker.running:
            hangs.on_report(board, worker, report)
        return poisoned

    def _done(self, worker: Worker, message: m.Done) -> None:
        if (task := self._answered(worker, message.attempt_id, message.usage)) is None:
            return
        worker.served = True
        result = _result(worker, message.output)
        self._account(worker, task, message.usage, result.size)
        if task.team is None:
            routing.complete(self.board, task, result)
        else:
            streams.on_whole(self.board, task, result)

    def _chunk(self, worker: Worker, message: m.Chunk) -> None:
        if (task := worker.held.get(message.attempt_id)) is not None and task.state == RUNNING:
            streams.on_chunk(self.board, task, _result(worker, message.chunk))

    def _other(self, worker: Worker, message: m.FromWorker) -> None:
        board = self.board
        if isinstance(message, m.Consumed | m.Progress):
            task = worker.held.get(message.attempt_id)
            if task is None or task.state != RUNNING:
                return
            if isinstance(message, m.Progress):
                streams.on_progress(board, task, message.done, message.total)
            elif task.source is not None:
                task.consumed = message.units
                streams.acknowledge(board, task.source)
        elif isinstance(message, m.SlotRelease):
            worker.pinned[message.slot].pop()
            if not worker.pinned[message.slot]:
                del worker.pinned[message.slot]
        elif isinstance(message, m.RpcReply):
            del worker.calls[message.number]
            values = message.values and _result(worker, message.values)
            board.answers.append((message, values or None))
        elif isinstance(message, m.SlotRequest):
            lease = self._lend(message.size)
            board.tell(worker, m.SlotGrant(lease and dispatch.pin(worker, (lease,))[0]))
        else:
            assert isinstance(message, m.End | m.Parts | m.Skipped | m.Failed | m.Cancelled), (
                message
            )
            usage = None if isinstance(message, m.Parts | m.Skipped) else message.usage
            if (task := self._answered(worker, message.attempt_id, usage)) is not None:
                self._ended(worker, task, message)

    def _ended(self, worker: Worker, task: StageTask, message: m.Ending) -> None:
        board = self.board
        if isinstance(message, m.End):
            worker.served = True
            notes = _result(worker, message.notes) if message.notes else None
            self._account(worker, task, message.usage, notes.size if notes else 0)
            streams.on_end(board, task, notes)
        elif isinstance(message, m.Parts):
            routing.scatter(board, task, message, partial(_result, worker))
        elif isinstance(message, m.Skipped):
            routing.skip(board, task)
        elif isinstance(message, m.Cancelled):
            recovery.retry(board, task, "innocent", "worker_died", "its worker was stopped")
        elif isinstance(message, m.Failed):
            code, text, trace = message.code, message.message, message.traceback
            self._account_failed(worker, task, message.usage)
            if message.shared and not task.solo:
                recovery.retry(board, task, "suspect", code, text, trace)
            else:
                tasks.fail_at(board, task, code, text, trace)

    def _account(self, worker: Worker, task: StageTask, usage: m.Usage | None, size: int) -> None:
        if usage is None:
            return
        request, board = task.request, self.board
        first_chunk = None
        if (stream := task.stream) is not None:
            first_chunk = stream.first_at
            size += stream.bytes
        entry = (
            worker.node.position, usage.compute, usage.transfer, task.queued_at, board.now,
            task.size, size, first_chunk, usage.detail, request.id, worker.epoch,
        )  # fmt: skip
        request.usage.extend(entry)
        board.usage.append(entry)

    def _account_failed(self, worker: Worker, task: StageTask, usage: m.Usage | None) -> None:
        """Count the work on a task that gave no result."""
        if usage is not None:
            worker.node.failed_s += usage.compute
            self._account(worker, task, usage, 0)

    def _answered(self, worker: Worker, attempt_id: int, usage: m.Usage | None) -> StageTask | None:
        """Take an attempt off its worker. Returns its task, unless that was cancelled."""
        if (task := worker.held.pop(attempt_id, None)) is None:
            return None
        tasks.weigh(task, worker, -1)
        task.worker = None
        if worker.solo is task:
            worker.solo = None
        if (source := task.source) is not None:  # It has ended before its input did.
            tasks.unlink(task)
            streams.acknowledge(self.board, source)
        if task.state == RUNNING:
            return task
        worker.cancelled.pop(attempt_id, None)
        self._account_failed(worker, task, usage)
        return None

    # Time, and the work that follows from all of the above.

    def expire(self, now: float) -> None:
        """Act on the deadlines that have passed."""
        board = self.board
        board.now = now
        while board.timers and (board.timers[0][0] <= now or board.timers[0][2].prompt is None):
            _, _, request, node = heappop(board.timers)
            self._time_out(request, node)
        for worker in hangs.overdue(board) if board.watched else ():
            self._write_off(worker)
            recovery.on_hang(board, worker)

    def next_deadline(self) -> float:
        board = self.board
        due = board.timers[0][0] if board.timers else inf
        return min(due, hangs.next_deadline(board)) if board.watched else due

    def _time_out(self, request: Request, node: Node | None) -> None:
        board = self.board
        if node is board.caller:
            streams.end_if_abandoned(board, request)
            return
        self._find(request)
        if node is None:
            where = next((task.route.node for task in request.tasks), None)
            reason = f"the request did not finish within its timeout of {request.timeout:g} s"
            tasks.fail(board, request, "timeout", reason, where)
            return
        for task in request.tasks:
            if task.mode == m.MEMBER and task.item and task.gather is not None:
                reason = (
                    f"its companion {task.gather.names[task.item - 1][0]!r} did not finish "
                    f"within runtime.companion_timeout_s ({board.companion_timeout:g} s)"
                )
                tasks.fail(board, request, "timeout", reason, node)
                return

    def pump(self) -> None:
        board = self.board
        if board.lobby:
            sessions.seat(board)
        board.boarding, at_joins = None, False
        admission.take_turns(board)
        for node in self._order:
            if node.queue or node.session_queues:
                while (blocked := dispatch.feed(board, node)) and self._evict_for(blocked):
                    pass
            if node.at_joins and dispatch.join_is_behind(node):
                at_joins = True
        if at_joins:
            dispatch.let_oldest_pass(board)
        if board.turns:  # An eviction has ended a session's request.
            self.pump()
        elif board.watched:
            hangs.review(board)

    def _evict_for(self, blocked: StageTask) -> bool:
        """A StepStage can't set a request aside, so stalled ones may keep only half its places."""
        for member in blocked.team.members if blocked.team else (blocked,):
            node = member.route.node
            if node.stepped and dispatch.pick(member, 0) is None:
                for worker in node.workers:
                    parked = [v for v in worker.held.values() if v.parked and v.state == RUNNING]
                    if parked and (member.solo or 2 * len(parked) > worker.base):
                        streams.overloaded(self.board, parked[0].request)
                        return True
        return False

    def appetite(self) -> tuple[int, int]:
        """How many requests a caller should keep in flight: the least, and what speed calls for."""
        least, ahead = 2, dispatch.AHEAD_VISITS * 64
        for node in self.board.nodes:
            base = sum(worker.base for worker in node.workers) or 1
            least += 2 * base
            if node.busy_s:
                ahead = min(ahead, max(dispatch.capacity(node) - base, 0))
        used = sum(1 for node in self.board.nodes if node.busy_s)
        return least, least + 2 * used * ahead


_TAKERS: dict[type, Callable[[Scheduler, Worker, Any], None]] = {
    m.Done: Scheduler._done,
    m.Chunk: Scheduler._chunk,
}


def _result(worker: Worker, payload: m.Payload) -> Result:
    if not payload.buffers:
        size = len(payload.header)
        worker.moved += size
        return Result(payload, size)
    slots = {each.slot for each in payload.buffers if isinstance(each, m.Span)}
    worker.moved += (size := payload.size)
    return Result(payload, size, tuple(worker.pinned[slot][0] for slot in slots))
