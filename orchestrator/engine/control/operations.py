"""Runs control operations, such as a sleep or a reload, on the engine's loop without blocking it.

An operation is a generator, used as a coroutine. Where it must wait, it yields its deadline, often
by `yield from runner.until(condition)`. Nothing wakes a particular operation: the runner resumes
them on every turn of the loop, oldest first, and each checks its own condition again. So an
operation reads from top to bottom, nothing else runs between two of its waits, and it always runs
to its end, even if its caller has stopped waiting for the future.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from itertools import islice
from math import inf
from typing import Any, TypeVar

from orchestrator.errors import EngineDeadError, OmniError

T = TypeVar("T")
Operation = Generator[float, None, T]

# Resuming every operation on every turn would take time quadratic in their number. So each turn
# resumes only the oldest, and a sweep resumes them all at an interval that grows with their number.
_RESUMED_EACH_TURN = 32
_SWEEP_S_PER_OPERATION = 0.0005


class OperationRunner:
    def __init__(self) -> None:
        self.now = 0.0  # The time of the loop's current turn.
        self.pending: dict[Operation[Any], Future[Any] | None] = {}  # Oldest first.
        self._next_sweep = 0.0
        self._turns = deque[Operation[Any]]()

    def start(self, operation: Operation[T], future: Future[T] | None = None) -> None:
        """`future` gets the result. Without one, an exception stops the engine."""
        self.pending[operation] = future

    def advance(self, now: float) -> float:
        """Run the operations until each has to wait, and return the earliest deadline."""
        self.now, due, count = now, inf, _RESUMED_EACH_TURN
        if len(self.pending) > count:
            if now >= self._next_sweep:
                count = len(self.pending)
                self._next_sweep = now + count * _SWEEP_S_PER_OPERATION
            due = self._next_sweep
        for operation, future in list(islice(self.pending.items(), count)):
            try:
                due = min(due, next(operation))
                continue
            except StopIteration as stop:
                if future is not None:
                    future.set_result(stop.value)
            except Exception as error:
                if future is None:
                    raise
                # The frames of a traceback would keep shared memory leased.
                expected = isinstance(error, OmniError)
                future.set_exception(error.with_traceback(None) if expected else error)
            del self.pending[operation]
            due = now  # An older operation may have been waiting for this one to end.
        return due

    def fail_all(self, reason: str) -> None:
        for future in filter(None, self.pending.values()):
            future.set_exception(EngineDeadError(reason))
        self.pending.clear()

    def until(self, condition: Callable[[], object], deadline: float = inf) -> Operation[bool]:
        """Wait for a condition. False if the deadline passed first."""
        while not condition():
            if deadline <= self.now:
                return False
            yield deadline
        return True

    def in_turn(self, operation: Operation[T], deadline: float = inf) -> Operation[T]:
        """Run an operation under a first-come, first-served lock that all such operations share."""
        self._turns.append(operation)
        try:
            if not (yield from self.until(lambda: self._turns[0] is operation, deadline)):
                raise OmniError("the time ran out while an earlier operation was at work")
            return (yield from operation)
        finally:
            self._turns.remove(operation)
