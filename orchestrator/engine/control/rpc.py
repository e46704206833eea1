"""Calls on workers, and the operations that are made of them.

An operation is a generator that runs on the loop. Where it must wait it yields its deadline, and it
looks again after whatever next happens. So it reads from top to bottom, nothing interrupts it
between two waits, and a caller that gives up waiting leaves nothing half done.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count, islice
from math import inf
from typing import Any, TypeVar

from orchestrator.connectors.writers import INLINE
from orchestrator.engine.workers.replicas import Replica
from orchestrator.errors import EngineDeadError, OmniError, RpcError
from orchestrator.scheduler.interface import (
    EncodedValue,
    RpcState,
    WorkerView,
)
from orchestrator.scheduler.scheduler import Scheduler
from orchestrator.wire import messages as m

T = TypeVar("T")
Operation = Generator[float, None, T]

# To advance every operation on every turn of the loop would take time quadratic in their number.
# So only the oldest are, and all are swept at an interval that grows with their number.
_ADVANCED_EACH_TURN = 32
_SWEEP_S_EACH = 0.0005


@dataclass(frozen=True)
class RpcCall:
    method: str
    arguments: EncodedValue  # Holds (args, kwargs).
    builtin: bool = False

    @classmethod
    def of(cls, method: str, *args: Any, builtin: bool = False) -> RpcCall:
        payload, _ = INLINE.pack((args, {}), "args")
        return cls(method, EncodedValue(payload, payload.size), builtin)


@dataclass(eq=False)
class RpcResult:
    """What one replica made of a call. With neither values nor an error, it has no such method."""

    replica: Replica
    worker: WorkerView | None = None  # Stays None if the replica is absent.
    pid: int | None = None
    values: EncodedValue | None = None
    error: str | None = None
    traceback: str = ""
    died: bool = False
    done: bool = False
    number: int = 0  # Of the call, on that worker.
    replayed: bool = False  # These two are as in the worker's `Answer`.
    parts: list[str] | None = None

    @property
    def hung(self) -> bool:
        """Whether its worker was replaced for staying too long in this very call."""
        if self.worker is None or not self.worker.stuck:
            return False
        return isinstance(hook := self.worker.running, m.RunningHook) and hook.call == self.number

    @property
    def never_ran(self) -> bool:
        """Whether it waited behind other work, for which its worker was replaced."""
        return self.died and self.worker is not None and bool(self.worker.stuck) and not self.hung


class Calls:
    def __init__(self, scheduler: Scheduler) -> None:
        self.now = 0.0
        self.operations: dict[
            Operation[Any], Future[Any] | None
        ] = {}  # In the order of their turns.
        self._scheduler = scheduler
        self._next_sweep = 0.0
        self._numbers = count(1)
        self._awaited: dict[int, RpcResult] = {}

    def advance(self, now: float) -> float:
        """Let each operation go as far as it can, and return the next deadline."""
        self.now, due = now, inf
        most = _ADVANCED_EACH_TURN
        if len(self.operations) > most:
            if now >= self._next_sweep:
                most = len(self.operations)
                self._next_sweep = now + most * _SWEEP_S_EACH
            due = self._next_sweep
        for operation, future in list(islice(self.operations.items(), most)):
            try:
                due = min(due, next(operation))
                continue
            except StopIteration as stop:
                if future is not None:
                    future.set_result(stop.value)
            except Exception as error:
                if future is None:
                    raise
                expected = isinstance(error, OmniError)  # Its frames would hold shared memory.
                future.set_exception(error.with_traceback(None) if expected else error)
            del self.operations[operation]
            due = now  # Those before it may have been waiting for its end.
        return due

    def abandon(self, reason: str) -> None:
        for future in filter(None, self.operations.values()):
            future.set_exception(EngineDeadError(reason))
        self.operations.clear()
        self._awaited.clear()

    def until(self, condition: Callable[[], object], deadline: float = inf) -> Operation[bool]:
        while not condition():
            if deadline <= self.now:
                return False
            yield deadline
        return True

    def ask(
        self, procedure: RpcCall, replicas: Sequence[Replica], phase: str = "serving"
    ) -> Operation[list[RpcResult]]:
        """Call a control hook on each replica's worker, waiting for one that is starting."""
        outcomes = [RpcResult(replica) for replica in replicas]
        yield from self.until(lambda: self.send(outcomes, procedure, "control", phase))
        return outcomes

    def send(
        self,
        outcomes: Iterable[RpcResult],
        procedure: RpcCall,
        state: RpcState,
        phase: str = "serving",
    ) -> bool:
        """Send the call to those workers that are ready for it. True once all have an outcome."""
        return all([self._move(each, procedure, state, phase) for each in outcomes])  # noqa: C419

    def time_out(self, outcome: RpcResult) -> None:
        if not outcome.done and outcome.worker is None:
            outcome.error = "was still starting when the time ran out"
        elif not outcome.done:
            outcome.error = "did not answer in time; the call may still run"
            del self._awaited[outcome.number]

    def _move(self, outcome: RpcResult, procedure: RpcCall, state: RpcState, phase: str) -> bool:
        replica, worker = outcome.replica, outcome.replica.worker
        if outcome.done:
            return True
        if outcome.worker is not None:
            if worker is not outcome.worker:
                del self._awaited[outcome.number]
                outcome.died = outcome.done = True
                outcome.error = f"did not answer: it {replica.cause}"
        elif replica.gone:
            outcome.done = True
        elif replica.phase == phase and worker is not None:
            self._awaited[number := next(self._numbers)] = outcome
            outcome.worker, outcome.pid, outcome.number = worker, replica.pid, number
            payload, leases = procedure.arguments.value, procedure.arguments.leases
            assert isinstance(payload, m.Payload)
            message = m.RpcRequest(number, procedure.method, payload, (), procedure.builtin)
            self._scheduler.send_rpc(worker.worker_id, message, leases, state)
        return outcome.done

    def on_reply(self, answer: m.RpcReply, values: EncodedValue | None) -> None:
        if (outcome := self._awaited.pop(answer.number, None)) is not None:
            outcome.done, outcome.values, outcome.traceback = True, values, answer.traceback
            outcome.error = answer.error and f"raised {answer.error}"
            outcome.replayed, outcome.parts = answer.replayed, answer.parts


