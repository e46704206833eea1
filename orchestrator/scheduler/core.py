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
    convoys,
    dispatch,
    hangs,
    recovery,
    routing,
    sessions,
    streams,
    visits,
)
from orchestrator.scheduler.plans import downstream_first, make_board
from orchestrator.scheduler.state import (
    RUNNING,
    Event,
    Node,
    Request,
    Result,
    Visit,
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
            if not convoys.admit(board, request):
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
                full = not any(visit.state == RUNNING for visit in request.visits)
        if full:
            reason = f"the queue is full (runtime.max_queued is {most})"
            visits.fail(board, request, "overloaded", reason)

    def abort(self, request: Request, code: str, message: str, now: float) -> None:
        self.board.now = now
        self._find(request)
        visits.fail(self.board, request, code, message)

    def _find(self, request: Request) -> None:
        """If it is in a convoy, nothing says which. Dissolving all costs each request only once."""
        if not request.visits and request.prompt is not None:
            convoys.dissolve(self.board, self.board.convoys)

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
        convoys.dissolve(board, worker.convoys)
        worker.node.busy_s += hangs.unreported_seconds(worker, board.now)
        interrupted, seconds = hangs.interrupted_visits(worker, board.now)
        for visit in interrupted:
            self._account_failed(worker, visit, m.Usage(seconds))
        failures = worker.running.failures if isinstance(worker.running, m.Hook) else []
        for failure in failures:
            self._other(worker, failure)
        return bool(failures)

    def give_up(self, position: int, reason: str, now: float) -> None:
        self.board.now = now
        convoys.dissolve(self.board, self.board.convoys)
        recovery.give_up(self.board, self.board.nodes[position], reason)

    # From workers.

    def report(self, worker: Worker, report: m.Report, now: float) -> str | None:
        """Returns why the worker must be replaced, if it says so."""
        board, held = self.board, worker.held
        board.now = now
        ended, poisoned = 0, None
        for kind, group in groupby(report.messages, type):
            messages: list[Any] = list(group)
            if kind is m.BriefDone:
                ended += len(messages)
                for answer in convoys.take(board, worker, messages):
                    self._done(worker, answer.in_full())
                continue
            if worker.convoys and kind in _TICKETED and any(x.ticket not in held for x in messages):
                convoys.dissolve(board, worker.convoys)
            before = len(held)
            if kind is m.Poisoned:
                poisoned = f"lost its device ({messages[0].message})"
            elif kind is m.Broken:
                poisoned = messages[0].cause
            else:
                take = _TAKERS.get(kind, Scheduler._other)
                for message in messages:
                    take(self, worker, message)
            if kind is not m.Dropped:  # That says nothing of the stage's speed.
                ended += before - len(held)
        worker.busy += report.busy
        worker.node.busy_s += report.busy
        dispatch.adjust_credit(board, worker, ended, report.slow)
        worker.heard_at = now
        if report.running or worker.running:
            hangs.on_report(board, worker, report)
        return poisoned

    def _done(self, worker: Worker, message: m.Done) -> None:
        if (visit := self._answered(worker, message.ticket, message.usage)) is None:
            return
        worker.served = True
        result = _result(worker, message.output)
        self._account(worker, visit, message.usage, result.size)
        if visit.team is None:
            routing.complete(self.board, visit, result)
        else:
            streams.on_whole(self.board, visit, result)

    def _chunk(self, worker: Worker, message: m.Chunk) -> None:
        if (visit := worker.held.get(message.ticket)) is not None and visit.state == RUNNING:
            streams.on_chunk(self.board, visit, _result(worker, message.chunk))

    def _other(self, worker: Worker, message: m.FromWorker) -> None:
        board = self.board
        if isinstance(message, m.Consumed | m.Progress):
            visit = worker.held.get(message.ticket)
            if visit is None or visit.state != RUNNING:
                return
            if isinstance(message, m.Progress):
                streams.on_progress(board, visit, message.done, message.total)
            elif visit.source is not None:
                visit.consumed = message.units
                streams.acknowledge(board, visit.source)
        elif isinstance(message, m.Release):
            worker.pinned[message.slot].pop()
            if not worker.pinned[message.slot]:
                del worker.pinned[message.slot]
        elif isinstance(message, m.Answer):
            del worker.calls[message.number]
            values = message.values and _result(worker, message.values)
            board.answers.append((message, values or None))
        elif isinstance(message, m.Borrow):
            lease = self._lend(message.size)
            board.tell(worker, m.Grant(lease and dispatch.pin(worker, (lease,))[0]))
        else:
            assert isinstance(message, m.End | m.Parts | m.Skipped | m.Failed | m.Dropped), message
            usage = None if isinstance(message, m.Parts | m.Skipped) else message.usage
            if (visit := self._answered(worker, message.ticket, usage)) is not None:
                self._ended(worker, visit, message)

    def _ended(self, worker: Worker, visit: Visit, message: m.Ending) -> None:
        board = self.board
        if isinstance(message, m.End):
            worker.served = True
            notes = _result(worker, message.notes) if message.notes else None
            self._account(worker, visit, message.usage, notes.size if notes else 0)
            streams.on_end(board, visit, notes)
        elif isinstance(message, m.Parts):
            routing.scatter(board, visit, message, partial(_result, worker))
        elif isinstance(message, m.Skipped):
            routing.skip(board, visit)
        elif isinstance(message, m.Dropped):
            recovery.retry(board, visit, "innocent", "worker_died", "its worker was stopped")
        elif isinstance(message, m.Failed):
            code, text, trace = message.code, message.message, message.traceback
            self._account_failed(worker, visit, message.usage)
            if message.shared and not visit.solo:
                recovery.retry(board, visit, "suspect", code, text, trace)
            else:
                visits.fail_at(board, visit, code, text, trace)

    def _account(self, worker: Worker, visit: Visit, usage: m.Usage | None, size: int) -> None:
        if usage is None:
            return
        request, board = visit.request, self.board
        first_chunk = None
        if (stream := visit.stream) is not None:
            first_chunk = stream.first_at
            size += stream.bytes
        entry = (
            worker.node.position, usage.compute, usage.transfer, visit.queued_at, board.now,
            visit.size, size, first_chunk, usage.detail, request.id, worker.epoch,
        )  # fmt: skip
        request.usage.extend(entry)
        board.usage.append(entry)

    def _account_failed(self, worker: Worker, visit: Visit, usage: m.Usage | None) -> None:
        """Count the work on a visit that gave no result."""
        if usage is not None:
            worker.node.failed_s += usage.compute
            self._account(worker, visit, usage, 0)

    def _answered(self, worker: Worker, ticket: int, usage: m.Usage | None) -> Visit | None:
        """Take a ticket off its worker. Returns its visit, unless that was cancelled."""
        if (visit := worker.held.pop(ticket, None)) is None:
            return None
        visits.weigh(visit, worker, -1)
        visit.worker = None
        if worker.solo is visit:
            worker.solo = None
        if (source := visit.source) is not None:  # It has ended before its input did.
            visits.unlink(visit)
            streams.acknowledge(self.board, source)
        if visit.state == RUNNING:
            return visit
        worker.cancelled.pop(ticket, None)
        self._account_failed(worker, visit, usage)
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
            where = next((visit.route.node for visit in request.visits), None)
            reason = f"the request did not finish within its timeout of {request.timeout:g} s"
            visits.fail(board, request, "timeout", reason, where)
            return
        for visit in request.visits:
            if visit.mode == m.MEMBER and visit.item and visit.gather is not None:
                reason = (
                    f"its companion {visit.gather.names[visit.item - 1][0]!r} did not finish "
                    f"within runtime.companion_timeout_s ({board.companion_timeout:g} s)"
                )
                visits.fail(board, request, "timeout", reason, node)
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

    def _evict_for(self, blocked: Visit) -> bool:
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
