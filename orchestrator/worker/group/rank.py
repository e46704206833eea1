"""Makes a call into the stage's code. Every rank does so by this same code, rank 0 too."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from types import GeneratorType
from typing import Any

from orchestrator.worker import accelerator
from orchestrator.worker.blame import Fault, fault
from orchestrator.worker.group.talk import Call, Reply
from orchestrator.worker.request import StepEvent
from orchestrator.worker.runners.intake import WorkerRequest
from orchestrator.worker.runners.step import checked_events

_MAY_YIELD = ("process", "process_chunk", "finish")


class RankRequest(WorkerRequest):
    """Its `cancelled` stands still within a call, or one rank would leave a loop before another."""

    _agreed: bool | None = None
    _cancelled = False

    @property
    def cancelled(self) -> bool:
        return self._cancelled if self._agreed is None else self._agreed

    @cancelled.setter
    def cancelled(self, value: bool) -> None:
        self._cancelled = value

    @property
    def cancelling(self) -> bool:
        return self._cancelled


class Rank:
    def __init__(self, stage: Any) -> None:
        self.requests: dict[int, RankRequest] = {}  # By attempt.
        self.sessions: dict[int, dict[str, Any]] = {}
        self._stage = stage
        self._generators: dict[int, Generator[Any, None, Any]] = {}
        self._stepping: set[int] = set()  # Added, and not yet let go of.

    def perform(self, call: Call, *chunk: Any) -> tuple[Any, Reply]:
        """What the call gave, and what rank 0 needs to know of that."""
        for attempt_id, request in self.requests.items():
            request._agreed, request.paused = (
                attempt_id in call.cancelled,
                attempt_id in call.paused,
            )
            if request._agreed:
                request.cancelled = True
        try:
            return self._perform(call, chunk)
        finally:
            for request in self.requests.values():
                request._agreed = None

    def forget(self, attempt_id: int) -> None:
        request = self.requests.pop(attempt_id, None)
        self._generators.pop(attempt_id, None)
        if attempt_id in self._stepping:  # Only rank 0's step ended it.
            self._stepping.remove(attempt_id)
            with suppress(Exception):  # This rank's may have let go too, without an event.
                self._stage.abort(request)

    def _perform(self, call: Call, chunk: tuple[Any, ...]) -> tuple[Any, Reply]:
        stage, method = self._stage, call.method
        requests = [self.requests[attempt_id] for attempt_id in call.attempt_ids]
        if method == "next":
            return self._advance(call.attempt_ids[0])
        if method == "step":
            events = checked_events(stage.step())
            return events, Reply(ended=self._ended_by(events))
        if method == "process_batch":
            values = stage.process_batch(requests)
            return values, Reply(ended=_failed_in(values, call.attempt_ids))
        if method == "abort":
            self._abort(call.attempt_ids[0])
        elif method == "settle":
            accelerator.probe()
        elif method == "open_session":
            stage.open_session(self.sessions.setdefault(call.session, {}))
        elif method == "close_session":
            stage.close_session(self.sessions.pop(call.session))
        else:
            value = getattr(stage, method)(*requests, *chunk)
            if method == "add":
                self._stepping.add(call.attempt_ids[0])
            elif type(value) is GeneratorType and method in _MAY_YIELD:
                self._generators[call.attempt_ids[0]] = value
                return None, Reply(shape="began to yield")
            return value, Reply()
        return None, Reply()

    def _advance(self, attempt_id: int) -> tuple[Any, Reply]:
        try:
            return next(self._generators[attempt_id]), Reply(shape="yielded")
        except StopIteration as stop:
            return stop.value, Reply(shape="stopped yielding")

    def _abort(self, attempt_id: int) -> None:
        self._stepping.discard(attempt_id)
        if (generator := self._generators.pop(attempt_id, None)) is not None:
            generator.close()
        self._stage.abort(self.requests[attempt_id])

    def _ended_by(self, events: list[StepEvent]) -> dict[int, Fault | None]:
        ended = {
            request._run.attempt_id: fault(event.value) if event.kind == "fail" else None
            for event in events
            if event.kind != "chunk" and isinstance(request := event.request, RankRequest)
        }
        self._stepping -= ended.keys()
        return ended


def later(seconds: float, act: Callable[..., object], *args: Any) -> threading.Timer:
    timer = threading.Timer(seconds, act, args)
    timer.daemon = True
    timer.start()
    return timer


def _failed_in(values: Any, attempt_ids: tuple[int, ...]) -> dict[int, Fault | None]:
    pairs = zip(attempt_ids, values if isinstance(values, list | tuple) else (), strict=False)
    return {
        attempt_id: fault(value) for attempt_id, value in pairs if isinstance(value, BaseException)
    }
