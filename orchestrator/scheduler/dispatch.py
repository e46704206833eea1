"""Which queued task goes to which worker, and when.

Credits bound what a worker holds, and gates bound the queues: a stage is not fed while its readers
are behind. Queues alone can't deadlock, since the graph has no cycle. Results that wait at a join
could, so the oldest request may always pass the gates.
"""

from __future__ import annotations

from collections.abc import Iterable
from heapq import heappop, heappush
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from orchestrator.scheduler import batching
from orchestrator.scheduler.state import (
    QUEUED,
    RUNNING,
    Event,
    Gather,
    Node,
    QueueEntry,
    SchedulerState,
    StageTask,
    TaskBatch,
    Worker,
)
from orchestrator.scheduler.tasks import dequeue, weigh
from orchestrator.wire import messages as m

HORIZON_S = 0.015  # A worker is sent about this much work ahead,
AHEAD_BYTES = 32 * 2**20  # and this many bytes,
AHEAD_VISITS = 512  # and never more tasks than this.
BACKLOG_BYTES = 64 * 2**20
WAKE_S = 0.002  # Less work than this is not worth sharing between replicas.
_NO_PROMPT = m.Payload(b"")


def base_credit(node: Node, batch: int) -> int:
    """A stage that batches needs the next batch to have gathered when this one ends."""
    return batch if batch == 1 or node.exact else 2 * batch


def adjust_credit(board: SchedulerState, worker: Worker, ended: int, slow: bool) -> None:
    """Follow the stage's speed, and take back what a stage that turned slow has not started."""
    if worker.node.exact:
        return
    if ended:
        worker.seconds_each += (worker.busy / ended - worker.seconds_each) / 2
        ahead = min(
            HORIZON_S / (worker.seconds_each + 1e-9),
            AHEAD_BYTES * ended / (worker.moved + 1),
            AHEAD_VISITS,
            2 * worker.credit,
        )
        worker.credit = worker.base + int(ahead)
        worker.busy, worker.moved = 0.0, 0
    if slow or worker.busy > HORIZON_S:
        worker.credit = worker.base
    if worker.credit == worker.base < worker.load:
        _recall(board, worker)


def _recall(board: SchedulerState, worker: Worker) -> None:
    batching.dissolve(board, worker.batches)
    working = [each for each in worker.held.values() if each.source is None and not each.parked]
    attempt_ids = []
    for task in working[worker.base :]:
        if task.state == RUNNING and not task.recalled and _may_recall(task):
            task.recalled = True
            attempt_ids.append(task.attempt_id)
    if attempt_ids:
        worker.control.append(m.Recall(attempt_ids))
        board.dirty[worker] = None


def _may_recall(task: StageTask) -> bool:
    if task.request.session is not None:
        return False
    if task.team is None:
        return True
    # A reader may have begun: a StepStage can speak before it has any input.
    return task.mode != m.STREAM and not any(each.route.node.exact for each in task.team.members)


def capacity(node: Node) -> int:
    total = 0
    for worker in node.workers:
        total += worker.credit
    return total


def feed(board: SchedulerState, node: Node) -> StageTask | None:
    """Dispatch from the node's queue while there is room. Returns the task that found none."""
    if _gated(node):
        return None
    blocked = None
    # Each session queue is tried until its first task finds no room, however long it is.
    untried = dict(node.session_queues) if node.session_queues else None
    share = node.queued // (len(node.workers) or 1) or 1  # The most for one replica at a time.
    while queue := _most_urgent(node.queue, *untried.values()) if untried else node.queue:
        task = queue[0][3]
        if isinstance(task, TaskBatch):
            if task.state == QUEUED:
                if (worker := _least_loaded(node.workers, False, 0)) is None:
                    break
                room = worker.credit - worker.load - (worker.open if node.exact else 0)
                batching.send(board, task, worker, min(room, _worth_waking(worker, share)))
                continue
        elif task.state == QUEUED and not _place(board, task):
            blocked = blocked or task
            if (session := task.request.session) is None:
                break
            # It waits for its own workers, and others may have room.
            members = task.team.members if task.team else (task,)
            nodes = (each.route.node for each in members if each.route.node is not board.caller)
            awaited = tuple(session.workers[each] for each in nodes)
            entry = heappop(queue)
            heappush(node.session_queues.setdefault(awaited, []), entry)
            if untried:
                untried.pop(awaited, None)
            continue
        heappop(queue)
    if node.session_queues:
        node.session_queues = {key: each for key, each in node.session_queues.items() if each}
    return blocked


def _most_urgent(*queues: list[QueueEntry]) -> list[QueueEntry]:
    return min(filter(None, queues), key=itemgetter(0), default=[])


def _worth_waking(worker: Worker, share: int) -> int:
    """A crowd of quick requests goes to few replicas. A handful is spread, in case it is slow."""
    if share == 1 or not worker.seconds_each:
        return share
    return max(share, int(WAKE_S / worker.seconds_each))


