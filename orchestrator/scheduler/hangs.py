"""The one rule that bounds a worker's time in its stage's code.

A worker is *stuck* once it has stayed in one piece of that code for longer than it may:

- With `timeout_s`: that long with no result, chunk or progress, in a request or in any hook.
- Without it, in a hook that no caller can give up on, such as `sleep`: as long as a start may take.
- In work that nobody wants any more, such as an aborted request: `ABANDONED_S`, or the stage's
  load time if that is longer, as waiting is then cheaper than starting again.

Past either of the first two limits the worker is replaced at once. Past the last, it is replaced as
soon as anything waits for it. Wanted work has no limit but `timeout_s`, and a call is never cut
short of a `timeout` that its caller gave.

A worker announces each hook before it enters it, and with `timeout_s` each request too. Otherwise
its watchdog thread reports a request that has turned out to be slow, so quick ones cost nothing.
Code that holds the GIL silences that thread. A silent worker is taken to be in unwanted work if it
probably is, or if it may be and replacing it loses no request or session.
"""

from __future__ import annotations

from math import inf

from orchestrator.scheduler import batching, recovery
from orchestrator.scheduler.state import OVER, RUNNING, Abandoned, SchedulerState, StageTask, Worker
from orchestrator.wire import messages as m

ABANDONED_S = 30.0
# Time for a stage to notice an abort. After it the worker gets no new work, and a reload kills it.
GRACE_S = 1.0


def on_report(board: SchedulerState, worker: Worker, report: m.Report) -> None:
    """Note where the worker says it is."""
    running = report.running
    if running != worker.running:
        worker.running_since = board.now
    if not running:
        worker.deadline = inf
    elif not worker.running or report.call != worker.call:
        worker.deadline = board.now + _time_limit(worker, running)
    worker.running, worker.call = running, report.call
    if worker.deadline < inf or isinstance(running, m.RunningHook):
        board.watched[worker] = None


def _time_limit(worker: Worker, running: m.Running) -> float:
    timeout_s, limits = worker.node.spec.runtime.timeout_s, worker.limits
    if not isinstance(running, m.RunningHook):
        return timeout_s or inf
    if timeout_s is not None and running.name not in m.PROFILER_CALLS:
        # Waking, or taking new weights, may well load the model again.
        return timeout_s + (limits.load_s if running.call else 0.0)
    return inf if worker.calls.get(running.call) in ("wanted", "timed") else limits.hook_s


def _deadline(worker: Worker) -> float:
    in_timed_call = isinstance(hook := worker.running, m.RunningHook) and (
        worker.calls.get(hook.call) == "timed"
    )
    return inf if in_timed_call else worker.deadline


def review(board: SchedulerState) -> None:
    """Start or stop the clock of each worker that holds unwanted work. Runs after dispatch."""
    for worker in list(board.watched):
        _follow(board, worker)
        if worker.abandoned is not None:
            worker.abandoned.blocks_others = _blocks_others(board, worker, worker.abandoned)
        elif worker.deadline == inf and not worker.cancelled and not worker.running:
            del board.watched[worker]


def next_deadline(board: SchedulerState) -> float:
    due = inf
    for worker in board.watched:
        due = min(due, _deadline(worker))
        if (abandoned := worker.abandoned) and (abandoned.blocks_others or not worker.stuck):
            due = min(due, abandoned.since + _patience(board, worker))
    return due


def overdue(board: SchedulerState) -> list[Worker]:
    """The workers to replace now. The `stuck` of each says why."""
    found = []
    for worker in board.watched:
        _follow(board, worker)
        abandoned = worker.abandoned
        if _deadline(worker) <= board.now:
            worker.stuck = _timed_out(worker)
            found.append(worker)
        elif abandoned is not None and abandoned.since + _patience(board, worker) <= board.now:
            work = abandoned.work
            where = work.name if isinstance(work, m.RunningHook) else "a request"
            seconds = board.now - abandoned.since
            worker.stuck = f"stayed for {seconds:.0f} s in {where}, which nobody was waiting for"
            if abandoned.blocks_others:
                found.append(worker)
    return found


def _timed_out(worker: Worker) -> str:
    timeout_s, running = worker.node.spec.runtime.timeout_s, worker.running
    if not isinstance(running, m.RunningHook):
        return f"gave no result or chunk within timeout_s ({timeout_s:g} s)"
    if timeout_s is None or running.name in m.PROFILER_CALLS:
        return (
            f"did not return from {running.name} within init_timeout ({worker.limits.hook_s:g} s)"
        )
    return f"did not return from {running.name} within timeout_s ({timeout_s:g} s)"


