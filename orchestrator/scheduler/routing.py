"""Where a request goes next: to its first stages, and from a stage to its readers or its caller."""

from __future__ import annotations

from collections.abc import Callable

from orchestrator.scheduler.interface import EncodedValue
from orchestrator.scheduler.state import (
    Gather,
    RequestState,
    Route,
    SchedulerState,
    StageTask,
    StreamGroup,
)
from orchestrator.scheduler.tasks import (
    cancel_group,
    end_task,
    enqueue,
    enqueue_group,
    fail,
    finish,
    leave_join,
    unshare,
)
from orchestrator.wire.messages import EXPAND, ITEM, MEMBER, Items, Parts, Payload, Run


def start(state: SchedulerState, request: RequestState) -> None:
    """Queue a request that has been admitted at each of its first stages."""
    plan, prompt = request.plan, request.prompt
    assert prompt is not None
    if lost := next((each for each in state.unavailable if each in plan.stages), None):
        fail(state, request, "worker_died", state.unavailable[lost], lost)
    elif request.submission.streamed:
        group = StreamGroup(plan.prompt, (), prompt.size)
        enqueue_group(state, request, group)
        request.prompt_task = group.members[0] if group.members else None
    else:
        for route, _ in plan.prompt.readers:
            if not request.ended:
                _enter(state, request, route, (), prompt.size)


def _enter(
    state: SchedulerState,
    request: RequestState,
    route: Route,
    inputs: tuple[EncodedValue | None, ...],
    size: int,
) -> None:
    """Queue the request at a stage whose inputs are complete."""
    if route.followers:
        enqueue_group(state, request, StreamGroup(route, inputs, size))
    else:
        enqueue(state, StageTask(request, route, inputs, size, route.mode))


def complete(
    state: SchedulerState, task: StageTask, result: EncodedValue, kept: bool = True
) -> None:
    """A task has given its output. `kept` is false if `result` lacks the chunks that it sent."""
    request, route, group, gather = task.request, task.route, task.group, task.gather
    end_task(task)
    if gather is not None:
        _gather(state, task, gather, result)
        return
    if group is not None:
        group.done[route] = result if kept else None
    route.stage.completed += 1
    forward(state, request, route, result)


def skip(state: SchedulerState, task: StageTask) -> None:
    """The stage's `when` was false."""
    request, route, group = task.request, task.route, task.group
    end_task(task)
    if group is not None:
        cancel_group(state, group)
    forward(state, request, route, None)


def forward(
    state: SchedulerState, request: RequestState, route: Route, result: EncodedValue | None
) -> None:
    """Pass on a stage's result; or, with None, that the stage was skipped."""
    if route.final:
        _deliver(state, request, route, result)
    for reader, index in route.readers:
        if request.ended:
            return
        if reader.joins > 1:
            _join(state, request, route, reader, index, result)
        elif result is None:
            forward(state, request, reader, None)
        else:
            _enter(state, request, reader, (result,), result.size)
    if result is None:
        for follower in route.followers:
            if not request.ended:
                forward(state, request, follower, None)


def _deliver(
    state: SchedulerState, request: RequestState, route: Route, result: EncodedValue | None
) -> None:
    """A skipped final stage gives no output, unless the request would otherwise have none."""
    request.finals_left -= 1
    last = not request.finals_left
    if result is not None or (last and not request.has_output):
        request.has_output = True
        state.emit(request, "output", route.position, result=result, last=last)
    elif last:
        state.emit(request, "end", last=True)
    if last:
        finish(state, request)


def _join(
    state: SchedulerState,
    request: RequestState,
    source: Route,
    join: Route,
    index: int,
    result: EncodedValue | None,
) -> None:
    """Keep a result until the join has one from each of its sources."""
    if request.joins is None:
        request.joins = {}
    arrived = request.joins.setdefault(join, {})
    arrived[index] = (source.stage, result)
    source.stage.at_joins += 1
    source.stage.join_bytes += result.size if result else 0
    if len(arrived) < join.joins:
        return
    leave_join(request.joins.pop(join))
    inputs = tuple(arrived[each][1] for each in range(join.joins))
    if any(inputs):
        _enter(state, request, join, inputs, sum(each.size for each in inputs if each))
    else:
        forward(state, request, join, None)


def scatter(
    state: SchedulerState, task: StageTask, message: Parts, hold: Callable[[Payload], EncodedValue]
) -> None:
    """Queue a task for each item of a `for_each`, or for a prompt and each of its companions.

    `hold` pairs a payload of the message with the leases on its shared memory.
    """
    request, route, inputs = task.request, task.route, task.inputs
    end_task(task)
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
        state.serial += 1
        gather.common = Run(
            0,
            request.submission.id,
            request.prompt.value,  # type: ignore[arg-type]
            params=request.submission.params[route.position],
            mode=ITEM,
            companions=with_companions[-1].companions if with_companions else None,
            session=request.session.number if request.session else 0,
            shared=state.serial,
            meta=message.meta,
            overrides=message.overrides,
        )
        tasks = [StageTask(request, route, (part,), part.size, ITEM) for part in parts]
    for item, member in enumerate(tasks):
        member.gather, member.item = gather, item
        if not request.ended:
            enqueue(state, member)
    if not tasks:
        route.stage.completed += 1
        forward(state, request, route, EncodedValue(Items([]), 0))


def _gather(state: SchedulerState, task: StageTask, gather: Gather, result: EncodedValue) -> None:
    """Keep the result of an item or a companion, and pass them all on after the last."""
    request, route = task.request, task.route
    gather.results[task.item] = result
    gather.left -= 1
    if not gather.left:
        unshare(state, gather)
    gather.size += result.size
    if gather.size > state.merge_limit and task.mode == ITEM:
        fail_too_large(state, task, "items")
    if gather.left or request.ended:
        return
    results = [each for each in gather.results if each is not None]
    leases = tuple(lease for each in results for lease in each.leases)
    if task.mode == ITEM:
        items = Items([each.value for each in results if not isinstance(each.value, Items)])
        whole = EncodedValue(items, gather.size, leases)
    else:
        roles = [role for role, _ in gather.names]
        companions = {role: each.value for role, each in zip(roles, results[1:], strict=True)}
        whole = EncodedValue(results[0].value, gather.size, leases, companions)
    route.stage.completed += 1
    forward(state, request, route, whole)


def fail_too_large(state: SchedulerState, task: StageTask, what: str) -> None:
    reason = (
        f"its {what} add up to more than runtime.merge_limit ({state.merge_limit:,} bytes). "
        "Raise that, or read them as they come, with async_chunk or stream()."
    )
    fail(state, task.request, "stage_error", reason, task.route.stage)
