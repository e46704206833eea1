"""Drives a `StepStage`: requests join and leave between steps."""

from __future__ import annotations

from orchestrator.wire import messages as m
from orchestrator.worker.request import Request, StepEvent
from orchestrator.worker.runners.base import Driver
from orchestrator.worker.runners.tasks import Task
from orchestrator.worker.stage import StepStage


class StepDriver(Driver):
    stage: StepStage

    def work(self) -> None:
        self._active: dict[Request, Task] = {}
        self._waiting: set[Request] = set()  # Active, with an input that has not ended.
        progressed = True  # The last step had events, or told of progress.
        stirred = True  # That, or a message has come since.
        while True:
            while self.ready or self.chores.waiting:
                if self.chores.waiting:
                    self.chores.do_next()
                else:
                    self._turn(self.ready.popleft())
            if not self._can_step(stirred):
                fd = self.stage.wake_fd() if self._can_step(True) else None
                self.outbox.leave()
                self.receive(None, fd)
                stirred = progressed = True
                continue
            signs = self.outbox.signs
            progressed = self._step(restart_clock=progressed) or self.outbox.signs != signs
            self.outbox.flush_if_due()
            # Waiting on the stage's descriptor counts as time inside it, for `timeout_s`.
            fd = None if progressed or not self._can_step(False) else self.stage.wake_fd()
            stirred = self.receive(0 if fd is None else None, fd) or progressed

    def _can_step(self, stirred: bool) -> bool:
        """Whether any request can move. Unless stirred, one that awaits more input can't."""
        runnable = False
        for request, task in self._active.items():
            if not request.paused:
                runnable = runnable or stirred or request not in self._waiting
            elif not task.parked and task.sent - task.acked >= 2 * m.WINDOW:
                return False  # The stage ignores `paused`, so all wait for the slow reader.
        return runnable

    def _turn(self, task: Task) -> None:
        task.queued = False
        request = task.request
        if task.over:
            return
        try:
            if not task.started:
                if not self.start(task):
                    return
                task.started = False  # Until `add` returns, the stage has nothing to abort.
                self.stage.add(request)
                self.meter.computed(task.usage)
                task.started = True
                self._active[request] = task
                if task.fed is not None:
                    self._waiting.add(request)
            while task.fed and not request.paused:
                fed = task.fed.popleft()
                self.outbox.enter((task.attempt_id,))
                chunk = self.take(task, fed)
                if fed.last:
                    self._waiting.discard(request)
                    self.stage.end_input(request)
                else:
                    self.stage.feed(request, chunk)
                self.meter.computed(task.usage)
        except Exception as error:
            self.meter.computed(task.usage)
            self.fail(task, error)
        self.outbox.leave()

    def _step(self, restart_clock: bool) -> bool:
        """Take one step, and say whether it had any events."""
        tasks = [task for task in self._active.values() if not task.request.paused]
        self.outbox.enter(tuple(task.attempt_id for task in tasks), restart_clock)
        self.meter.begin()
        try:
            events = checked_events(self.stage.step())
        except Exception as error:
            self.meter.shared([task.usage for task in tasks])
            self.fail_together(list(self._active.values()), error)
            return True
        self.meter.shared([task.usage for task in tasks])
        if events:
            self.outbox.leave()
        for event in events:
            if (task := self._active.get(event.request)) is not None:
                self._apply(task, event)
        return bool(events)

    def _apply(self, task: Task, event: StepEvent) -> None:
        # After its own `done` or `fail` the stage has let go, and is not asked to abort.
        task.started = event.kind == "chunk"
        try:
            if event.kind == "chunk":
                self.emit(task, event.value)
            elif event.kind == "done":
                self.complete(task, event.value)
            elif isinstance(event.value, BaseException):
                self.fail(task, event.value)
            else:
                raise TypeError("request.fail takes an exception")
        except Exception as error:
            self.fail_together([task], error)

    def end(self, task: Task, message: m.Ending) -> None:
        self._active.pop(task.request, None)
        self._waiting.discard(task.request)
        super().end(task, message)


def checked_events(events: object) -> list[StepEvent]:
    if events is None:
        return []
    listed = list(events)  # type: ignore[call-overload]
    if not all(isinstance(event, StepEvent) for event in listed):
        raise TypeError("step must return a list of request.chunk, request.done and request.fail")
    return listed  # type: ignore[no-any-return]
