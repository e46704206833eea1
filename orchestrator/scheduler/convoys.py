"""Small requests that arrive together travel together, at a fraction of the cost for each.

A convoy stands for the visits of its requests, which have none of their own meanwhile. It can only
be queued, sent and answered with small values, along a part of the graph that neither forks nor
joins. Before anything else happens to one of its requests, it is *dissolved* into ordinary visits.
So the rest of the scheduler knows nothing of convoys, and no failure is handled here.
"""

from __future__ import annotations

from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import count, repeat
from typing import Any

from orchestrator.scheduler import routing, visits
from orchestrator.scheduler.state import (
    OVER,
    QUEUED,
    RUNNING,
    Board,
    Convoy,
    Event,
    Leg,
    Request,
    Result,
    Visit,
    Worker,
)
from orchestrator.wire.messages import WHOLE, BriefDone, BriefRun, Payload

MOST = 512  # Requests in one: taking a few off its head copies the rest.


def admit(board: Board, request: Request) -> bool:
    """Queue a new request in a convoy, if it may travel in one."""
    root, prompt, convoy = request.plan.prompt.onward, request.prompt, board.boarding
    if root is None or prompt is None or request.session or board.holding or board.given_up:
        return False
    payload: Any = prompt.value
    if payload.buffers or prompt.leases:
        return False
    if (
        convoy is not None
        and convoy.route is root
        and (last := convoy.requests[-1]).order + 1 == request.order
        and last.priority == request.priority
        and len(convoy.requests) < MOST
    ):
        convoy.requests.append(request)
        convoy.sizes.append(prompt.size)
        root.node.queued += 1
        root.node.queued_bytes += prompt.size
    else:
        board.boarding = Convoy(root, [request], [prompt.size], [], None, board.now)
        _enqueue(board, board.boarding)
    return True


def _enqueue(board: Board, convoy: Convoy) -> None:
    node, first = convoy.route.node, convoy.requests[0]
    board.convoys[convoy] = None
    board.serial += 1
    heappush(node.queue, (first.priority, first.order, board.serial, convoy))
    node.queued += len(convoy.requests)
    node.queued_bytes += sum(convoy.sizes)


def _dequeue(convoy: Convoy) -> None:
    convoy.route.node.queued -= len(convoy.requests)
    convoy.route.node.queued_bytes -= sum(convoy.sizes)


def send(board: Board, convoy: Convoy, worker: Worker, most: int) -> None:
    """Send the convoy at the head of the worker's queue, or as much of it as there is room for."""
    heappop(worker.node.queue)
    _dequeue(convoy)
    board.boarding = None
    if len(convoy.requests) > most:
        _enqueue(board, convoy.split(most))
    requests: list[Any] = convoy.requests
    position, first = worker.node.position, board.serial + 1
    worker.inbox += [
        BriefRun(ticket, request.id, request.prompt.value.header, given, request.params[position])
        for ticket, request, given in zip(count(first), requests, convoy.inputs or repeat(None))
    ]
    convoy.state, convoy.worker, convoy.ticket = RUNNING, worker, first
    board.serial += len(requests)
    board.dirty[worker] = None
    if not worker.load:
        worker.heard_at = board.now
    worker.convoys.append(convoy)
    worker.load += len(requests)
    worker.moved += sum(convoy.sizes)


def take(board: Board, worker: Worker, answers: list[BriefDone]) -> list[BriefDone]:
    """Move on the convoys that these answer. Returns the rest, which are for ordinary visits."""
    while answers and worker.convoys:
        convoy = worker.convoys[0]
        own = answers[: len(convoy.requests)]
        tickets = [each.ticket for each in own]
        if tickets != list(range(convoy.ticket, convoy.ticket + len(own))):
            dissolve(board, worker.convoys)
            break
        if len(own) < len(convoy.requests):
            worker.convoys[0] = rest = convoy.split(len(own))
            board.convoys[rest] = None
        else:
            worker.convoys.popleft()
        _arrive(board, worker, convoy, own)
        del answers[: len(own)]
    return answers


def _arrive(board: Board, worker: Worker, convoy: Convoy, answers: list[BriefDone]) -> None:
    node, route, requests, now = worker.node, convoy.route, convoy.requests, board.now
    outputs = [each.output for each in answers]
    sizes = list(map(len, outputs))
    worker.load -= len(requests)
    worker.moved += sum(sizes)
    worker.served = True
    node.completed += len(requests)
    leg = _account(board, worker, convoy, answers, sizes)
    if route.onward is not None:
        convoy.route, convoy.inputs, convoy.sizes, convoy.leg = route.onward, outputs, sizes, leg
        convoy.state, convoy.worker, convoy.queued_at = QUEUED, None, now
        _enqueue(board, convoy)
        return
    del board.convoys[convoy]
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
    board: Board, worker: Worker, convoy: Convoy, answers: list[BriefDone], sizes: list[int]
) -> Leg:
    compute, transfer = [each.compute for each in answers], [each.transfer for each in answers]
    leg = Leg(
        convoy.leg, convoy.requests[0].order, worker.node.position, worker.epoch,
        convoy.queued_at, board.now, compute, transfer, convoy.sizes, sizes,
    )  # fmt: skip
    board.legs.append((leg, convoy.requests))
    return leg


def dissolve(board: Board, convoys: Iterable[Convoy]) -> None:
    """Give their requests the visits that they would have had."""
    workers = set()
    for convoy in list(convoys):
        del board.convoys[convoy]
        route, worker = convoy.route, convoy.worker
        for at, (request, size) in enumerate(zip(convoy.requests, convoy.sizes, strict=True)):
            inputs = (Result(Payload(convoy.inputs[at]), size),) if convoy.inputs else ()
            visit = Visit(request, route, inputs, size, WHOLE, convoy.queued_at)
            request.visits[visit] = None
            if convoy.leg is not None:
                request.usage = convoy.leg.usage_of(request.order)
            if worker is None:
                visits.push(board, visit, request.priority)
            else:
                visit.state, visit.worker, visit.ticket = RUNNING, worker, convoy.ticket + at
                worker.held[visit.ticket] = visit
        if worker is None:
            _dequeue(convoy)
        else:
            worker.convoys.remove(convoy)
            workers.add(worker)
        convoy.state, convoy.requests, convoy.inputs = OVER, [], []  # Its entry may stay queued.
    board.boarding = None
    for worker in workers:  # In the order in which it starts them.
        by_ticket = sorted(worker.held.items())
        worker.held.clear()
        worker.held.update(by_ticket)
