"""Carries out a `CallMethod` on one rank's stage. Every rank uses this, rank 0 too."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from types import GeneratorType
from typing import Any

from orchestrator.wire.values import Output
from orchestrator.worker import resources
from orchestrator.worker.errors import ErrorInfo, describe_error
from orchestrator.worker.group.protocol import CallMethod, RankReply
from orchestrator.worker.request import StepEvent
from orchestrator.worker.runners.step import check_events
from orchestrator.worker.runners.task import InputPart, WorkerRequest

_MAY_YIELD = ("process", "process_chunk", "finish")


class RankRequest(WorkerRequest):
    """`cancelled` does not change during a call, or one rank would leave a loop before another."""

    _cancelled_in_call: bool | None = None
    _cancelled = False
    _unsent_part: InputPart | None = None  # Read on rank 0, and due to go with the next call.

    @property
    def cancelled(self) -> bool:
        return self._cancelled if self._cancelled_in_call is None else self._cancelled_in_call

    @cancelled.setter
    def cancelled(self, value: bool) -> None:
        self._cancelled = value

    @property
    def cancelling(self) -> bool:
        return self._cancelled

    def _read_part(self, part: InputPart) -> Output:
        source = super()._read_part(part)
        self._unsent_part = part
        return source


class RankExecutor:
    def __init__(self, stage: Any) -> None:
        self.requests: dict[int, RankRequest] = {}  # By attempt id.
        self.sessions: dict[int, dict[str, Any]] = {}
        self._stage = stage
        self._generators: dict[int, Generator[Any, None, Any]] = {}
        self._stepping: set[int] = set()  # Attempts that a `StepStage` has added and not ended.

    def execute(self, call: CallMethod, *chunk: Any) -> tuple[Any, RankReply]:
        """The call's result, and the reply that tells rank 0 how it went."""
        for attempt_id, request in self.requests.items():
            request.paused = attempt_id in call.paused
            request._cancelled_in_call = attempt_id in call.cancelled
            if request._cancelled_in_call:
                request.cancelled = True
        try:
            return self._execute(call, chunk)
        finally:
            for request in self.requests.values():
                request._cancelled_in_call = None

    def forget(self, attempt_id: int) -> None:
        request = self.requests.pop(attempt_id, None)
        self._generators.pop(attempt_id, None)
        if attempt_id in self._stepping:  # Only rank 0's step ended it.
            self._stepping.remove(attempt_id)
            with suppress(Exception):  # This rank's stage may have dropped it without an event.
                self._stage.abort(request)

    def _execute(self, call: CallMethod, chunk: tuple[Any, ...]) -> tuple[Any, RankReply]:
        stage, method = self._stage, call.method
        requests = [self.requests[attempt_id] for attempt_id in call.attempt_ids]
        if method == "next":
            try:
                return next(self._generators[call.attempt_ids[0]]), RankReply(outcome="yielded")
            except StopIteration as stop:
                return stop.value, RankReply(outcome="stopped yielding")
        if method == "step":
            events = check_events(stage.step())
            return events, RankReply(ended=self._ended_by(events))
        if method == "process_batch":
            values = stage.process_batch(requests)
            return values, RankReply(ended=_failed_in(values, call.attempt_ids))
        if method == "abort":
            self._stepping.discard(call.attempt_ids[0])
            if (generator := self._generators.pop(call.attempt_ids[0], None)) is not None:
                generator.close()
            stage.abort(requests[0])
        elif method == "synchronize":
            resources.probe()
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
                return None, RankReply(outcome="began to yield")
            return value, RankReply()
        return None, RankReply()

    def _ended_by(self, events: list[StepEvent]) -> dict[int, ErrorInfo | None]:
        ended = {
            request._run.attempt_id: describe_error(event.value) if event.kind == "fail" else None
            for event in events
            if event.kind != "chunk" and isinstance(request := event.request, RankRequest)
        }
        self._stepping -= ended.keys()
        return ended


def call_later(seconds: float, act: Callable[..., object], *args: Any) -> threading.Timer:
    timer = threading.Timer(seconds, act, args)
    timer.daemon = True
    timer.start()
    return timer


def _failed_in(values: Any, attempt_ids: tuple[int, ...]) -> dict[int, ErrorInfo | None]:
    pairs = zip(attempt_ids, values if isinstance(values, list | tuple) else (), strict=False)
    return {
        attempt_id: describe_error(value)
        for attempt_id, value in pairs
        if isinstance(value, BaseException)
    }
