"""A session takes a slot in every stage at once, or waits: first come, first served."""

from __future__ import annotations

from itertools import islice, takewhile
from math import inf

from orchestrator.scheduler.state import Node, SchedulerState, Session, Worker
from orchestrator.scheduler.tasks import fail
from orchestrator.wire.messages import OpenSession

_EXACT_PLACES = 64


def request_slots(board: SchedulerState, session: Session) -> None:
    board.lobby[session] = None


def seat(board: SchedulerState) -> None:
    """Open the sessions that now fit, and tell the rest where they stand."""
    for node, reason in board.given_up.items():
        for session in list(board.lobby):
            _lose(board, session, node, reason)
    while board.lobby and not board.holding and not board.lobby_shut:
        workers = {node: worker for node in board.nodes if (worker := _freest(node))}
        if len(workers) < len(board.nodes):
            break
        session, _ = board.lobby.popitem(last=False)
        board.lobby_exits += 1
        session.workers, session.place = workers, 0
        _take_seats(board, session)
        board.news.append((session, "open"))
    if board.lobby_exits != board.lobby_exits_told:
        _tell_places(board)
    arrivals = list(takewhile(lambda each: not each.place, reversed(board.lobby)))
    for place, session in enumerate(reversed(arrivals), len(board.lobby) - len(arrivals) + 1):
        _tell_place(board, session, place)


def _tell_places(board: SchedulerState) -> None:
    """The head of the queue hears of every move, and the rest the more rarely the further back.

    To tell everyone of every move would take time quadratic in the queue's length. Each 2**k-th
    exit reaches 8 * 2**k places further, so a place is never a quarter out of date.
    """
    stride = 1 << (board.lobby_exits ^ board.lobby_exits_told).bit_length() - 1
    board.lobby_exits_told = board.lobby_exits
    for place, session in enumerate(islice(board.lobby, _EXACT_PLACES + 8 * stride), 1):
        _tell_place(board, session, place)


def _tell_place(board: SchedulerState, session: Session, place: int) -> None:
    if session.place != place:
        session.place = place
        if session.wants_place:
            board.news.append((session, "place"))


def interrupt(board: SchedulerState, session: Session) -> None:
    _fail_requests(board, session, "aborted", "the request was aborted", None)


def reset(board: SchedulerState, session: Session) -> None:
    """Begin again with empty state, in the same slots."""
    interrupt(board, session)
    _leave_seats(board, session)
    _take_seats(board, session)


def close(board: SchedulerState, session: Session) -> None:
    interrupt(board, session)
    _end(board, session, session.over or "the session has been closed")


def lose_all(board: SchedulerState, worker: Worker, reason: str) -> None:
    for session in list(worker.sessions):
        _lose(board, session, worker.node, reason)


def _lose(board: SchedulerState, session: Session, node: Node, reason: str) -> None:
    reason = f"the session is lost: {reason}"
    _fail_requests(board, session, "session_lost", reason, node)
    _end(board, session, f"{node.spec.label}: {reason}")
    board.news.append((session, "lost"))


def _end(board: SchedulerState, session: Session, reason: str) -> None:
    if session in board.lobby:
        del board.lobby[session]
        board.lobby_exits += 1
    _leave_seats(board, session)
    session.workers, session.over = {}, reason


def _fail_requests(
    board: SchedulerState, session: Session, code: str, reason: str, node: Node | None
) -> None:
    for request in [*session.requests, *session.deferred]:
        fail(board, request, code, reason, node)


def _freest(node: Node) -> Worker | None:
    limit = node.spec.runtime.max_sessions or inf
    free = [w for w in node.workers if not (w.closed or w.avoided) and len(w.sessions) < limit]
    return min(free, key=lambda worker: len(worker.sessions), default=None)


def _take_seats(board: SchedulerState, session: Session) -> None:
    board.serial = session.number = board.serial + 1
    for worker in session.workers.values():
        worker.sessions[session] = None
        board.tell(worker, OpenSession(session.number, True))


def _leave_seats(board: SchedulerState, session: Session) -> None:
    for worker in session.workers.values():
        del worker.sessions[session]
        board.tell(worker, OpenSession(session.number, False))
