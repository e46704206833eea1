"""Where a stage's result goes: to the caller, to its readers, into a join or a gather."""

from __future__ import annotations

from collections.abc import Callable

from orchestrator.scheduler.state import (
    Event,
    Gather,
    Request,
    Result,
    Route,
    SchedulerState,
    StageTask,
)
from orchestrator.scheduler.tasks import (
    close,
    disband,
    enqueue,
    enter,
    fail,
    finish,
    leave_join,
    unshare,
)
from orchestrator.wire.messages import EXPAND, ITEM, MEMBER, Items, Parts, Payload, Run


def complete(board: SchedulerState, task: StageTask, result: Result, kept: bool = True) -> None:
    """A task has given its output. `kept` is false if its chunks are gone from `result`."""
    request, route, team, gather = task.request, task.route, task.team, task.gather
    close(task)
    if gather is not None:
        _gather(board, task, gather, result)
        return
    if team is not None:
        team.done[route] = result if kept else None
    route.node.completed += 1
    forward(board, request, route, result)


def skip(board: SchedulerState, task: StageTask) -> None:
    request, route, team = task.request, task.route, task.team
    close(task)
    if team is not None:
        disband(board, team)
    forward(board, request, route, None)


def forward(board: SchedulerState, request: Request, route: Route, result: Result | None) -> None:
    """Pass on a stage's result; or, with None, that it was skipped."""
    if route.final:
        _deliver(board, request, route, result)
    for reader, place in route.readers:
        if request.prompt is None:
            return
        if reader.joins > 1:
            _join(board, request, route, reader, place, result)
        elif result is None:
            forward(board, request, reader, None)
        else:
            enter(board, request, reader, (result,), result.size)
    if result is None:
        for follower in route.followers:
            if request.prompt is not None:
                forward(board, request, follower, None)


def _deliver(board: SchedulerState, request: Request, route: Route, result: Result | None) -> None:
    request.finals_left -= 1
    last = not request.finals_left
    if result is not None or (last and not request.delivered):
        request.delivered = True
        board.events.append(Event(request, "output", board.now, route.position, result, last))
    elif last:
        board.events.append(Event(request, "end", board.now, last=True))
    if last:
        finish(board, request)


def _join(
    board: SchedulerState,
    request: Request,
    source: Route,
    join: Route,
    place: int,
    result: Result | None,
) -> None:
    if request.joins is None:
        request.joins = {}
    arrived = request.joins.setdefault(join, {})
    arrived[place] = (source.node, result)
    source.node.at_joins += 1
    source.node.join_bytes += result.size if result else 0
    if len(arrived) < join.joins:
        return
    leave_join(request.joins.pop(join))
    inputs = tuple(arrived[each][1] for each in range(join.joins))
    if any(inputs):
        enter(board, request, join, inputs, sum(each.size for each in inputs if each))
    else:
        forward(board, request, join, None)


def scatter(
    board: SchedulerState, task: StageTask, message: Parts, hold: Callable[[Payload], Result]
) -> None:
    """Queue a task for each item of a `for_each`, or for a prompt and each of its companions.

    `hold` gives a payload of the message together with its leases.
    """
    request, route, inputs = task.request, task.route, task.inputs
    close(task)
    parts = list(map(hold, message.parts))
    if task.mode == EXPAND:
        gather = Gather([None] * (len(parts) + 1), len(parts) + 1, parts, message.names)
        tasks = [StageTask(request, route, inputs, task.size, MEMBER)]
        tasks += [StageTask(request, route, (), part.size, MEMBER) for part in parts]
    else:
        gather = Gather([None] * len(parts), len(parts))
        assert request.prompt is not None
        with_companions = [each for each in inputs if each and each.companions]
        notes = map(hold, filter(None, (message.meta, message.overrides)))
        needed = (request.prompt, *with_companions, *notes)
        gather.common_leases = tuple(lease for each in needed for lease in each.leases)
        board.serial += 1
        gather.common = Run(
            0,
            request.id,
            request.prompt.value,  # type: ignore[arg-type]
            params=request.params[route.position],
            mode=ITEM,
            companions=with_companions[-1].companions if with_companions else None,
            session=request.session.number if request.session else 0,
            shared=board.serial,
            meta=message.meta,
            overrides=message.overrides,
        )
        tasks = [StageTask(request, route, (part,), part.size, ITEM) for part in parts]
    for item, member in enumerate(tasks):
        member.gather, member.item = gather, item
        if request.prompt is not None:
            enqueue(board, member)
    if not tasks:
        route.node.completed += 1
        forward(board, request, route, Result(Items([]), 0))


def _gather(board: SchedulerState, task: StageTask, gather: Gather, result: Result) -> None:
    request, route = task.request, task.route
    gather.results[task.item] = result
    gather.left -= 1
    if not gather.left:
        unshare(board, gather)
    gather.size += result.size
    if gather.size > board.merge_limit and task.mode == ITEM:
        fail(board, request, "stage_error", too_large(board, "items"), route.node)
    if gather.left or request.prompt is None:
        return
    results = [each for each in gather.results if each is not None]
    leases = tuple(lease for each in results for lease in each.leases)
    if task.mode == ITEM:
        items = Items([each.value for each in results if not isinstance(each.value, Items)])
        whole = Result(items, gather.size, leases)
    else:
        roles = [role for role, _ in gather.names]
        companions = {role: each.value for role, each in zip(roles, results[1:], strict=True)}
        whole = Result(results[0].value, gather.size, leases, companions)
    route.node.completed += 1
    forward(board, request, route, whole)


def too_large(board: SchedulerState, what: str) -> str:
    return (
        f"its {what} add up to more than runtime.merge_limit ({board.merge_limit:,} bytes). "
        "Raise that, or read them as they come, with async_chunk or stream()."
    )
