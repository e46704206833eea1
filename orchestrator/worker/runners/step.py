"""Runs a `StepStage`: continuous batching, in which requests join and leave between steps."""

from __future__ import annotations

from typing import Any

from orchestrator.wire import messages as m
from orchestrator.worker.request import StepEvent
from orchestrator.worker.runners.base import Runner
from orchestrator.worker.runners.task import Task
from orchestrator.worker.stage import StepStage


class StepRunner(Runner):
    """`ready` is emptied before each step, so by then the stage has been given all of `tasks`."""

    stage: StepStage

    def work(self) -> None:
        progressed = True  # The last step returned events, or reported progress.
        changed = True  # That, or a message has arrived since.
        while True:
            if self.rpcs.waiting:
                self.rpcs.run_next()
            elif self.ready:
                self._add_and_feed(self.ready.popleft())
            elif self._can_step(changed):
                reports = self.outbox.progress_reports
                progressed = self._step(progressed) or self.outbox.progress_reports != reports
                self.outbox.flush_if_due(self.meter.now)
                # Waiting on the stage's descriptor counts as time inside it, for `timeout_s`.
                fd = None if progressed or not self._can_step(False) else self.stage.wake_fd()
                changed = self.receive(0 if fd is None else None, fd) or progressed
            else:
                fd = self.stage.wake_fd() if self._can_step(True) else None
                self.outbox.leave()
                self.receive(None, fd)
                changed = progressed = True

    def _can_step(self, changed: bool) -> bool:
        """Whether any request can advance. One that awaits input can only after a change."""
        runnable = False
        for task in self.tasks.values():
            if not task.request.paused:
                runnable = runnable or changed or not task.awaits_input
            elif not task.parked and task.sent - task.acked >= 2 * m.WINDOW:
                return False  # The stage ignores `paused`, so all wait for the slow reader.
        return runnable

    def _add_and_feed(self, task: Task) -> None:
        task.queued = False
        request = task.request
        if task.ended:
            return
        try:
            if not task.started:
                if not self.start(task):
                    return
                task.started = False  # Until `add` returns, the stage has nothing to abort.
                self.stage.add(request)
                self.meter.computed(task.usage)
                task.started = True
            while task.parts and not request.paused:
                chunk = self.next_chunk(task)
                if task.awaits_input:
                    self.stage.feed(request, chunk)
                else:
                    self.stage.end_input(request)
                self.meter.computed(task.usage)
        except Exception as error:
            self.meter.computed(task.usage)
            self.fail(task, error)
        self.outbox.leave()

    def _step(self, restart_timeout: bool) -> bool:
        """Take one step, and say whether it had any events."""
        tasks = {task.request: task for task in self.tasks.values()}
        running = [task for task in tasks.values() if not task.request.paused]
        self.outbox.enter(tuple(task.attempt_id for task in running), restart_timeout)
        self.meter.restart()
        try:
            events = check_events(self.stage.step())
        except Exception as error:
            self.meter.computed_together(running)
            self.fail_together(list(tasks.values()), error)
            return True
        self.meter.computed_together(running)
        if events:
            self.outbox.leave()
        for event in events:
            if (task := tasks.get(event.request)) and not task.ended:  # type: ignore[call-overload]
                self._apply(task, event)
        return bool(events)

    def _apply(self, task: Task, event: StepEvent) -> None:
        # After its own `done` or `fail` the stage has forgotten the request, so it needs no abort.
        task.started = event.kind == "chunk"
        try:
            if event.kind == "chunk":
                self.results.emit(task, event.value)
            elif event.kind == "done":
                self.results.complete(task, event.value)
            elif isinstance(event.value, BaseException):
                self.fail(task, event.value)
            else:
                raise TypeError("request.fail takes an exception")
        except Exception as error:
            self.fail_together([task], error)


def check_events(returned: Any) -> list[StepEvent]:
    events = [] if returned is None else list(returned)
    if not all(isinstance(event, StepEvent) for event in events):
        raise TypeError("step must return a list of request.chunk, request.done and request.fail")
    return events