class Broadcast:
    """One call on every worker of some stages, those that start while it is under way included.

    A new worker is sent the call as soon as it serves, without waiting for the others' answers.
    Operations advance oldest first, so it gets all the calls that are under way in their order.
    """

    def __init__(
        self,
        calls: Calls,
        procedure: RpcCall,
        state: RpcState,
        is_lasting: Callable[[RpcResult], bool],
        retries: int,
    ) -> None:
        """`is_lasting` says whether a worker's successor must get a call that it has answered.

        `retries` is how often each replica is asked again after dying in the call.
        """
        self._calls = calls
        self._procedure = procedure
        self._state = state
        self._is_lasting = is_lasting
        self._retries = retries
        self._deaths = Counter[Replica]()
        self._latest: dict[Replica, RpcResult] = {}

    @property
    def outcomes(self) -> list[RpcResult]:
        return list(self._latest.values())

    def advance(self, replicas: list[Replica]) -> bool:
        """Send the call to those that lack it. True once every one has an outcome."""
        self._calls.send(self.outcomes, self._procedure, self._state)
        failed = any(each.error and not self._may_retry(each) for each in self.outcomes)
        for replica in () if failed else filter(self._lacks, replicas):
            if (outcome := self._latest.get(replica)) and outcome.died and not outcome.never_ran:
                self._deaths[replica] += 1
            self._latest[replica] = RpcResult(replica)
        return self._calls.send(self.outcomes, self._procedure, self._state)

    def abandon(self) -> None:
        """Nobody waits for the answers, so a worker that stays in the call may be replaced."""
        for outcome in self._latest.values():
            if outcome.worker is not None and not outcome.done:
                self._calls._scheduler.abandon_rpc(outcome.worker.worker_id, outcome.number)

    def _may_retry(self, outcome: RpcResult) -> bool:
        crashed = outcome.died and not outcome.hung
        may = outcome.never_ran or (crashed and self._deaths[outcome.replica] < self._retries)
        return may and not outcome.replica.gone

    def _lacks(self, replica: Replica) -> bool:
        if (outcome := self._latest.get(replica)) is None:
            return True
        if not outcome.done or outcome.worker is replica.worker or replica.gone:
            return False
        return outcome.died or outcome.worker is None or self._is_lasting(outcome)


def failure(what: str, outcomes: Sequence[RpcResult]) -> RpcError | None:
    """One error that names each worker on which the call failed."""
    if not (failed := [each for each in outcomes if each.error is not None]):
        return None
    asked = sum(each.worker is not None or each.error is not None for each in outcomes)
    lines = [f"{what} failed on {len(failed)} of {asked} workers:"]
    for each in failed:
        pid = f" (pid {each.pid})" if each.pid else ""
        lines.append(f"  {each.replica.label}{pid} {each.error}")
    error = RpcError("\n".join(lines))
    error.traceback = next((each.traceback for each in failed if each.traceback), "")
    return error
