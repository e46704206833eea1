"""Drives a stage that is a plain function, and has no hooks.

A function sees only its input. So while that and its result are small values, it needs no `Task`
and no `Request`, which would be most of a task's cost. Anything else gets a task after all.
"""

from __future__ import annotations

from collections import deque
from time import perf_counter
from types import GeneratorType
from typing import Any

from orchestrator.wire import codec
from orchestrator.wire.messages import CompactDone, CompactRun, Done, ToWorker, Usage
from orchestrator.wire.values import Audio, Output
from orchestrator.worker.loading import FunctionStage
from orchestrator.worker.runners.call import CallDriver

_NOT_PLAIN = frozenset({GeneratorType, Output, Audio})


class FunctionDriver(CallDriver):
    def __init__(self, stage: FunctionStage, *rest: Any) -> None:
        super().__init__(stage, *rest)
        self._function = stage._function
        self._briefs = deque[CompactRun]()  # They come after all that is `ready`.
        self._running: CompactRun | None = None

    def take_in(self, messages: list[Any]) -> None:
        if set(map(type, messages)) == {CompactRun}:
            self._briefs += messages
        else:
            self._give_tasks(messages)

    def _give_tasks(self, after: list[ToWorker]) -> None:
        messages = [*self._briefs, *after]
        self._briefs.clear()
        super().take_in(messages)

    def idle(self) -> None:
        if not self._briefs:
            self.receive()
            return
        self._run_briefs()
        self._running = None
        if self._briefs:
            self.outbox.flush_if_due()

    def inside(self) -> list[str]:
        run = self._running
        return [run.request_id] if run and self.outbox.inside else super().inside()

    def _run_briefs(self) -> None:
        """Until a frame is due, or something is out of the ordinary."""
        briefs, outbox, function = self._briefs, self.outbox, self._function
        decode, pack = codec.decode, self._connector.pack
        room, until = outbox.room()
        ended = perf_counter()
        for _ in range(min(len(briefs), max(room, 1))):
            with self._gate:
                if self._withdrawn or self._stopping:
                    self._give_tasks([])
                    return
                self._running = run = briefs.popleft()
                self._started = attempt_id = run.attempt_id
            began = read = ended
            outbox.enter((attempt_id,))
            try:
                given = decode(run.input or run.prompt, ())
                if type(given) is not str:
                    given = _input(run, given)
                read = perf_counter()
                value = function(given)
                made = perf_counter()
                if type(value) in _NOT_PLAIN:
                    self._go_on(run, given, value, Usage(made - read, read - began))
                    return
                outbox.inside = ()
                payload, _leases = pack(value, "output")
            except Exception as error:
                self.fail(self.admit(run, Usage(perf_counter() - read, read - began)), error)
                return
            ended = perf_counter()
            compute, transfer = made - read, read - began + ended - made
            if payload.buffers:
                outbox.put(Done(attempt_id, payload, Usage(compute, transfer)))
                return
            outbox.put(CompactDone(attempt_id, payload.header, compute, transfer))
            if ended > until:
                return

    def _go_on(self, run: CompactRun, given: Any, value: Any, usage: Usage) -> None:
        """The function has returned more than a plain value, so its request needs a task."""
        task = self.admit(run, usage)
        task.request.input, task.queued, task.started = given, False, True
        self._running = None
        self.meter.begin()
        try:
            if self.claim(task):  # It may have been cancelled while the function ran.
                self._returned(task, value)
        except Exception as error:
            self.meter.computed(task.usage)
            self.fail(task, error)
        self.outbox.leave()


def _input(run: CompactRun, decoded: Any) -> Any:
    if run.input is None:
        return decoded.get("prompt", decoded) if isinstance(decoded, dict) else decoded
    return decoded.value if type(decoded) is Output else decoded
