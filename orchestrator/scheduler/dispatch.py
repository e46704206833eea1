"""Which queued visit goes to which worker, and when.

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

from orchestrator.scheduler import convoys
from orchestrator.scheduler.state import (
    QUEUED,
    RUNNING,
    Board,
    Convoy,
    Event,
    Gather,
    Node,
    QueueEntry,
    Visit,
    Worker,
)
from orchestrator.scheduler.visits import dequeue, weigh
from orchestrator.wire import messages as m

HORIZON_S = 0.015  # A worker is sent about this much work ahead,
AHEAD_BYTES = 32 * 2**20  # and this many bytes,
AHEAD_VISITS = 512  # and never more visits than this.
BACKLOG_BYTES = 64 * 2**20
WAKE_S = 0.002  # Less work than this is not worth sharing between replicas.
_NO_PROMPT = m.Payload(b"")


def base_credit(node: Node, batch: int) -> int:
    """A stage that batches needs the next batch to have gathered when this one ends."""
    return batch if batch == 1 or node.exact else 2 * batch


def adjust_credit(board: Board, worker: Worker, ended: int, slow: bool) -> None:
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


def _recall(board: Board, worker: Worker) -> None:
    convoys.dissolve(board, worker.convoys)
    working = [each for each in worker.held.values() if each.source is None and not each.parked]
    tickets = []
    for visit in working[worker.base :]:
        if visit.state == RUNNING and not visit.recalled and _may_recall(visit):
            visit.recalled = True
            tickets.append(visit.ticket)
    if tickets:
        worker.control.append(m.Recall(tickets))
        board.dirty[worker] = None


def _may_recall(visit: Visit) -> bool:
    if visit.request.session is not None:
        return False
    if visit.team is None:
        return True
    # A reader may have begun: a StepStage can speak before it has any input.
    return visit.mode != m.STREAM and not any(each.route.node.exact for each in visit.team.members)


def capacity(node: Node) -> int:
    total = 0
    for worker in node.workers:
        total += worker.credit
    return total


def feed(board: Board, node: Node) -> Visit | None:
    """Dispatch from the node's queue while there is room. Returns the visit that found none."""
    if _gated(node):
        return None
    blocked = None
    # Each session queue is tried until its first visit finds no room, however long it is.
    untried = dict(node.session_queues) if node.session_queues else None
    share = node.queued // (len(node.workers) or 1) or 1  # The most for one replica at a time.
    while queue := _most_urgent(node.queue, *untried.values()) if untried else node.queue:
        visit = queue[0][3]
        if isinstance(visit, Convoy):
            if visit.state == QUEUED:
                if (worker := _least_loaded(node.workers, False, 0)) is None:
                    break
                room = worker.credit - worker.load - (worker.open if node.exact else 0)
                convoys.send(board, visit, worker, min(room, _worth_waking(worker, share)))
                continue
        elif visit.state == QUEUED and not _place(board, visit):
            blocked = blocked or visit
            if (session := visit.request.session) is None:
                break
            # It waits for its own workers, and others may have room.
            members = visit.team.members if visit.team else (visit,)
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


def let_oldest_pass(board: Board) -> None:
    """Ignore the gates for one request, so that the joins that closed them complete."""
    convoys.dissolve(board, board.convoys)
    for request in board.requests.values():
        queued = False
        for visit in request.visits:
            if visit.leads_queue():
                queued = True
                if not _place(board, visit) and visit.gather is not None:
                    break  # The rest of a long `for_each` waits until its first items make room.
        # A stream may last for ever, and must not keep the privilege from the next in line.
        if queued or (request.visits and not any(visit.stream for visit in request.visits)):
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


def _place(board: Board, visit: Visit) -> bool:
    if visit.team is None and visit.route.node is not board.caller:
        if (worker := pick(visit, 0)) is None:
            return False
        dequeue(visit)
        _send(board, visit, worker)
        return True
    members = visit.team.members if visit.team else [visit]
    # A reader may be as far behind as its source has streams at once.
    slack = capacity(visit.route.node)
    remote = [each for each in members if each.route.node is not board.caller]
    workers = [pick(each, 0 if each is visit else slack) for each in remote]
    if None in workers:
        return False
    dequeue(visit)
    for member, worker in zip(remote, workers, strict=True):
        assert worker is not None
        _send(board, member, worker)
    if visit.route.node is board.caller:
        visit.state = RUNNING
        board.events.append(Event(visit.request, "window", board.now, numbers=(0,)))
    return True


def pick(visit: Visit, slack: int) -> Worker | None:
    """The replica for a visit, if any has room."""
    node, session = visit.route.node, visit.request.session
    workers = node.workers if session is None else (session.workers[node],)
    return _least_loaded(workers, visit.solo, slack)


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


def _send(board: Board, visit: Visit, worker: Worker) -> None:
    request, prompt = visit.request, visit.request.prompt
    assert prompt is not None
    board.serial = visit.ticket = ticket = board.serial + 1
    visit.state, visit.worker = RUNNING, worker
    if not worker.load:
        worker.heard_at = board.now
    worker.held[ticket] = visit
    worker.moved += visit.size
    weigh(visit, worker, +1)
    if visit.solo:
        worker.solo = visit
    request_id, companions, session = request.id, None, request.session
    if (gather := visit.gather) is not None:
        if visit.mode == m.ITEM:
            _send_item(board, visit, gather, worker)
            return
        if visit.item:
            request_id += gather.names[visit.item - 1][1]
            prompt, session = gather.prompts[visit.item - 1], None
        if gather.names and not gather.timed:
            gather.timed = True
            board.set_timer(board.companion_timeout, request, visit.route.node)
    leases, values = prompt.leases, []
    for each in visit.inputs:
        values.append(each.value if each else None)
        if each is not None:
            leases += each.leases
            companions = each.companions or companions
    run = m.Run(
        ticket,
        request_id,
        prompt.value,  # type: ignore[arg-type]
        tuple(values),
        request.params[visit.route.position],
        pin(worker, leases) if leases else (),
        visit.mode,
        visit.item,
        companions,
        session.number if session else 0,
    )
    worker.inbox.append(run)
    board.dirty[worker] = None


def _send_item(board: Board, visit: Visit, gather: Gather, worker: Worker) -> None:
    common, (item,) = gather.common, visit.inputs
    assert common is not None and item is not None
    if worker not in gather.sharers:
        gather.sharers[worker] = None
        board.tell(worker, m.Share(replace(common, slots=pin(worker, gather.common_leases))))
    run = m.Run(
        visit.ticket,
        f"{visit.request.id}#{visit.item}",
        _NO_PROMPT,
        (item.value,),
        slots=pin(worker, item.leases) if item.leases else (),
        mode=m.ITEM,
        item=visit.item,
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
    report.messages += [m.Release(slot) for slot, _ in pin(worker, leases)]
