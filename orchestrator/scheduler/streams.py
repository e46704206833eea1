"""Chunks: passing them on, keeping them for a merge, and pacing their producer.

A producer may run a window ahead of its slowest reader. The caller is a reader too, with a larger
buffer; when that is full the request is *stalled*, and its producers are parked so that their
workers serve others.
"""

from __future__ import annotations

from orchestrator.scheduler.dispatch import pin
from orchestrator.scheduler.routing import complete, too_large
from orchestrator.scheduler.state import (
    CALLER_BUFFER,
    RUNNING,
    Event,
    Request,
    Result,
    SchedulerState,
    StageTask,
    Stream,
)
from orchestrator.scheduler.tasks import fail, unlink, weigh
from orchestrator.wire import messages as m

_DRAINING_BUFFER = 64 * CALLER_BUFFER
DRAIN_PATIENCE_S = 30.0  # For a caller to read on, once even that buffer is full.
_ENTRY_BYTES = 256  # What keeping a chunk costs beside its own size.


def on_chunk(board: SchedulerState, task: StageTask, chunk: Result) -> None:
    request, route = task.request, task.route
    stream = task.stream = task.stream or Stream()
    units = m.chunk_units(chunk.size)
    if not stream.sent:
        stream.first_at = board.now
    stream.sent += units
    stream.bytes += chunk.size
    _feed(board, stream, chunk)
    audible = _audible(task)
    if route.readers or (route.final and not audible):
        stream.log.append(chunk)
        stream.log_bytes += chunk.size + _ENTRY_BYTES
        if stream.log_bytes > board.merge_limit:
            fail(board, request, "stage_error", too_large(board, "chunks"), route.node)
            return
    if audible:
        stream.heard = True
        if task.team is not None:
            task.team.heard = True
        board.events.append(Event(request, "chunk", board.now, route.position, chunk))
        request.unread += units
        if request.draining and request.unread * chunk.size >= units * board.merge_limit:
            request.buffer = max(min(request.buffer, request.unread), CALLER_BUFFER)
        if request.unread >= request.buffer:
            if request.draining and not request.stalled:
                board.set_timer(DRAIN_PATIENCE_S, request, board.caller)
            request.stalled = True
            # Only a StepStage that ignores `paused` goes on so far.
            if stream.sent - stream.acked >= 8 * CALLER_BUFFER:
                overloaded(board, request)
                return
    acknowledge(board, task)


def on_end(board: SchedulerState, task: StageTask, notes: Result | None) -> None:
    stream = task.stream or Stream()
    _end_input(board, stream, notes)
    held = [*stream.log, notes] if notes else stream.log
    result = Result(
        m.Chunks([_payload(chunk) for chunk in stream.log], _payload(notes) if notes else None),
        sum(each.size for each in held),
        tuple(lease for each in held for lease in each.leases),
    )
    complete(board, task, result, kept=bool(stream.log) or not stream.sent)


def on_whole(board: SchedulerState, task: StageTask, result: Result) -> None:
    """A team member's output in one piece, which its followers take as their only chunk."""
    if task.stream is not None:
        _feed(board, task.stream, result)
        _end_input(board, task.stream, None)
    complete(board, task, result)


def on_progress(board: SchedulerState, task: StageTask, done: int, total: int) -> None:
    request = task.request
    if request.wants_chunks and request.unread < request.buffer // 2:
        request.unread += 1
        event = Event(request, "progress", board.now, task.route.position, numbers=(done, total))
        board.events.append(event)


def on_read(board: SchedulerState, request: Request, units: int) -> None:
    """The caller has taken chunks from its buffer."""
    request.unread -= units
    request.read_at = board.now
    _resume_if_room(board, request)


def drain(board: SchedulerState, request: Request, draining: bool) -> None:
    """Begin or end an operation's wait for this request to finish.

    The thread that waits may be the one that should be reading. So the stream runs on, until
    `merge_limit` bytes or a much larger buffer of it are unread.
    """
    if request.draining != draining:
        request.draining = draining
        request.buffer = _DRAINING_BUFFER if draining else CALLER_BUFFER
        _resume_if_room(board, request)
        if draining and request.stalled:
            board.set_timer(DRAIN_PATIENCE_S, request, board.caller)


def end_if_abandoned(board: SchedulerState, request: Request) -> None:
    """A stream that nobody reads must not hold up a drain for ever."""
    if not (request.draining and request.stalled):
        return
    if (left := request.read_at + DRAIN_PATIENCE_S - board.now) > 0:
        board.set_timer(left, request, board.caller)
    else:
        reason = "the caller stopped reading this stream, and a pause, sleep or reload waits for it"
        fail(board, request, "overloaded", reason)


def _resume_if_room(board: SchedulerState, request: Request) -> None:
    if request.stalled and request.unread <= request.buffer // 2:
        request.stalled = False
        for task in request.tasks:
            _park(board, task, False)
            acknowledge(board, task)


def acknowledge(board: SchedulerState, task: StageTask) -> None:
    """Open the producer's window as far as its slowest reader has come."""
    stream = task.stream
    if stream is None or task.state != RUNNING:
        return
    if stream.heard and task.request.stalled:  # Perhaps by another of the request's streams.
        _park(board, task, True)
        return
    taken = stream.sent
    for follower in stream.followers:
        taken = min(taken, follower.consumed)
    if taken - stream.acked < m.ACK_STEP:
        return
    stream.acked = taken
    if task.worker is not None:
        board.tell(task.worker, m.Ack(task.attempt_id, taken))
    else:
        board.events.append(Event(task.request, "window", board.now, numbers=(taken,)))


def overloaded(board: SchedulerState, request: Request) -> None:
    reason = "the caller stopped reading this stream, and other requests need its place"
    fail(board, request, "overloaded", reason)


def _audible(task: StageTask) -> bool:
    own = task.gather is None or (task.mode == m.MEMBER and task.item == 0)
    return task.route.final and task.request.wants_chunks and own


def _feed(board: SchedulerState, stream: Stream, chunk: Result) -> None:
    for follower in stream.followers:
        worker = follower.worker
        assert worker is not None, "a team is placed as one"
        worker.moved += chunk.size
        follower.size += chunk.size
        board.tell(
            worker, m.InputChunk(follower.attempt_id, _payload(chunk), pin(worker, chunk.leases))
        )


def _end_input(board: SchedulerState, stream: Stream, notes: Result | None) -> None:
    for follower in list(stream.followers):
        worker = follower.worker
        assert worker is not None, "a team is placed as one"
        slots = pin(worker, notes.leases) if notes else ()
        board.tell(
            worker, m.EndInput(follower.attempt_id, _payload(notes) if notes else None, slots)
        )
        unlink(follower)


def _park(board: SchedulerState, task: StageTask, parked: bool) -> None:
    """A team is parked whole: those upstream of a stalled stream soon wait for it."""
    if task.parked == parked:
        return
    for member in task.team.members if task.team else (task,):
        worker = member.worker
        if member.state == RUNNING and worker is not None and member.parked != parked:
            weigh(member, worker, -1)
            member.parked = parked
            weigh(member, worker, +1)
            worker.solo = None  # A suspect is the one set aside, or now has company.
            board.tell(worker, m.Park(member.attempt_id, parked))


def _payload(result: Result) -> m.Payload:
    assert isinstance(result.value, m.Payload)
    return result.value
