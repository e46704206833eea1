"""Rank 0's drivers. They are the ordinary ones, with a stage that stands for all the ranks'."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from orchestrator.config.graph import StageTraits
from orchestrator.connectors.reader import Leases, unpack
from orchestrator.transport.channel import WorkerChannel
from orchestrator.wire import messages as m
from orchestrator.worker.blame import Fault, RankError, fault, log
from orchestrator.worker.group import talk
from orchestrator.worker.group.leader import GRACE_S, Group, Replies, on_ranks
from orchestrator.worker.group.rank import Rank, RankRequest, later
from orchestrator.worker.loader import Tenant
from orchestrator.worker.procedures import Procedures
from orchestrator.worker.request import Request, StepEvent
from orchestrator.worker.rpc import Chores
from orchestrator.worker.runners.base import Driver
from orchestrator.worker.runners.call import CallDriver
from orchestrator.worker.runners.intake import Hooks
from orchestrator.worker.runners.step import StepDriver
from orchestrator.worker.runners.tasks import Fed, Task
from orchestrator.worker.stage import Stage, StepStage

_STOP_S = 1.5  # From being told to stop until the call in progress is cut short.


class AllRanks(StepStage):
    def __init__(self, stage: Stage, group: Group) -> None:
        self.max_batch_size = stage.max_batch_size
        self.fed: Fed | None = None  # The chunk of the next call, as it arrived.
        self.running: tuple[int, ...] = ()  # The attempts to blame, should the ranks part ways.
        self._stage = stage
        self._group = group
        self._rank = Rank(stage)

    def process(self, request: Request) -> Any:
        return self._call("process", [request])

    def process_batch(self, requests: list[Request]) -> Any:
        return self._call("process_batch", requests)

    def process_chunk(self, request: Request, chunk: Any) -> Any:
        return self._call("process_chunk", [request], chunk)

    def finish(self, request: Request) -> Any:
        return self._call("finish", [request])

    def abort(self, request: Request) -> None:
        if not self._group.interrupted:
            self._call("abort", [request])

    def add(self, request: Request) -> None:
        _all_or_none(partial(self._call, "add", [request]), partial(self.abort, request))

    def feed(self, request: Request, chunk: Any) -> None:
        self._call("feed", [request], chunk)

    def end_input(self, request: Request) -> None:
        self._call("end_input", [request])

    def step(self) -> list[StepEvent]:
        return list(self._call("step"))

    def wake_fd(self) -> int | None:
        assert isinstance(self._stage, StepStage)
        return self._stage.wake_fd()

    def open_session(self, session: dict[str, Any]) -> None:
        self._rank.sessions[id(session)] = session
        opening = partial(self._call, "open_session", session=id(session))
        _all_or_none(opening, partial(self.close_session, session))

    def close_session(self, session: dict[str, Any]) -> None:
        if not self._group.interrupted:
            self._call("close_session", session=id(session))

    def probe_device(self) -> None:
        self._call("probe_device")

    def forget(self, attempt_id: int) -> None:
        if attempt_id in self._rank.requests:
            self._group.tell(talk.Forget(attempt_id))
            self._rank.forget(attempt_id)

    def _call(
        self, method: str, requests: Sequence[Any] = (), *chunk: Any, session: int = 0
    ) -> Any:
        call = self._order(method, requests, session)
        self.running = tuple(self._rank.requests) if method == "step" else call.attempt_ids
        try:
            value, replies = self._group.ask(call, partial(self._rank.perform, call, *chunk))
            if (blame := _difference(method, replies)) is not None:
                self._group.settle(blame)
                raise RankError(blame)
        finally:
            self.running = ()
        if replies[0].shape == "began to yield":
            return self._chunks(requests[0])
        return (replies[0].shape == "yielded", value) if method == "next" else value

    def _chunks(self, request: Request) -> Generator[Any, None, Any]:
        """Closing this does nothing: the `abort` that follows closes every rank's generator."""
        while (found := list(self._call("next", [request])))[0]:
            yield found.pop()  # Not kept, as it may be a view of shared memory.
        return found[1]

    def _order(self, method: str, requests: Sequence[RankRequest], session: int) -> talk.Call:
        known, lend, arrivals = self._rank.requests, self._group.lend, []
        for request in requests:
            if known.get(request._run.attempt_id) is not request:
                known[request._run.attempt_id] = request
                seat = 0 if request.session is None else id(request.session)
                arrivals.append(talk.Arrival(request._run, lend(request._leases), seat))
        fed, self.fed = self.fed, None
        return talk.Call(
            method,
            tuple(request._run.attempt_id for request in requests),
            tuple(arrivals),
            None if fed is None else talk.Part(fed.payload, lend(fed.leases), fed.last),
            session,
            tuple(attempt_id for attempt_id, request in known.items() if request.cancelled),
            tuple(attempt_id for attempt_id, request in known.items() if request.paused),
        )


