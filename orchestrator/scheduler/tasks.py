"""How a task, a team and a request begin and end, and the counts that must follow them."""

from __future__ import annotations

from heapq import heapify, heappush
from math import inf

from orchestrator.errors import RequestFailed
from orchestrator.scheduler.state import (
    OVER,
    QUEUED,
    RUNNING,
    Event,
    Gather,
    Node,
    Request,
    Result,
    Route,
    SchedulerState,
    StageTask,
    Stream,
    StreamGroup,
    Worker,
)
from orchestrator.wire.messages import ITEM, STREAM, Cancel, Unshare


def enter(
    board: SchedulerState,
    request: Request,
    route: Route,
    inputs: tuple[Result | None, ...],
    size: int,
) -> None:
    """Queue the request at a stage whose inputs are complete."""
    if route.followers:
        form(board, request, StreamGroup(route, inputs, size))
    elif request.deaths or board.given_up:
        enqueue(board, StageTask(request, route, inputs, size, route.mode))
    else:
        task = StageTask(request, route, inputs, size, route.mode, board.now)
        request.tasks[task] = None
        push(board, task, request.priority)


def enqueue(board: SchedulerState, task: StageTask) -> None:
    request = task.request
    members = task.team.members if task.team else (task,)
    priority = request.priority
    for member in members:
        request.tasks[member] = None
        member.queued_at = board.now
        if request.deaths and (member.route.node, member.item) in request.deaths:
            member.solo = True
            priority = -inf  # Its worker has just restarted, so now is when it is empty.
    push(board, task, priority)
    for member in members if board.given_up else ():
        if (reason := board.given_up.get(member.route.node)) is not None:
            fail(board, request, "worker_died", reason, member.route.node)


def push(board: SchedulerState, task: StageTask, priority: float) -> None:
    node = task.route.node
    board.serial += 1
    heappush(node.queue, (priority, task.request.order, board.serial, task))
    node.queued += 1
    node.queued_bytes += task.size


def form(board: SchedulerState, request: Request, team: StreamGroup) -> None:
    """Queue an attempt at what the team has still to do.

    A stage that has finished runs again only if a reader needs its chunks and they were not kept.
    """
    team.members = []
    walk: list[tuple[Route, StageTask | None, Result | None]] = [(team.head, None, None)]
    for route, source, kept in walk:
        task = None
        if _needed(team, route):
            if route is team.head:
                task = StageTask(request, route, team.inputs, team.size, route.mode)
            else:
                task = StageTask(request, route, () if kept is None else (kept,), 0, STREAM)
            task.team, task.stream = team, Stream()
            if source is not None and source.stream is not None:
                task.source = source
                source.stream.followers.append(task)
            team.members.append(task)
        walk += [(follower, task, team.done.get(route)) for follower in route.followers]
    for member in team.members:
        team.done.pop(member.route, None)
    enqueue(board, team.members[0])


def _needed(team: StreamGroup, route: Route) -> bool:
    if route not in team.done:
        return True
    return team.done[route] is None and any(_needed(team, each) for each in route.followers)


def weigh(task: StageTask, worker: Worker, sign: int) -> None:
    """Add a held task to its worker's counts, or take it off."""
    if task.parked and not worker.node.stepped:
        return
    if task.source is None and not task.parked:
        worker.load += sign
    else:
        worker.open += sign


def unlink(task: StageTask) -> None:
    """The task's input has ended, or nobody wants more of it."""
    source, worker = task.source, task.worker
    if source is None:
        return
    if source.stream is not None:
        source.stream.followers.remove(task)
    if worker is not None:
        weigh(task, worker, -1)
    task.source = None
    if worker is not None:
        weigh(task, worker, +1)


def dequeue(task: StageTask) -> None:
    node = task.route.node
    node.queued -= 1
    node.queued_bytes -= task.size


def close(task: StageTask) -> None:
    """The task has no more part in its request, and lets go of all that it holds."""
    task.state = OVER
    del task.request.tasks[task]
    task.inputs = ()
    if task.team is not None:
        unlink(task)
    task.team = task.gather = task.stream = None


def cancel(board: SchedulerState, task: StageTask) -> None:
    if task.leads_queue():
        dequeue(task)
        node = task.route.node
        if sum(map(len, queues := node.queues())) > 2 * node.queued + 64:
            for queue in queues:
                queue[:] = [entry for entry in queue if entry[3].state == QUEUED]
                heapify(queue)
    elif task.state == RUNNING and (worker := task.worker) is not None:
        message = Cancel(task.attempt_id)
        worker.control.append(message)
        board.tell(worker, message)
        worker.cancelled[task.attempt_id] = board.serial
        board.watched[worker] = None
    close(task)


def disband(board: SchedulerState, team: StreamGroup) -> None:
    """Cancel this attempt of the team."""
    for member in team.members:
        if member.state != OVER:
            cancel(board, member)
    team.members = []


def finish(board: SchedulerState, request: Request) -> None:
    """Forget a request whose last event has been given."""
    if request.tasks:
        for task in list(request.tasks):
            if task.gather is not None:
                unshare(board, task.gather)
            if task.team is not None:
                disband(board, task.team)
            elif task.state != OVER:
                cancel(board, task)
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


def unshare(board: SchedulerState, gather: Gather) -> None:
    """No more items will be sent, so their workers may drop what those had in common."""
    for worker in gather.sharers:
        if gather.common is not None and worker in worker.node.workers:
            board.tell(worker, Unshare(gather.common.shared))
    gather.sharers.clear()


def leave_join(arrived: dict[int, tuple[Node, Result | None]]) -> None:
    for node, result in arrived.values():
        node.at_joins -= 1
        node.join_bytes -= result.size if result else 0


def fail_at(
    board: SchedulerState, task: StageTask, code: str, message: str, traceback: str = ""
) -> None:
    """Fail a request for what befell one task, and say which item or companion that was."""
    if task.mode == ITEM:
        message = f"item {task.item}: {message}"
    elif task.item and task.gather is not None:
        message = f"its companion {task.gather.names[task.item - 1][0]!r}: {message}"
    fail(board, task.request, code, message, task.route.node, traceback)


def fail(
    board: SchedulerState,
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