def let_oldest_pass(board: SchedulerState) -> None:
    """Ignore the gates for one request, so that the joins that closed them complete."""
    batching.dissolve(board, board.batches)
    for request in board.requests.values():
        queued = False
        for task in request.tasks:
            if task.leads_queue():
                queued = True
                if not _place(board, task) and task.gather is not None:
                    break  # The rest of a long `for_each` waits until its first items make room.
        # A stream may last for ever, and must not keep the privilege from the next in line.
        if queued or (request.tasks and not any(task.stream for task in request.tasks)):
            return


def join_is_behind(node: Node) -> bool:
    return node.join_bytes >= BACKLOG_BYTES or node.at_joins >= 2 * AHEAD_VISITS


def _gated(node: Node) -> bool:
    if node.at_joins and join_is_behind(node):
        return True
    for gate in node.gates:
        if gate.queued and (
            gate.queued_bytes >= BACKLOG_BYTES or gate.queued >= 2 + capacity(gate) + capacity(node)
        ):
            return True
    return any(join_is_behind(each) for each in node.followers) if node.followers else False


def _place(board: SchedulerState, task: StageTask) -> bool:
    if task.team is None and task.route.node is not board.caller:
        if (worker := pick(task, 0)) is None:
            return False
        dequeue(task)
        _send(board, task, worker)
        return True
    members = task.team.members if task.team else [task]
    # A reader may be as far behind as its source has streams at once.
    slack = capacity(task.route.node)
    remote = [each for each in members if each.route.node is not board.caller]
    workers = [pick(each, 0 if each is task else slack) for each in remote]
    if None in workers:
        return False
    dequeue(task)
    for member, worker in zip(remote, workers, strict=True):
        assert worker is not None
        _send(board, member, worker)
    if task.route.node is board.caller:
        task.state = RUNNING
        board.events.append(Event(task.request, "window", board.now, numbers=(0,)))
    return True


def pick(task: StageTask, slack: int) -> Worker | None:
    """The replica for a task, if any has room."""
    node, session = task.route.node, task.request.session
    workers = node.workers if session is None else (session.workers[node],)
    return _least_loaded(workers, task.solo, slack)


def _least_loaded(workers: Iterable[Worker], solo: bool, slack: int) -> Worker | None:
    best, least = None, 0
    for worker in workers:
        held = worker.load + worker.open
        if worker.solo is not None or worker.closed or worker.avoided:
            continue
        if solo:
            fits = not held
        elif worker.node.exact:
            fits = held < worker.credit
        else:
            fits = worker.load < worker.credit + slack
        if fits and (best is None or held < least):
            if not held:
                return worker
            best, least = worker, held
    return best


def _send(board: SchedulerState, task: StageTask, worker: Worker) -> None:
    request, prompt = task.request, task.request.prompt
    assert prompt is not None
    board.serial = task.attempt_id = attempt_id = board.serial + 1
    task.state, task.worker = RUNNING, worker
    if not worker.load:
        worker.heard_at = board.now
    worker.held[attempt_id] = task
    worker.moved += task.size
    weigh(task, worker, +1)
    if task.solo:
        worker.solo = task
    request_id, companions, session = request.id, None, request.session
    if (gather := task.gather) is not None:
        if task.mode == m.ITEM:
            _send_item(board, task, gather, worker)
            return
        if task.item:
            request_id += gather.names[task.item - 1][1]
            prompt, session = gather.prompts[task.item - 1], None
        if gather.names and not gather.timed:
            gather.timed = True
            board.set_timer(board.companion_timeout, request, task.route.node)
    leases, values = prompt.leases, []
    for each in task.inputs:
        values.append(each.value if each else None)
        if each is not None:
            leases += each.leases
            companions = each.companions or companions
    run = m.Run(
        attempt_id,
        request_id,
        prompt.value,  # type: ignore[arg-type]
        tuple(values),
        request.params[task.route.position],
        pin(worker, leases) if leases else (),
        task.mode,
        task.item,
        companions,
        session.number if session else 0,
    )
    worker.inbox.append(run)
    board.dirty[worker] = None


def _send_item(board: SchedulerState, task: StageTask, gather: Gather, worker: Worker) -> None:
    common, (item,) = gather.common, task.inputs
    assert common is not None and item is not None
    if worker not in gather.sharers:
        gather.sharers[worker] = None
        board.tell(worker, m.Share(replace(common, slots=pin(worker, gather.common_leases))))
    run = m.Run(
        task.attempt_id,
        f"{task.request.id}#{task.item}",
        _NO_PROMPT,
        (item.value,),
        slots=pin(worker, item.leases) if item.leases else (),
        mode=m.ITEM,
        item=task.item,
        shared=common.shared,
    )
    board.tell(worker, run)


def pin(worker: Worker, leases: Iterable[Any]) -> tuple[m.Slot, ...]:
    """Hold slots for a worker, until it releases them or dies."""
    distinct = {lease.offset: lease for lease in leases}
    for offset, lease in distinct.items():
        worker.pinned.setdefault(offset, []).append(lease)
    return tuple((offset, lease.size) for offset, lease in distinct.items())


def adopt(worker: Worker, report: m.Report, leases: Iterable[Any]) -> None:
    """Make it seem that the worker had borrowed these, for as long as its report is being read."""
    report.messages += [m.SlotRelease(slot) for slot, _ in pin(worker, leases)]