class _RankProcedures(Procedures):
    def __init__(self, stage: Stage, group: Group) -> None:
        super().__init__(stage)
        self._group = group

    def run_on_ranks(self, call: m.RpcRequest, leases: Leases) -> list[Any] | None:
        own, order = super().run_on_ranks, replace(call, slots=self._group.lend(leases))
        values, replies = self._group.ask(order, lambda: (own(call, leases), talk.Reply()))
        others = [replies[rank].value for rank in range(1, self._group.size)]
        if values is None and not any(others):
            return None
        return [*(values or [None]), *(each and unpack(each) for each in others)]


class GroupDriver(Driver):
    request_type = RankRequest

    def lead(self, group: Group) -> None:
        procedures = _RankProcedures(self.stage, group)
        self.stage = self._ranks = AllRanks(self.stage, group)
        self.chores = Chores(self.stage, procedures, self.outbox, self._connector)
        self._group = group

    def serve(self) -> None:
        self._group.serve(self._report_break)
        super().serve()

    def take(self, task: Task, fed: Fed) -> Any:
        chunk = super().take(task, fed)
        self._ranks.fed = fed
        return chunk

    def end(self, task: Task, message: m.Ending) -> None:
        super().end(task, message)
        self._ranks.forget(task.attempt_id)

    def _control(self, message: m.ToWorker) -> None:
        super()._control(message)
        if isinstance(message, m.Stop):  # SIGTERM can't reach rank 0 inside a collective.
            later(_STOP_S, self._group.interrupt)

    def _report_break(self, cause: str, blame: Fault | None) -> None:
        attempt_ids = self._ranks.running if blame else ()
        if blame is not None:
            for attempt_id in attempt_ids:
                self.outbox.put(blame.failed(attempt_id, shared=len(attempt_ids) > 1))
        self.outbox.put(m.GroupFailed(cause, charged=bool(attempt_ids)))
        self.outbox.flush()
        later(GRACE_S, _exit, cause)


class GroupCallDriver(GroupDriver, CallDriver):
    pass


class GroupStepDriver(GroupDriver, StepDriver):
    pass


def make_group_driver(
    group: Tenant,
    stage: Stage,
    traits: StageTraits,
    load: m.Load,
    hooks: Hooks,
    channel: WorkerChannel,
    worker_id: int,
) -> Driver:
    assert isinstance(group, Group)
    kind = GroupStepDriver if traits.stepped else GroupCallDriver
    driver = kind(stage, load, hooks, channel, worker_id, traits.takes_whole)
    driver.lead(group)
    return driver


def _exit(cause: str) -> None:
    """The orchestrator has not acted on the news, so nobody may have heard it."""
    log.error("its worker %s", cause)
    os._exit(1)


def _all_or_none(do: Callable[[], object], undo: Callable[[], object]) -> None:
    """The driver takes an error to mean that nothing was done; but some ranks may have done it."""
    try:
        do()
    except RankError:
        with suppress(Exception):
            undo()
        raise


def _difference(method: str, replies: Replies) -> Fault | None:
    """What shows that a rank has gone another way than rank 0, though none raised."""
    own = replies[0]
    for rank, reply in replies.items():
        if reply.shape != own.shape:
            return _parted(
                f"rank {rank} {reply.shape} where rank 0 {own.shape}. Every rank must yield at "
                "the same points; what the others yield is ignored"
            )
        for attempt_id, failure in reply.ended.items():
            if failure is not None and own.ended.get(attempt_id) is None:
                return on_ranks(failure, [rank])
            if attempt_id not in own.ended:
                return _parted(f"rank {rank}'s {method} ended a request that rank 0's did not")
    return None


def _parted(message: str) -> Fault:
    return replace(fault(RuntimeError(message)), traceback="")
