"""What becomes of the tasks that a worker held when it died or hung.

If it held several, nobody knows which one caused the crash. All of them become *suspects*, and run
again one at a time. Only a crash with one task alone counts toward that request's `max_retries`.
"""

from __future__ import annotations

from typing import Literal

from orchestrator.scheduler import sessions
from orchestrator.scheduler.state import RUNNING, SchedulerState, StageState, StageTask, WorkerState
from orchestrator.scheduler.tasks import (
    cancel_group,
    end_task,
    enqueue,
    enqueue_group,
    fail,
    fail_task,
)
from orchestrator.wire.messages import RunningHook

Blame = Literal["innocent", "suspect", "guilty"]


def on_death(state: SchedulerState, worker: WorkerState, cause: str, explained: bool) -> None:
    """`explained` says that a request has already failed for this death."""
    message = f"its worker {cause}"
    alone = worker.load + worker.open_streams == 1 and not explained
    sessions.lose_all(state, worker, message)
    for task in _remove_worker(state, worker):
        guilty = alone and not task.parked
        retry(state, task, "guilty" if guilty else "suspect", "worker_died", message)


def on_hang(state: SchedulerState, worker: WorkerState) -> None:
    """Give up on a worker that is `stuck`."""
    message, work = f"its worker {worker.stuck}", worker.running
    timed_out = () if isinstance(work, RunningHook) or worker.deadline > state.now else work
    # The device is probed after a batch has raised, and that batch would raise and hang again.
    # A silent worker may have been in a wanted task. Run alone, that task is safe from this rule.
    in_doubt = work.name == "probe_device" if isinstance(work, RunningHook) else not work
    if len(timed_out) == 1 and (task := worker.task(timed_out[0])) and task.status == RUNNING:
        fail_task(state, task, "timeout", message)
    sessions.lose_all(state, worker, message)
    for task in _remove_worker(state, worker):
        if task.attempt_id in timed_out:
            retry(state, task, "suspect", "timeout", message)
        else:
            retry(state, task, "suspect" if in_doubt else "innocent", "worker_died", message)


def mark_unavailable(state: SchedulerState, stage: StageState, reason: str) -> None:
    """The stage has no replica left: fail the requests that wait for it."""
    state.unavailable[stage] = reason
    for request in list(state.requests.values()):
        if any(task.route.stage is stage for task in request.tasks):
            fail(state, request, "worker_died", reason, stage)


def _remove_worker(state: SchedulerState, worker: WorkerState) -> list[StageTask]:
    """Forget a worker, with the shared memory that it held. Returns its tasks."""
    tasks = worker.tasks
    for task in tasks:
        worker.remove(task)
    worker.stage.workers.remove(worker)
    worker.pinned.clear()
    del state.workers[worker.worker_id]
    state.watched.pop(worker, None)
    state.out.workers.pop(worker, None)
    return tasks


def retry(
    state: SchedulerState,
    task: StageTask,
    blame: Blame,
    code: str,
    message: str,
    traceback: str = "",
) -> None:
    """Queue another attempt at a task that no worker holds any more, or else fail its request."""
    if task.status != RUNNING:
        return
    request, group, crashes = task.request, task.group, 0
    if blame != "innocent":
        request.crashes = request.crashes or {}
        key = (task.route.stage, task.item)
        crashes = request.crashes[key] = request.crashes.get(key, 0) + (blame == "guilty")
    if (reason := why_not_rerun(state, task, crashes)) is not None:
        headline, *details = message.split("\n", 1)
        fail_task(state, task, code, "\n".join([f"{headline} ({reason})", *details]), traceback)
    elif group is not None:
        cancel_group(state, group)
        enqueue_group(state, request, group)
    else:
        again = StageTask(request, task.route, task.inputs, task.size, task.mode)
        again.gather, again.item = task.gather, task.item
        end_task(task)
        enqueue(state, again)


def why_not_rerun(state: SchedulerState, task: StageTask, crashes: int = 0) -> str | None:
    """None if the task may run again."""
    group, limit = task.group, task.route.stage.spec.runtime.max_retries
    if limit and crashes > limit:
        return f"this request was alone in a dying worker {crashes} times; max_retries is {limit}"
    if group.reached_caller if group else task.stream and task.stream.reached_caller:
        return "not rerun, because part of its output has reached the caller"
    if task.request.session is not None:
        return "not rerun, because it may have changed its session"
    if group is not None and group.head.stage is state.caller:
        return "not rerun, because its prompt was streamed"
    for member in task.members:
        spec = member.route.stage.spec
        kept = group is not None and group.done.get(member.route) is not None
        if not spec.runtime.max_retries and not kept:
            return f"not rerun, because {spec.label} has max_retries: 0"
    return None
