"""`collective_rpc`: a user's call on every worker of some stages, and its entry in the replay log.

Several calls may be under way at once. Each worker gets them in the order in which they were made,
and they must enter the log in that order too. So a call that is to be logged does not end before
the older ones on its stages have.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from copy import deepcopy
from dataclasses import dataclass, field
from math import inf

from orchestrator.engine.control.operations import Operation
from orchestrator.engine.control.replay_log import LogEntry, ReplayLog
from orchestrator.engine.control.rpc import Broadcast, RpcCall, RpcClient, RpcResult, failure
from orchestrator.engine.control.sleep import SleepManager
from orchestrator.engine.control.source_files import SourceFiles
from orchestrator.errors import RpcError
from orchestrator.scheduler.interface import RpcState


@dataclass(eq=False)
class UserCall:
    rpc: RpcCall
    positions: Collection[int]
    files: SourceFiles = field(default_factory=SourceFiles)
    names: frozenset[str] = frozenset()  # Its keywords, and the keys of its dict arguments.
    abandoned: bool = False  # Its caller was interrupted. Any thread may set this.


class CollectiveRpc:
    def __init__(self, rpc: RpcClient, logs: list[ReplayLog], sleep: SleepManager) -> None:
        self._rpc = rpc
        self._logs = logs
        self._sleep = sleep

    def call(
        self, label: str, call: UserCall, replay: Hashable, deadline: float
    ) -> Operation[list[RpcResult]]:
        """`label` names the call in messages. `replay` is the argument of `collective_rpc`."""
        until, logs = self._rpc.operations.until, self._logs

        def key_of(result: RpcResult) -> Hashable:
            if replay is None:
                return call.rpc.method if result.replayed else None
            return None if replay is False else replay

        def is_logged(result: RpcResult) -> bool:
            return key_of(result) is not None

        def is_over() -> bool:
            done, results = broadcast.poll(), broadcast.results
            if call.abandoned:  # The operation goes on, to log the call if it does succeed.
                broadcast.abandon()
            if done and any(map(is_logged, results)) and not any(each.error for each in results):
                return all(next(iter(logs[at].in_flight)) is entries[at] for at in entries)
            return done

        # Waking replays older calls, which would undo this one if they came after it.
        if not (yield from until(lambda: not self._sleep.replaying, deadline)):
            raise RpcError(
                f"{label} was not called: the time ran out while the weights were waking"
            )
        self._rpc.require_workers(label, call.positions)
        state: RpcState = "wanted" if deadline == inf else "timed"
        broadcast = Broadcast(self._rpc, call.rpc, call.positions, state, is_logged, retries=0)
        entries = {}
        for position in call.positions:
            entries[position] = entry = LogEntry(call.rpc, deepcopy(call.files), label, call.names)
            logs[position].in_flight[entry] = None
        try:
            in_time = yield from until(is_over, deadline)
        finally:
            for position, entry in entries.items():
                del logs[position].in_flight[entry]
        if not in_time:
            broadcast.abandon()
            for result in broadcast.results:
                self._rpc.time_out(result)
        for position, result in self._check(label, broadcast.results, in_time).items():
            dropped = self._sleep.weights_dropped
            logs[position].record(entries[position], key_of(result), result, dropped)
        return broadcast.results

    def _check(self, label: str, results: list[RpcResult], in_time: bool) -> dict[int, RpcResult]:
        """Raise if the call failed. Else return a result for each stage that has the method."""
        if (error := failure(label, results)) or not in_time:
            for each in results:
                if each.worker is not None and (each.values or each.error):
                    self._logs[each.replica.position].note_unlogged(label)
            late = f"{label} has run, but is not replayed: the time ran out on an earlier call"
            raise error or RpcError(late)
        if not (by_stage := {each.replica.position: each for each in results if each.values}):
            stages = dict.fromkeys(each.replica.spec.label for each in results)
            raise RpcError(f"there is no method {label} on {' or '.join(stages)}")
        return by_stage
