"""What must hold between any two of the scheduler's calls. The tests check it after each."""

from __future__ import annotations

from collections import Counter
from math import inf

from orchestrator.scheduler.state import (
    OVER,
    QUEUED,
    RUNNING,
    Node,
    SchedulerState,
    StageTask,
    TaskBatch,
    Worker,
)


def check_invariants(board: SchedulerState) -> None:
    requests = list(board.requests.values())
    tasks = [task for request in requests for task in request.tasks]
    riders = Counter(request for batch in board.batches for request in batch.requests)
    assert set(riders) <= set(requests), "a convoy has a request that has ended"
    at_joins, join_bytes = Counter[Node](), Counter[Node]()
    for request in requests:
        assert request.prompt is not None and request.finals_left > 0, "a request half ended"
        waits = request in board.deferred or (
            request.session and request in request.session.requests
        )
        assert riders[request] <= (not request.tasks and not waits), "it is in two places"
        waits = waits or request in riders
        assert request.tasks or waits, f"request {request.id} is nowhere, and would wait for ever"
        for arrived in (request.joins or {}).values():
            for node, result in arrived.values():
                at_joins[node] += 1
                join_bytes[node] += result.size if result else 0
    assert set(board.deferred) <= set(requests) and (board.holding or not board.deferred)
    for task in tasks:
        _check_visit(board, task)
    for batch in board.batches:
        _check_convoy(board, batch)
    for node in (*board.nodes, board.caller):
        queued = [
            entry[3] for queue in node.queues() for entry in queue if entry[3].state == QUEUED
        ]
        alone = [v for v in tasks if v.route.node is node and v.leads_queue()]
        together = [c for c in board.batches if c.route.node is node and c.state == QUEUED]
        assert set(queued) == {*alone, *together}
        sizes = [*(task.size for task in alone), *(size for c in together for size in c.sizes)]
        assert (node.queued, node.queued_bytes) == (len(sizes), sum(sizes))
        assert (node.at_joins, node.join_bytes) == (at_joins[node], join_bytes[node])
        for worker in node.workers:
            _check_worker(worker)
            assert set(worker.cancelled) == {t for t, v in worker.held.items() if v.state == OVER}
            at_risk = worker.cancelled or worker.deadline < inf or worker.avoided
            assert worker in board.watched or not at_risk, "it could hang unnoticed"
    assert all(worker in worker.node.workers for worker in board.watched), "a dead one is watched"


def _check_visit(board: SchedulerState, task: StageTask) -> None:
    assert task.state != OVER
    if task.state == RUNNING and task.route.node is not board.caller:
        worker = task.worker
        assert worker is not None and worker in task.route.node.workers, "held by a dead worker"
        assert worker.held[task.attempt_id] is task
    if task.team is not None:
        states = {member.state for member in task.team.members} - {OVER}
        assert len(states) == 1, "a team is placed as one"
    if (session := task.request.session) is not None:
        assert task.request is next(iter(session.requests)), "out of its session's order"
        assert task.worker in (None, session.workers.get(task.route.node))
    assert not task.parked or task.request.stalled


def _check_convoy(board: SchedulerState, batch: TaskBatch) -> None:
    orders = [request.order for request in batch.requests]
    assert orders == list(range(orders[0], orders[0] + len(batch.sizes)))
    assert len(batch.inputs) == (len(orders) if batch.route.node.spec.engine_input_source else 0)
    assert not board.given_up, "it may be on its way to a stage that has no worker"
    if batch.state != QUEUED:
        assert batch.worker in batch.route.node.workers, "held by a dead worker"
        assert batch in batch.worker.batches


def _check_worker(worker: Worker) -> None:
    held = list(worker.held.values())
    counted = [task for task in held if worker.node.stepped or not task.parked]
    load = worker.load - sum(len(batch.requests) for batch in worker.batches)
    assert load == sum(task.source is None and not task.parked for task in counted)
    assert load + worker.open == len(counted), "a credit was lost"
    alone = counted == [worker.solo] and not worker.batches
    assert worker.solo is None or alone, "a suspect has company"
    assert not worker.node.stepped or len(held) <= worker.base, "more than max_batch_size"
    assert len(worker.sessions) <= (worker.node.spec.runtime.max_sessions or inf)
    assert all(session.workers[worker.node] is worker for session in worker.sessions), "slot lost"
    assert all(worker.pinned.values())
