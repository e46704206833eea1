"""What must hold between any two of the scheduler's calls. The tests check it after each."""

from __future__ import annotations

from collections import Counter
from math import inf

from orchestrator.scheduler.state import OVER, QUEUED, RUNNING, Board, Convoy, Node, Visit, Worker


def check_invariants(board: Board) -> None:
    requests = list(board.requests.values())
    visits = [visit for request in requests for visit in request.visits]
    riders = Counter(request for convoy in board.convoys for request in convoy.requests)
    assert set(riders) <= set(requests), "a convoy has a request that has ended"
    at_joins, join_bytes = Counter[Node](), Counter[Node]()
    for request in requests:
        assert request.prompt is not None and request.finals_left > 0, "a request half ended"
        waits = request in board.deferred or (
            request.session and request in request.session.requests
        )
        assert riders[request] <= (not request.visits and not waits), "it is in two places"
        waits = waits or request in riders
        assert request.visits or waits, f"request {request.id} is nowhere, and would wait for ever"
        for arrived in (request.joins or {}).values():
            for node, result in arrived.values():
                at_joins[node] += 1
                join_bytes[node] += result.size if result else 0
    assert set(board.deferred) <= set(requests) and (board.holding or not board.deferred)
    for visit in visits:
        _check_visit(board, visit)
    for convoy in board.convoys:
        _check_convoy(board, convoy)
    for node in (*board.nodes, board.caller):
        queued = [
            entry[3] for queue in node.queues() for entry in queue if entry[3].state == QUEUED
        ]
        alone = [v for v in visits if v.route.node is node and v.leads_queue()]
        together = [c for c in board.convoys if c.route.node is node and c.state == QUEUED]
        assert set(queued) == {*alone, *together}
        sizes = [*(visit.size for visit in alone), *(size for c in together for size in c.sizes)]
        assert (node.queued, node.queued_bytes) == (len(sizes), sum(sizes))
        assert (node.at_joins, node.join_bytes) == (at_joins[node], join_bytes[node])
        for worker in node.workers:
            _check_worker(worker)
            assert set(worker.cancelled) == {t for t, v in worker.held.items() if v.state == OVER}
            at_risk = worker.cancelled or worker.deadline < inf or worker.avoided
            assert worker in board.watched or not at_risk, "it could hang unnoticed"
    assert all(worker in worker.node.workers for worker in board.watched), "a dead one is watched"


def _check_visit(board: Board, visit: Visit) -> None:
    assert visit.state != OVER
    if visit.state == RUNNING and visit.route.node is not board.caller:
        worker = visit.worker
        assert worker is not None and worker in visit.route.node.workers, "held by a dead worker"
        assert worker.held[visit.ticket] is visit
    if visit.team is not None:
        states = {member.state for member in visit.team.members} - {OVER}
        assert len(states) == 1, "a team is placed as one"
    if (session := visit.request.session) is not None:
        assert visit.request is next(iter(session.requests)), "out of its session's order"
        assert visit.worker in (None, session.workers.get(visit.route.node))
    assert not visit.parked or visit.request.stalled


def _check_convoy(board: Board, convoy: Convoy) -> None:
    orders = [request.order for request in convoy.requests]
    assert orders == list(range(orders[0], orders[0] + len(convoy.sizes)))
    assert len(convoy.inputs) == (len(orders) if convoy.route.node.spec.engine_input_source else 0)
    assert not board.given_up, "it may be on its way to a stage that has no worker"
    if convoy.state != QUEUED:
        assert convoy.worker in convoy.route.node.workers, "held by a dead worker"
        assert convoy in convoy.worker.convoys


def _check_worker(worker: Worker) -> None:
    held = list(worker.held.values())
    counted = [visit for visit in held if worker.node.stepped or not visit.parked]
    load = worker.load - sum(len(convoy.requests) for convoy in worker.convoys)
    assert load == sum(visit.source is None and not visit.parked for visit in counted)
    assert load + worker.open == len(counted), "a credit was lost"
    alone = counted == [worker.solo] and not worker.convoys
    assert worker.solo is None or alone, "a suspect has company"
    assert not worker.node.stepped or len(held) <= worker.base, "more than max_batch_size"
    assert len(worker.sessions) <= (worker.node.spec.runtime.max_sessions or inf)
    assert all(session.workers[worker.node] is worker for session in worker.sessions), "slot lost"
    assert all(worker.pinned.values())
