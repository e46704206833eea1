"""Drives a `Stage`: one call, one batch or one chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from types import GeneratorType
from typing import Any

from orchestrator.worker.loading import has_process
from orchestrator.worker.runners.base import Driver
from orchestrator.worker.runners.intake import WorkerRequest
from orchestrator.worker.runners.tasks import Task
from orchestrator.worker.stage import Stage


class CallDriver(Driver):
    def __init__(self, stage: Stage, *rest: Any) -> None:
        super().__init__(stage, *rest)
        batches = type(stage).process_batch is not Stage.process_batch
        self._batched = batches and (stage.max_batch_size > 1 or not has_process(stage))

    def work(self) -> None:
        ready, chores = self.ready, self.chores
        while True:
            while ready or chores.waiting:
                if chores.waiting:
                    chores.do_next()
                else:
                    self._turn(ready.popleft())
                self.outbox.flush_if_due()
            self.idle()

    def idle(self) -> None:
        self.receive()

    def _turn(self, task: Task) -> None:
        task.queued = False
        if task.over:
            return
        if not task.started and task.fed is None and self._batched:
            self._batch(self._collect(task))
            return
        if not task.started and not self.start(task):
            return
        try:
            if task.request.cancelled:
                self.drop(task)
            elif task.generator is not None:
                self._drain(task)
            elif task.fed is None:
                self._call(task, self.stage.process if self.takes_whole else self._as_one_chunk)
            elif task.fed:
                self._feed(task)
        except Exception as error:
            self.meter.computed(task.usage)
            self.fail(task, error)
        self.outbox.leave()
        if task.fed and task.generator is None:
            self.enqueue(task)
        elif task.over and task.request._leases:
            self._answer_before_letting_go()

    def _answer_before_letting_go(self) -> None:
        """Letting go of a view means looking through all its pages, and no answer need wait.

        Only once a call is over: the scheduler acts on each report, so a batch's answers must go
        together.
        """
        if not self.ready:
            self.outbox.flush()

    def _call(self, task: Task, method: Callable[[WorkerRequest], Any]) -> None:
        """Make the task's last call. `start` or `_feed` has announced it."""
        value = method(task.request)
        self.meter.computed(task.usage)
        self._returned(task, value)

    def _returned(self, task: Task, value: Any) -> None:
        self.outbox.leave()
        if type(value) is GeneratorType:
            task.generator, task.finishing = value, True
            self._drain(task)
        else:
            self.complete(task, value, stream=value is None and task.fed is not None)

    def _feed(self, task: Task) -> None:
        assert task.fed
        fed = task.fed.popleft()
        self.outbox.enter((task.attempt_id,))
        chunk = self.take(task, fed)
        if fed.last:
            self._call(task, self.stage.finish)
            return
        value = self.stage.process_chunk(task.request, chunk)
        self.meter.computed(task.usage)
        self.outbox.leave()
        if value is not None:
            task.generator = _chunks(value)
            self._drain(task)

    def _as_one_chunk(self, request: WorkerRequest) -> Any:
        """A whole input, for a stage that takes only chunks."""
        first = self.stage.process_chunk(request, request.input)
        if first is not None:
            chunks = _chunks(first)
            for chunk in chunks:
                return self._then_finish(request, chunk, chunks)
        last = self.stage.finish(request)
        return _chunks() if last is None else last

    def _then_finish(self, request: WorkerRequest, first: Any, rest: Iterator[Any]) -> Any:
        yield first
        yield from rest
        last = self.stage.finish(request)
        return (yield from last) if type(last) is GeneratorType else last

    def _drain(self, task: Task) -> None:
        """Run the task's generator to its end, unless it is cancelled or must be set aside.

        A slow reader makes the whole worker wait, so the stage still sees one request at a time.
        Only a caller that has stopped reading lets others pass.
        """
        request, outbox, attempt_ids = task.request, self.outbox, (task.attempt_id,)
        while task.generator is not None:
            if request.cancelled:
                self.drop(task)
            elif request.paused:
                if task.parked:
                    return
                self.receive()
            else:
                outbox.enter(attempt_ids)
                self.meter.begin()
                try:
                    chunk = next(task.generator)
                except StopIteration as stop:
                    self.meter.computed(task.usage)
                    outbox.leave()
                    task.generator = None
                    if task.finishing:
                        self.complete(task, stop.value, stream=True)
                    elif stop.value is not None:
                        self.emit(task, stop.value)
                    return
                self.meter.computed(task.usage)
                outbox.leave()
                self.emit(task, chunk)
                del chunk
                outbox.flush_if_due()

    def _collect(self, first: Task) -> list[Task]:
        """Take what is waiting, and wait for more only if the pipeline file asks for it."""
        tasks, ready = [first], self.ready
        deadline = monotonic() + self.load.batch_wait_s
        self.receive(0)
        while len(tasks) < self.stage.max_batch_size:
            if not ready:
                if (left := deadline - monotonic()) <= 0:
                    break
                self.receive(left)
            elif ready[0].over:
                ready.popleft()
            elif ready[0].started or ready[0].fed is not None or self.chores.waiting:
                break
            else:
                tasks.append(ready.popleft())
        return [task for task in tasks if not task.over and self.start(task)]

    def _batch(self, tasks: list[Task]) -> None:
        if not tasks:
            return
        self.outbox.enter(tuple(task.attempt_id for task in tasks))
        values: Sequence[Any] | None
        self.meter.begin()
        try:
            values = self.stage.process_batch([task.request for task in tasks])
            if not isinstance(values, list | tuple) or len(values) != len(tasks):
                raise TypeError(
                    f"process_batch must return a list of {len(tasks)}: one for each request"
                )
        except Exception as error:
            self.meter.shared([task.usage for task in tasks])
            if len(tasks) == 1 or not self.load.reruns:
                for task in tasks:
                    task.started = False  # As after a plain `process`, there is nothing to abort.
                self.fail_together(tasks, error)
                return
            values = None
        if values is None:
            self.probe([])
            for task in tasks:
                self._again(task)
            return
        self.meter.shared([task.usage for task in tasks])
        self.outbox.leave()
        # Failing takes an error's traceback away, and several requests may share the error.
        frames = {id(v): v.__traceback__ for v in values if isinstance(v, BaseException)}
        for task, value in zip(tasks, values, strict=True):
            if isinstance(value, BaseException):
                self.fail(task, value.with_traceback(frames[id(value)]))
                continue
            try:
                self.complete(task, value)
            except Exception as error:
                self.fail(task, error)
        frames.clear()  # They hold this very frame.
        if any(task.request._leases for task in tasks):
            self._answer_before_letting_go()

    def _again(self, task: Task) -> None:
        """Run one request of a failed batch alone, on a fresh input: the batch may have written."""
        if task.request.cancelled:
            self.drop(task)
            return
        old = task.request
        task.request = self.request_type(old._run, old._leases, self.intake)
        task.started = False
        if self.start(task):
            self._batch([task])


def _chunks(*values: Any) -> Iterator[Any]:
    """What `process_chunk` returned, as a generator."""
    if values and type(values[0]) is GeneratorType:
        return values[0]
    return (value for value in values)
