"""Small requests that arrive together travel together, at a fraction of the cost for each.

A batch stands for the tasks of its requests, which have none of their own meanwhile. It can only
be queued, sent and answered with small values, along a part of the graph that neither forks nor
joins. Before anything else happens to one of its requests, it is *dissolved* into ordinary tasks.
So the rest of the scheduler knows nothing of batches, and no failure is handled here.
"""

from __future__ import annotations

from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import count, repeat
from typing import Any

from orchestrator.scheduler import routing
from orchestrator.scheduler import tasks as tasks
from orchestrator.scheduler.state import (
    OVER,
    QUEUED,
    RUNNING,
    BatchStats,
    Event,
    Request,
    Result,
    SchedulerState,
    StageTask,
    TaskBatch,
    Worker,
)
from orchestrator.wire.messages import WHOLE, CompactDone, CompactRun, Payload

MOST = 512  # Requests in one: taking a few off its head copies the rest.


def admit(board: SchedulerState, request: Request) -> bool:
    """Queue a new request in a batch, if it may travel in one."""
    root, prompt, batch = request.plan.prompt.onward, request.prompt, board.boarding
    if root is None or prompt is None or request.session or board.holding or board.given_up:
        return False
    payload: Any = prompt.value
    if payload.buffers or prompt.leases:
        return False
    if (
        batch is not None
        and batch.route is root
        and (last := batch.requests[-1]).order + 1 == request.order
        and last.priority == request.priority
        and len(batch.requests) < MOST
    ):
        batch.requests.append(request)
        batch.sizes.append(prompt.size)
        root.node.queued += 1
        root.node.queued_bytes += prompt.size
    else:
        board.boarding = TaskBatch(root, [request], [prompt.size], [], None, board.now)
        _enqueue(board, board.boarding)
    return True


def _enqueue(board: SchedulerState, batch: TaskBatch) -> None:
    node, first = batch.route.node, batch.requests[0]
    board.batches[batch] = None
    board.serial += 1
    heappush(node.queue, (first.priority, first.order, board.serial, batch))
    node.queued += len(batch.requests)
    node.queued_bytes += sum(batch.sizes)


def _dequeue(batch: TaskBatch) -> None:
    batch.route.node.queued -= len(batch.requests)
    batch.route.node.queued_bytes -= sum(batch.sizes)


def send(board: SchedulerState, batch: TaskBatch, worker: Worker, most: int) -> None:
    """Send the batch at the head of the worker's queue, or as much of it as there is room for."""
    heappop(worker.node.queue)
    _dequeue(batch)
    board.boarding = None
    if len(batch.requests) > most:
        _enqueue(board, batch.split(most))
    requests: list[Any] = batch.requests
    position, first = worker.node.position, board.serial + 1
    worker.inbox += [
        CompactRun(
            attempt_id, request.id, request.prompt.value.header, given, request.params[position]
        )
        for attempt_id, request, given in zip(count(first), requests, batch.inputs or repeat(None))
    ]
    batch.state, batch.worker, batch.attempt_id = RUNNING, worker, first
    board.serial += len(requests)
    board.dirty[worker] = None
    if not worker.load:
        worker.heard_at = board.now
    worker.batches.append(batch)
    worker.load += len(requests)
    worker.moved += sum(batch.sizes)


def take(board: SchedulerState, worker: Worker, answers: list[CompactDone]) -> list[CompactDone]:
    """Move on the batches that these answer. Returns the rest, which are for ordinary tasks."""
    while answers and worker.batches:
        batch = worker.batches[0]
        own = answers[: len(batch.requests)]
        attempt_ids = [each.attempt_id for each in own]
        if attempt_ids != list(range(batch.attempt_id, batch.attempt_id + len(own))):
            dissolve(board, worker.batches)
            break
        if len(own) < len(batch.requests):
            worker.batches[0] = rest = batch.split(len(own))
            board.batches[rest] = None
        else:
            worker.batches.popleft()
        _arrive(board, worker, batch, own)
        del answers[: len(own)]
    return answers


def _arrive(
    board: SchedulerState, worker: Worker, batch: TaskBatch, answers: list[CompactDone]
) -> None:
    node, route, requests, now = worker.node, batch.route, batch.requests, board.now
    outputs = [each.output for each in answers]
    sizes = list(map(len, outputs))
    worker.load -= len(requests)
    worker.moved += sum(sizes)
    worker.served = True
    node.completed += len(requests)
    leg = _account(board, worker, batch, answers, sizes)
    if route.onward is not None:
        batch.route, batch.inputs, batch.sizes, batch.leg = route.onward, outputs, sizes, leg
        batch.state, batch.worker, batch.queued_at = QUEUED, None, now
        _enqueue(board, batch)
        return
    del board.batches[batch]
    for request, output, size in zip(requests, outputs, sizes, strict=True):
        result = Result(Payload(output), size)
        if route.readers:
            request.usage = leg.usage_of(request.order)
            routing.forward(board, request, route, result)
        else:
            request.leg, request.prompt = leg, None
            del board.requests[request.id]
            board.events.append(Event(request, "output", now, node.position, result, True))


def _account(
    board: SchedulerState,
    worker: Worker,
    batch: TaskBatch,
    answers: list[CompactDone],
    sizes: list[int],
) -> BatchStats:
    compute, transfer = [each.compute for each in answers], [each.transfer for each in answers]
    leg = BatchStats(
        batch.leg, batch.requests[0].order, worker.node.position, worker.epoch,
        batch.queued_at, board.now, compute, transfer, batch.sizes, sizes,
    )  # fmt: skip
    board.legs.append((leg, batch.requests))
    return leg


def dissolve(board: SchedulerState, batches: Iterable[TaskBatch]) -> None:
    """Give their requests the tasks that they would have had."""
    workers = set()
    for batch in list(batches):
        del board.batches[batch]
        route, worker = batch.route, batch.worker
        for at, (request, size) in enumerate(zip(batch.requests, batch.sizes, strict=True)):
            inputs = (Result(Payload(batch.inputs[at]), size),) if batch.inputs else ()
            task = StageTask(request, route, inputs, size, WHOLE, batch.queued_at)
            request.tasks[task] = None
            if batch.leg is not None:
                request.usage = batch.leg.usage_of(request.order)
            if worker is None:
                tasks.push(board, task, request.priority)
            else:
                task.state, task.worker, task.attempt_id = RUNNING, worker, batch.attempt_id + at
                worker.held[task.attempt_id] = task
        if worker is None:
            _dequeue(batch)
        else:
            worker.batches.remove(batch)
            workers.add(worker)
        batch.state, batch.requests, batch.inputs = OVER, [], []  # Its entry may stay queued.
    board.boarding = None
    for worker in workers:  # In the order in which it starts them.
        by_ticket = sorted(worker.held.items())
        worker.held.clear()
        worker.held.update(by_ticket)