def _patience(board: SchedulerState, worker: Worker) -> float:
    if worker.restarting and worker.limits.killable and _loses_nothing(board, worker):
        return GRACE_S
    return max(ABANDONED_S, worker.limits.load_s)


def _loses_nothing(board: SchedulerState, worker: Worker) -> bool:
    """Whether it can be replaced with no request failing and no session lost."""
    wanted = (each for each in worker.held.values() if each.state == RUNNING)
    return not worker.sessions and all(recovery.can_rerun(board, each) for each in wanted)


def _follow(board: SchedulerState, worker: Worker) -> None:
    if worker.cancelled and worker.batches:
        batching.dissolve(board, worker.batches)
    work, abandoned = _unwanted_work(board, worker), worker.abandoned
    if not work:
        worker.abandoned, worker.stuck, worker.avoided = None, None, False
    elif abandoned is None or abandoned.work != work:
        worker.abandoned, worker.stuck, worker.avoided = Abandoned(work, board.now), None, False
    else:
        if not worker.running:  # Only its silence speaks against it.
            abandoned.since = max(abandoned.since, worker.heard_at)
        worker.avoided = abandoned.since + GRACE_S <= board.now


def _unwanted_work(board: SchedulerState, worker: Worker) -> m.Running:
    """What the worker is in, if nobody wants any of it."""
    if isinstance(hook := worker.running, m.RunningHook):
        if hook.call:
            wanted = worker.calls.get(hook.call) != "abandoned"
        else:  # `open_session` serves a session. The others clean up after what has ended.
            wanted = any(each.number == hook.session for each in worker.sessions)
        return () if wanted else hook
    if not worker.cancelled:
        return ()
    tasks = _current_visits(worker)
    if all(each.state == OVER for each in tasks):
        return tuple(each.attempt_id for each in tasks)
    if worker.running:
        return ()
    # Its last answers may be unsent, and a batch may be smaller than it could have been.
    return (min(worker.cancelled),) if _loses_nothing(board, worker) else ()


def _current_visits(worker: Worker) -> list[StageTask]:
    """The tasks that the stage's code is running for; or, if the worker has not said, may be.

    It starts its tasks in order, so it is in its oldest batch, or else in one of its streams. It
    answers a cancellation as soon as it reads it, so it has started nothing that came after one.
    """
    held = worker.held
    if isinstance(worker.running, tuple) and (told := [t for t in worker.running if t in held]):
        return [held[attempt_id] for attempt_id in told]
    streams, whole = list[StageTask](), list[StageTask]()
    latest = min(worker.cancelled.values(), default=inf)
    for task in held.values():
        if task.attempt_id <= latest:
            interleaved = task.mode == m.STREAM or task.parked
            (streams if interleaved else whole).append(task)
    return streams + whole[: worker.limits.batch]


def _blocks_others(board: SchedulerState, worker: Worker, abandoned: Abandoned) -> bool:
    node, work = worker.node, abandoned.work
    current_call = work.call if isinstance(work, m.RunningHook) else 0
    return bool(
        worker.closed  # It is being drained, for a restart or because its host leaves.
        or board.quiescing
        or (board.lobby and not board.holding)
        or worker.batches
        or any(task.state == RUNNING for task in worker.held.values())
        or any(n != current_call and kind != "abandoned" for n, kind in worker.calls.items())
        or node.queued
        # Stages joined by streams are placed together, and wait in the queue of the first.
        or any(each.queued and node in each.followers for each in (*board.nodes, board.caller))
    )


def unreported_seconds(worker: Worker, now: float) -> float:
    """For how long the worker has been in the stage's code since it last reported its time."""
    if worker.running or worker.batches:
        return now - worker.heard_at
    oldest = next(iter(worker.held.values()), None)
    # A stream, or a request in a StepStage, is also held while the worker waits.
    waits = oldest is None or oldest.stream or oldest.mode == m.STREAM or worker.node.stepped
    return 0.0 if waits else now - worker.heard_at


def interrupted_visits(worker: Worker, now: float) -> tuple[list[StageTask], float]:
    """The tasks that a worker which dies now was computing, and for how long it had been."""
    if isinstance(worker.running, m.RunningHook) or not (
        silence := unreported_seconds(worker, now)
    ):
        return [], 0.0
    return _current_visits(worker), now - worker.running_since if worker.running else silence
