"""The stage that rank 0's runner sees. Each of its methods runs on every rank."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import partial, partialmethod
from typing import Any

from msgspec.structs import replace

from orchestrator.connectors.reader import Leases, unpack
from orchestrator.wire import messages as m
from orchestrator.worker.errors import ErrorInfo, RankError, describe_error
from orchestrator.worker.group.executor import RankExecutor, RankRequest
from orchestrator.worker.group.leader import GroupLeader, Replies, on_ranks
from orchestrator.worker.group.protocol import CallMethod, ForgetRequest, RankReply
from orchestrator.worker.request import Request, StepEvent
from orchestrator.worker.runners.rpc import RpcMethods
from orchestrator.worker.stage import Stage


class GroupStage:
    """Has the methods of both `Stage` and `StepStage` that a runner calls."""

    def __init__(self, stage: Any, leader: GroupLeader) -> None:
        self.max_batch_size = stage.max_batch_size
        self.running: tuple[int, ...] = ()  # The attempts to fail, should the ranks diverge.
        self._stage = stage
        self._leader = leader
        self._executor = RankExecutor(stage)

    def _forward(self, method: str, request: Request, *chunk: Any) -> Any:
        return self._call(method, [request], *chunk)

    process = partialmethod(_forward, "process")
    process_chunk = partialmethod(_forward, "process_chunk")
    finish = partialmethod(_forward, "finish")
    feed = partialmethod(_forward, "feed")
    end_input = partialmethod(_forward, "end_input")

    def process_batch(self, requests: list[Request]) -> Any:
        return self._call("process_batch", requests)

    def abort(self, request: Request) -> None:
        if not self._leader.interrupted:
            self._call("abort", [request])

    def add(self, request: Request) -> None:
        self._call_or_undo("add", "abort", [request])

    def step(self) -> list[StepEvent]:
        return list(self._call("step"))

    def wake_fd(self) -> Any:
        return self._stage.wake_fd()

    def open_session(self, session: dict[str, Any]) -> None:
        self._executor.sessions[id(session)] = session
        self._call_or_undo("open_session", "close_session", session=id(session))

    def close_session(self, session: dict[str, Any]) -> None:
        if not self._leader.interrupted:
            self._call("close_session", session=id(session))

    def probe_device(self) -> None:
        self._call("probe_device")

    def forget(self, attempt_id: int) -> None:
        if attempt_id in self._executor.requests:
            self._leader.send(ForgetRequest(attempt_id))
            self._executor.forget(attempt_id)

    def _call(
        self, method: str, requests: Sequence[Any] = (), *chunk: Any, session: int = 0
    ) -> Any:
        call = self._command(method, requests, session)
        self.running = tuple(self._executor.requests) if method == "step" else call.attempt_ids
        try:
            value, replies = self._leader.run(call, partial(self._executor.execute, call, *chunk))
            if (error := _divergence(method, replies)) is not None:
                self._leader.synchronize(error)
                raise RankError(error)
        finally:
            self.running = ()
        if replies[0].outcome == "began to yield":
            return self._chunks(requests[0])
        return (replies[0].outcome == "yielded", value) if method == "next" else value

    def _call_or_undo(
        self, method: str, undo: str, requests: Sequence[Any] = (), session: int = 0
    ) -> None:
        """The runner takes an error to mean that nothing was done, but some ranks may have."""
        try:
            self._call(method, requests, session=session)
        except RankError:
            with suppress(Exception):
                self._call(undo, requests, session=session)
            raise

    def _chunks(self, request: Request) -> Generator[Any, None, Any]:
        """Closing this does nothing: the `abort` that follows closes every rank's generator."""
        while (found := list(self._call("next", [request])))[0]:
            yield found.pop()  # Not kept, as it may be a view of shared memory.
        return found[1]

    def _command(self, method: str, requests: Sequence[RankRequest], session: int) -> CallMethod:
        known, lend = self._executor.requests, self._leader.lend
        call = CallMethod(method, tuple(each._run.attempt_id for each in requests), session=session)
        for request in requests:
            if known.get(request._run.attempt_id) is not request:
                known[request._run.attempt_id] = request
                run = replace(
                    request._run, slots=lend(request._leases), session=id(request.session)
                )
                call.new_requests.append(run)
            if (part := request._unsent_part) is not None:
                call.part, call.slots, request._unsent_part = part.payload, lend(part.leases), None
        call.cancelled = tuple(attempt_id for attempt_id, each in known.items() if each.cancelled)
        call.paused = tuple(attempt_id for attempt_id, each in known.items() if each.paused)
        return call


class GroupRpcMethods(RpcMethods):
    def __init__(self, stage: Stage, leader: GroupLeader) -> None:
        super().__init__(stage)
        self._leader = leader

    def call(self, call: m.RpcRequest, leases: Leases) -> list[Any] | None:
        own, command = super().call, replace(call, slots=self._leader.lend(leases))
        values, replies = self._leader.run(command, lambda: (own(call, leases), RankReply()))
        others = [replies[rank].value for rank in range(1, self._leader.size)]
        if values is None and not any(others):
            return None
        return [*(values or [None]), *(each and unpack(each) for each in others)]


def _divergence(method: str, replies: Replies) -> ErrorInfo | None:
    """An error if a call that raised on no rank has still ended otherwise than on rank 0."""
    own = replies[0]
    for rank, reply in replies.items():
        if reply.outcome != own.outcome:
            text = (
                f"rank {rank} {reply.outcome} where rank 0 {own.outcome}. Every rank must yield at "
                "the same points; what the others yield is ignored"
            )
            return describe_error(RuntimeError(text))
        for attempt_id, error in reply.ended.items():
            if error is not None and own.ended.get(attempt_id) is None:
                return on_ranks(error, [rank])
            if attempt_id not in own.ended:
                text = f"rank {rank}'s {method} ended a request that rank 0's did not"
                return describe_error(RuntimeError(text))
    return None
