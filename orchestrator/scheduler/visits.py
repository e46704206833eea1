"""How a visit, a team and a request begin and end, and the counts that must follow them."""

from __future__ import annotations

from heapq import heapify, heappush
from math import inf

from orchestrator.errors import RequestFailed
from orchestrator.scheduler.state import (
    OVER,
    QUEUED,
    RUNNING,
    Board,
    Event,
    Gather,
    Node,
    Request,
    Result,
    Route,
    Stream,
    Team,
    Visit,
    Worker,
)
from orchestrator.wire.messages import ITEM, STREAM, Cancel, Unshare


def enter(
    board: Board, request: Request, route: Route, inputs: tuple[Result | None, ...], size: int
) -> None:
    """Queue the request at a stage whose inputs are complete."""
    if route.followers:
        form(board, request, Team(route, inputs, size))
    elif request.deaths or board.given_up:
        enqueue(board, Visit(request, route, inputs, size, route.mode))
    else:
        visit = Visit(request, route, inputs, size, route.mode, board.now)
        request.visits[visit] = None
        push(board, visit, request.priority)


def enqueue(board: Board, visit: Visit) -> None:
    request = visit.request
    members = visit.team.members if visit.team else (visit,)
    priority = request.priority
    for member in members:
        request.visits[member] = None
        member.queued_at = board.now
        if request.deaths and (member.route.node, member.item) in request.deaths:
            member.solo = True
            priority = -inf  # Its worker has just restarted, so now is when it is empty.
    push(board, visit, priority)
    for member in members if board.given_up else ():
        if (reason := board.given_up.get(member.route.node)) is not None:
            fail(board, request, "worker_died", reason, member.route.node)


def push(board: Board, visit: Visit, priority: float) -> None:
    node = visit.route.node
    board.serial += 1
    heappush(node.queue, (priority, visit.request.order, board.serial, visit))
    node.queued += 1
    node.queued_bytes += visit.size


def form(board: Board, request: Request, team: Team) -> None:
    """Queue an attempt at what the team has still to do.

    A stage that has finished runs again only if a reader needs its chunks and they were not kept.
    """
    team.members = []
    walk: list[tuple[Route, Visit | None, Result | None]] = [(team.head, None, None)]
    for route, source, kept in walk:
        visit = None
        if _needed(team, route):
            if route is team.head:
                visit = Visit(request, route, team.inputs, team.size, route.mode)
            else:
                visit = Visit(request, route, () if kept is None else (kept,), 0, STREAM)
            visit.team, visit.stream = team, Stream()
            if source is not None and source.stream is not None:
                visit.source = source
                source.stream.followers.append(visit)
            team.members.append(visit)
        walk += [(follower, visit, team.done.get(route)) for follower in route.followers]
    for member in team.members:
        team.done.pop(member.route, None)
    enqueue(board, team.members[0])


def _needed(team: Team, route: Route) -> bool:
    if route not in team.done:
        return True
    return team.done[route] is None and any(_needed(team, each) for each in route.followers)


def weigh(visit: Visit, worker: Worker, sign: int) -> None:
    """Add a held visit to its worker's counts, or take it off."""
    if visit.parked and not worker.node.stepped:
        return
    if visit.source is None and not visit.parked:
        worker.load += sign
    else:
        worker.open += sign


def unlink(visit: Visit) -> None:
    """The visit's input has ended, or nobody wants more of it."""
    source, worker = visit.source, visit.worker
    if source is None:
        return
    if source.stream is not None:
        source.stream.followers.remove(visit)
    if worker is not None:
        weigh(visit, worker, -1)
    visit.source = None
    if worker is not None:
        weigh(visit, worker, +1)


def dequeue(visit: Visit) -> None:
    node = visit.route.node
    node.queued -= 1
    node.queued_bytes -= visit.size


def close(visit: Visit) -> None:
    """The visit has no more part in its request, and lets go of all that it holds."""
    visit.state = OVER
    del visit.request.visits[visit]
    visit.inputs = ()
    if visit.team is not None:
        unlink(visit)
    visit.team = visit.gather = visit.stream = None


def cancel(board: Board, visit: Visit) -> None:
    if visit.leads_queue():
        dequeue(visit)
        node = visit.route.node
        if sum(map(len, queues := node.queues())) > 2 * node.queued + 64:
            for queue in queues:
                queue[:] = [entry for entry in queue if entry[3].state == QUEUED]
                heapify(queue)
    elif visit.state == RUNNING and (worker := visit.worker) is not None:
        message = Cancel(visit.ticket)
        worker.control.append(message)
        board.tell(worker, message)
        worker.cancelled[visit.ticket] = board.serial
        board.watched[worker] = None
    close(visit)


def disband(board: Board, team: Team) -> None:
    """Cancel this attempt of the team."""
    for member in team.members:
        if member.state != OVER:
            cancel(board, member)
    team.members = []


def finish(board: Board, request: Request) -> None:
    """Forget a request whose last event has been given."""
    if request.visits:
        for visit in list(request.visits):
            if visit.gather is not None:
                unshare(board, visit.gather)
            if visit.team is not None:
                disband(board, visit.team)
            elif visit.state != OVER:
                cancel(board, visit)
    if request.joins:
        for arrived in request.joins.values():
            leave_join(arrived)
    if board.deferred:
        board.deferred.pop(request, None)
    if (session := request.session) is not None:
        session.requests.pop(request, None)
        session.deferred.pop(request, None)
        board.turns[session] = None
    request.prompt = request.joins = request.source = None
    del board.requests[request.id]
    if request.unread:
        board.unread[request.id] = request


def unshare(board: Board, gather: Gather) -> None:
    """No more items will be sent, so their workers may drop what those had in common."""
    for worker in gather.sharers:
        if gather.common is not None and worker in worker.node.workers:
            board.tell(worker, Unshare(gather.common.shared))
    gather.sharers.clear()


def leave_join(arrived: dict[int, tuple[Node, Result | None]]) -> None:
    for node, result in arrived.values():
        node.at_joins -= 1
        node.join_bytes -= result.size if result else 0


def fail_at(board: Board, visit: Visit, code: str, message: str, traceback: str = "") -> None:
    """Fail a request for what befell one visit, and say which item or companion that was."""
    if visit.mode == ITEM:
        message = f"item {visit.item}: {message}"
    elif visit.item and visit.gather is not None:
        message = f"its companion {visit.gather.names[visit.item - 1][0]!r}: {message}"
    fail(board, visit.request, code, message, visit.route.node, traceback)


def fail(
    board: Board,
    request: Request,
    code: str,
    message: str,
    node: Node | None = None,
    traceback: str = "",
) -> None:
    if request.prompt is None:
        return
    request.silenced = code == "aborted"
    if node is board.caller:
        node = None
    if node is not None:
        node.failed += 1
        message = f"{node.spec.label}: {message}"
    error = RequestFailed(code, message, node.spec.stage_id if node else None, traceback)
    position = -1 if node is None else node.position
    board.events.append(Event(request, "error", board.now, position, last=True, error=error))
    finish(board, request)
