"""What becomes of the tasks that a worker held when it died or hung.

With several in the worker, nobody knows which one was at fault: all become suspects, and run
again one at a time. Only a death with one alone counts against it.
"""

from __future__ import annotations

from typing import Literal

from orchestrator.scheduler import sessions
from orchestrator.scheduler.state import (
    RUNNING,
    Node,
    Request,
    SchedulerState,
    Session,
    StageTask,
    Worker,
)
from orchestrator.scheduler.tasks import close, disband, enqueue, fail, fail_at, form
from orchestrator.wire.messages import RunningHook

Blame = Literal["innocent", "suspect", "guilty"]


def on_death(board: SchedulerState, worker: Worker, cause: str, charged: bool) -> None:
    """`charged` says that a request has failed for this death already."""
    alone = worker.load + worker.open == 1 and not charged
    sessions.lose_all(board, worker, f"its worker {cause}")
    for task in _empty(board, worker):
        guilty = alone and not task.parked
        retry(board, task, "guilty" if guilty else "suspect", "worker_died", f"its worker {cause}")


def on_hang(board: SchedulerState, worker: Worker) -> None:
    """Give up a worker that is `stuck`."""
    message, hook = f"its worker {worker.stuck}", worker.running
    running = () if isinstance(hook, RunningHook) or worker.deadline > board.now else hook
    # A batch that raised has not said whose fault that was, and would only raise and hang again.
    # A silent worker may have been in a wanted request. Run alone, that is safe from this rule.
    in_doubt = hook.name == "probe_device" if isinstance(hook, RunningHook) else not hook
    others: Blame = "suspect" if in_doubt else "innocent"
    if len(running) == 1 and (task := worker.held.get(running[0])) and task.state == RUNNING:
        fail_at(board, task, "timeout", message)
    sessions.lose_all(board, worker, message)
    for task in _empty(board, worker):
        if task.attempt_id in running:
            retry(board, task, "suspect", "timeout", message)
        else:
            retry(board, task, others, "worker_died", message)
    board.hung.append(worker)


def give_up(board: SchedulerState, node: Node, reason: str) -> None:
    """The stage has no replica left: fail the requests that wait for it."""
    board.given_up[node] = reason
    for request in list(board.requests.values()):
        if any(task.route.node is node for task in request.tasks):
            fail(board, request, "worker_died", reason, node)


def abandon(board: SchedulerState) -> tuple[list[Request], set[Session]]:
    """The engine is ending: let go of everything, and return what was open. It trusts no count."""
    left = list(board.requests.values())
    seated = (each for worker in board.nodes[0].workers for each in worker.sessions)
    open_sessions = {*board.lobby, *seated}
    for held in (board.requests, board.lobby, board.batches, board.watched):
        held.clear()
    for node in (*board.nodes, board.caller):
        node.queue.clear()
        node.session_queues.clear()
        node.queued = 0
        for worker in node.workers:
            for things in (worker.held, worker.batches, worker.pinned, worker.sessions):
                things.clear()
            worker.solo = None
    return left, open_sessions


def _empty(board: SchedulerState, worker: Worker) -> list[StageTask]:
    held = list(worker.held.values())
    for task in held:
        task.worker = None
    worker.node.workers.remove(worker)
    worker.held.clear()
    worker.pinned.clear()
    worker.inbox.clear()
    worker.control.clear()
    worker.solo = None
    board.watched.pop(worker, None)
    return held


def retry(
    board: SchedulerState,
    task: StageTask,
    blame: Blame,
    code: str,
    message: str,
    traceback: str = "",
) -> None:
    """Queue another attempt at a task that no worker holds any more, or else fail its request."""
    if task.state != RUNNING:
        return
    request, node, team = task.request, task.route.node, task.team
    deaths = 0
    if blame != "innocent":
        request.deaths = request.deaths or {}
        key = (node, task.item)
        deaths = request.deaths[key] = request.deaths.get(key, 0) + (blame == "guilty")
    if (obstacle := _obstacle(board, task, deaths)) is not None:
        headline, *details = message.split("\n", 1)
        fail_at(board, task, code, "\n".join([f"{headline} ({obstacle})", *details]), traceback)
    elif team is not None:
        disband(board, team)
        form(board, request, team)
    else:
        again = StageTask(request, task.route, task.inputs, task.size, task.mode)
        again.gather, again.item = task.gather, task.item
        close(task)
        enqueue(board, again)


def can_rerun(board: SchedulerState, task: StageTask) -> bool:
    return _obstacle(board, task, 0) is None


def _obstacle(board: SchedulerState, task: StageTask, deaths: int) -> str | None:
    """Why the task can't run again."""
    team, limit = task.team, task.route.node.spec.runtime.max_retries
    if limit and deaths > limit:
        return f"this request was alone in a dying worker {deaths} times; max_retries is {limit}"
    if team.heard if team else task.stream and task.stream.heard:
        return "not rerun, because part of its output has reached the caller"
    if task.request.session is not None:
        return "not rerun, because it may have changed its session"
    if team is not None and team.head.node is board.caller:
        return "not rerun, because its prompt was streamed"
    for member in team.members if team else (task,):
        spec = member.route.node.spec
        kept = team is not None and team.done.get(member.route) is not None
        if not spec.runtime.max_retries and not kept:
            return f"not rerun, because {spec.label} has max_retries: 0"
    return None
