"""Calls on workers, and the operations that are made of them.

An operation is a generator that runs on the loop. Where it must wait it yields its deadline, and it
looks again after whatever next happens. So it reads from top to bottom, nothing interrupts it
between two waits, and a caller that gives up waiting leaves nothing half done.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import Any, TypeVar

from orchestrator.connectors.writers import INLINE
from orchestrator.errors import EngineDeadError, OmniError, RpcError
from orchestrator.runtime.replicas import Replica
from orchestrator.scheduler.core import Scheduler
from orchestrator.scheduler.dispatch import pin
from orchestrator.scheduler.state import Result, Worker
from orchestrator.wire import messages as m

T = TypeVar("T")
Operation = Generator[float, None, T]


@dataclass(frozen=True)
class Procedure:
    method: str
    arguments: Result  # Holds (args, kwargs).
    builtin: bool = False

    @classmethod
    def of(cls, method: str, *args: Any, builtin: bool = False) -> Procedure:
        payload, _ = INLINE.pack((args, {}), "args")
        return cls(method, Result(payload, payload.size), builtin)


@dataclass(eq=False)
class Outcome:
    """What one replica made of a call. With neither values nor an error, it has no such method."""

    replica: Replica
    worker: Worker | None = None  # Stays None if the replica is absent.
    pid: int | None = None
    values: Result | None = None
    error: str | None = None
    traceback: str = ""
    died: bool = False
    done: bool = False


class Calls:
    def __init__(self, scheduler: Scheduler) -> None:
        self.now = 0.0
        self.operations: dict[
            Operation[Any], Future[Any] | None
        ] = {}  # In the order of their turns.
        self._scheduler = scheduler
        self._numbers = count(1)
        self._awaited: dict[int, Outcome] = {}

    def advance(self, now: float) -> float:
        """Let each operation go as far as it can, and return the next deadline."""
        self.now, due, board = now, inf, self._scheduler.board
        while board.answers:
            self._take(*board.answers.pop())
        for operation, future in list(self.operations.items()):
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
        self,
        procedure: Procedure,
        replicas: Sequence[Replica],
        deadline: float = inf,
        phase: str = "serving",
    ) -> Operation[list[Outcome]]:
        """Call on each replica's worker, waiting for one that is starting."""
        outcomes = [Outcome(replica) for replica in replicas]

        def all_done() -> bool:
            return all([self._move(each, procedure, phase) for each in outcomes])  # noqa: C419

        yield from self.until(all_done, deadline)
        for outcome in outcomes:
            if not outcome.done and outcome.worker is None:
                outcome.error = "was still starting when the time ran out"
            elif not outcome.done and outcome.worker is not None:
                outcome.error = "did not answer in time; the call may still run"
                self._scheduler.call_overdue(outcome.worker, self.now)
        self._awaited = {k: each for k, each in self._awaited.items() if each not in outcomes}
        return outcomes

    def _move(self, outcome: Outcome, procedure: Procedure, phase: str) -> bool:
        replica, worker = outcome.replica, outcome.replica.worker
        if outcome.done:
            return True
        if outcome.worker is not None:
            if worker is not outcome.worker:
                outcome.died = outcome.done = True
                outcome.error = f"did not answer: it {replica.cause}"
        elif replica.gone:
            outcome.done = True
        elif replica.phase == phase and worker is not None:
            self._awaited[number := next(self._numbers)] = outcome
            outcome.worker, outcome.pid = worker, replica.pid
            worker.calls += 1
            payload, slots = procedure.arguments.value, pin(worker, procedure.arguments.leases)
            assert isinstance(payload, m.Payload)
            message = m.Procedure(number, procedure.method, payload, slots, procedure.builtin)
            self._scheduler.board.tell(worker, message)
        return outcome.done

    def _take(self, answer: m.Answer, values: Result | None) -> None:
        if (outcome := self._awaited.pop(answer.number, None)) is not None:
            outcome.done, outcome.values, outcome.traceback = True, values, answer.traceback
            outcome.error = answer.error and f"raised {answer.error}"


def failure(what: str, outcomes: Sequence[Outcome]) -> RpcError | None:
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
