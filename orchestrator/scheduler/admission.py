"""When a request may enter the graph: not while the engine holds, nor before its session's turn."""

from __future__ import annotations

from orchestrator.scheduler import streams
from orchestrator.scheduler.state import Request, SchedulerState, StreamGroup
from orchestrator.scheduler.tasks import enter, fail, form


def admit(board: SchedulerState, request: Request) -> None:
    session = request.session
    if session is not None and session.over is not None:
        fail(board, request, "session_lost", session.over)
    elif board.holding:
        board.deferred[request] = None
        if session is not None:
            session.deferred[request] = None
    elif session is None:
        _enter(board, request)
    else:
        session.requests[request] = None
        board.turns[session] = None


def take_turns(board: SchedulerState) -> None:
    while board.turns:
        session, _ = board.turns.popitem()
        if (request := next(iter(session.requests), None)) is not None and not request.tasks:
            _enter(board, request)


def hold(board: SchedulerState, holding: bool) -> None:
    board.holding = holding
    if not holding:
        deferred, board.deferred = board.deferred, {}
        for request in deferred:
            if request.session is not None:
                request.session.deferred.pop(request, None)
            admit(board, request)


def admitted(board: SchedulerState) -> list[Request]:
    return [request for request in board.requests.values() if request not in board.deferred]


def drained(board: SchedulerState) -> bool:
    return len(board.requests) == len(board.deferred)


def let_streams_run(board: SchedulerState, draining: bool) -> None:
    """Begin or end a wait for all the requests in the graph; see `streams.drain`."""
    for request in admitted(board):
        streams.drain(board, request, draining)


def _enter(board: SchedulerState, request: Request) -> None:
    plan, prompt = request.plan, request.prompt
    assert prompt is not None
    if board.given_up and (lost := next(filter(plan.nodes.__contains__, board.given_up), None)):
        fail(board, request, "worker_died", board.given_up[lost], lost)
    elif plan.streamed:
        team = StreamGroup(plan.prompt, (), prompt.size)
        form(board, request, team)
        request.source = team.members[0] if team.members else None
    else:
        for root, _ in plan.prompt.readers:
            if request.prompt is not None:
                enter(board, request, root, (), prompt.size)
