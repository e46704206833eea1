"""Runs an async stage: each request is an asyncio task, here called a *job*, on one event loop.

To the scheduler this is a stepped stage, whose fixed credit is `max_concurrency`. All of the
stage's code runs on the loop's thread, as does all of `Runner`. One more thread waits for the
inbox, since not every channel has a descriptor that a loop could watch.

A job runs in *slices*, from one `await` that suspends it to the next. A slice is to this runner
what a call is to the others: its time is the request's compute time, and if it blocks the loop, the
watchdog reports its request. Between slices the worker reports what `_background` gives, so the
scheduler's hang rule needs no case for async stages:

- A job that has been cancelled, until it ends. One that swallows its cancellation is thus unwanted
  work, for which the worker is replaced.
- With `timeout_s`, all requests, with a heartbeat that restarts the scheduler's clock. That clock
  runs out only if the loop is blocked. Each job has a clock of its own here, and when that runs
  out, the worker sends `TimedOut` and the scheduler cancels that request alone.
"""

from __future__ import annotations

import asyncio
import inspect
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import aclosing, closing
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from orchestrator.config.graph import StageTraits
from orchestrator.transport.channel import WorkerChannel
from orchestrator.transport.threaded import ThreadedInbox
from orchestrator.wire import messages as m
from orchestrator.wire.values import Drop
from orchestrator.worker import event_loop
from orchestrator.worker.runners.base import Runner
from orchestrator.worker.runners.hooks import Hooks
from orchestrator.worker.runners.outbox import LoopOutbox
from orchestrator.worker.runners.task import Task
from orchestrator.worker.stage import Stage

_CLEANUP_S = 0.5  # What cancelled jobs get when the worker stops. SIGTERM comes after a second.
# For the log. The tasks and threads that a job starts inherit it.
_request_id = ContextVar[str | None]("request_id", default=None)
_Body = Callable[[], Coroutine[Any, Any, None]]


@dataclass(eq=False)
class _Job:
    task: Task
    future: asyncio.Task[None] = field(init=False)
    woken: asyncio.Event = field(default_factory=asyncio.Event)  # By more input, or more credit.
    deadline: float = inf  # By `timeout_s`. There is none while it waits for input or a reader.
    streams: bool = False  # The stage has returned a generator.


class _Dropped(Exception):
    """Closes a generator that has yielded a `Drop`, which is the argument."""


class AsyncRunner(Runner):
    outbox_type = LoopOutbox
    outbox: LoopOutbox

    def __init__(
        self,
        stage: Stage,
        traits: StageTraits,
        load: m.Load,
        hooks: Hooks,
        channel: WorkerChannel,
        worker_id: int,
        *,
        inline: bool,
    ) -> None:
        self._inbox = ThreadedInbox(channel)
        super().__init__(stage, traits, load, hooks, self._inbox, worker_id)
        self._inline = inline
        self._jobs: dict[int, _Job] = {}  # By attempt id.
        self._cancelled: dict[int, _Job] = {}  # Those that have yet to end, oldest first.
        self._services: set[asyncio.Task[None]] = set()
        self._in_rpcs = False
        self._woken = asyncio.Event()
        self._fatal: BaseException | None = None  # Ends the worker, such as a `SystemExit`.
        self._stopping = False
        self.outbox.background = self._background
        self.results.on_end = lambda attempt_id: self.outbox.leave()
        self.rpcs.settle = self._settle
        self._context.on_progress = self._on_progress

    def work(self) -> None:
        with closing(self._inbox):
            try:
                event_loop.call(self._main, inline=self._inline)
            finally:
                event_loop.call(self._shut_down, inline=self._inline)

    async def _main(self) -> None:
        loop = asyncio.get_running_loop()
        self._inbox.start(lambda: loop.call_soon_threadsafe(self._woken.set))
        if self.load.timeout_s is not None:
            self._start_service(partial(self._keep_time, self.load.timeout_s))
        await self._in_slices(self._take_messages())

    async def _take_messages(self) -> None:
        while self._fatal is None:
            while self.receive(0):
                pass
            if self.rpcs.waiting and not self._in_rpcs:
                self._in_rpcs = True
                self._start_service(self._answer_rpcs)
            while self.ready and not self._in_rpcs:
                self._start_job(self.ready.popleft())
            await self._woken.wait()
            self._woken.clear()
        raise self._fatal

    async def _shut_down(self) -> None:
        self._stopping = True
        if futures := [*self._services, *(job.future for job in self._jobs.values())]:
            for future in futures:
                future.cancel()
            await asyncio.wait(futures, timeout=_CLEANUP_S)
        for task in list(self.tasks.values()):
            self._abort(task)
        await self.rpcs.close()

    def _start_job(self, task: Task) -> None:
        job = self._jobs[task.attempt_id] = _Job(task)
        job.future = asyncio.create_task(self._guard(partial(self._run, job), task))

    def _start_service(self, body: _Body) -> None:
        self._services.add(future := asyncio.create_task(self._guard(body)))
        future.add_done_callback(self._services.discard)

    async def _guard(self, body: _Body, task: Task | None = None) -> None:
        """Runs every asyncio task of ours. An exception that gets this far is fatal."""
        try:
            await self._in_slices(body(), task)
        except BaseException as error:
            self._fatal = error
            self._woken.set()

    @types.coroutine
    def _in_slices(
        self, coroutine: Coroutine[Any, Any, None], task: Task | None = None
    ) -> Generator[Any, Any, None]:
        """As `await coroutine`, but it keeps the books at each end of every slice."""
        resume: Callable[[Any], Any] = coroutine.send
        value = None
        while True:
            self.outbox.end_idle()
            if task is not None:
                self.outbox.enter((task.attempt_id,))
                self.meter.restart()
            try:
                awaited = resume(value)
                if task is not None:
                    self.meter.computed(task.usage)
            except StopIteration:
                return
            finally:
                value = None  # An exception would be in a cycle with this frame.
                self.outbox.rest()
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error

    def _background(self) -> m.Running:
        """What the worker says that it is running, between slices."""
        if self.rpcs.running is not None:
            return self.rpcs.running
        if self._cancelled:
            return (next(iter(self._cancelled)),)
        return () if self.load.timeout_s is None else tuple(self.tasks)

    def _running_request_ids(self) -> list[str]:
        return [] if (request_id := _request_id.get()) is None else [request_id]

    # One request.

    async def _run(self, job: _Job) -> None:
        task = job.task
        _request_id.set(task.request.id)
        try:
            try:
                if task.ended or not self.start(task):
                    return
                task.usage.detail = detail = task.usage.detail or m.UsageDetail()
                detail.calls, detail.batched = 1, len(self.tasks)
                value, stream = await self._produce(job)
            finally:
                del self._jobs[task.attempt_id]
                self._cancelled.pop(task.attempt_id, None)
                self.meter.computed(task.usage)
                self.outbox.leave()
            if not self._stopping:
                self.results.complete(task, value, stream)
        except (Exception, asyncio.CancelledError) as error:
            if self._stopping:
                pass  # Not answered: to the scheduler, it dies with its worker.
            elif task.request.cancelled:
                self.drop(task)
            elif isinstance(error, _Dropped):
                self.results.emit(task, *error.args)
            elif job.streams:
                self.fail_together([task], error)
            else:
                self.fail(task, error)

    async def _produce(self, job: _Job) -> tuple[Any, bool]:
        """Run the stage. Returns the rest of its output, and whether that ends a stream."""
        task, request = job.task, job.task.request
        if request.session is not None:  # A session's requests must not overlap.
            others = self._cancelled.values()
            if before := [o.future for o in others if o.task.request.session is request.session]:
                await asyncio.wait(before)
        if task.parts is None:
            job.deadline = monotonic() + (self.load.timeout_s or inf)
            return await self._result_of(job, self.stage.process(request))
        while True:
            await self._wait_until(job, lambda: task.parts)
            chunk = self.next_chunk(task)
            if not task.awaits_input:
                value, stream = await self._result_of(job, self.stage.finish(request))
                return value, stream or value is None
            value, _ = await self._result_of(job, self.stage.process_chunk(request, chunk))
            if value is not None:
                await self._emit(job, value)
            del chunk, value  # They may be views of shared memory.

    async def _result_of(self, job: _Job, returned: Any) -> tuple[Any, bool]:
        """Await a coroutine, or send all the chunks of a generator."""
        if inspect.iscoroutine(returned):
            returned = await returned
        if not inspect.isasyncgen(returned):
            return returned, False
        job.streams = True
        async with aclosing(returned):
            async for chunk in returned:
                await self._emit(job, chunk)
                del chunk
        return None, True

    async def _emit(self, job: _Job, chunk: Any) -> None:
        task = job.task
        if task.request.cancelled:
            raise asyncio.CancelledError
        if type(chunk) is Drop:
            raise _Dropped(chunk)
        self.meter.computed(task.usage)
        self.outbox.leave()
        self.results.emit(task, chunk)
        await self._wait_until(job, lambda: not task.request.paused)

    async def _wait_until(self, job: _Job, condition: Callable[[], object]) -> None:
        """Wait for input or for a reader, off the clock of `timeout_s`, and then restart that."""
        job.deadline = inf
        await asyncio.sleep(0)  # Or a generator that never awaits would starve the other jobs.
        while not condition():
            if job.task.request.cancelled:  # The stage has swallowed its cancellation.
                raise asyncio.CancelledError
            job.woken.clear()
            await job.woken.wait()
        if self.load.timeout_s is not None:
            job.deadline = monotonic() + self.load.timeout_s
            self.outbox.heartbeat()

    def enqueue(self, task: Task) -> None:
        if (job := self._jobs.get(task.attempt_id)) is not None:
            job.woken.set()

    def drop(self, task: Task) -> None:
        """A job that is in the stage's code is cancelled, and calls this again when it ends."""
        if (job := self._jobs.get(task.attempt_id)) is None or not task.started:
            super().drop(task)
        elif task.attempt_id not in self._cancelled:  # Over TCP, a `Cancel` comes twice.
            task.request.cancelled, job.deadline = True, inf
            self._cancelled[task.attempt_id] = job
            job.future.cancel()

    # `timeout_s`.

    async def _keep_time(self, timeout_s: float) -> None:
        """A new deadline is a whole `timeout_s` away, so it never needs to wake this sooner."""
        while True:
            due = self._expire(now := monotonic())
            if self.tasks and not self._cancelled and self.rpcs.running is None:
                self.outbox.heartbeat()
            await asyncio.sleep(min(due - now, timeout_s / 4))

    def _expire(self, now: float) -> float:
        """Report the jobs whose deadlines have passed, and return the next deadline."""
        for attempt_id, job in self._jobs.items():
            if job.deadline <= now:
                job.deadline = inf
                self.outbox.put(m.TimedOut(attempt_id))
        return min((job.deadline for job in self._jobs.values()), default=inf)

    def _on_progress(self, message: m.Progress) -> None:
        """May run on any thread."""
        job, timeout_s = self._jobs.get(message.attempt_id), self.load.timeout_s
        if job is not None and timeout_s is not None and job.deadline < inf:
            job.deadline = monotonic() + timeout_s
        self.outbox.progress(message)

    # Called methods and session hooks.

    async def _answer_rpcs(self) -> None:
        """No request starts meanwhile, but those that have started go on."""
        while self.rpcs.waiting:
            if self._cancelled:  # Their cleanup may use a session that is about to be closed.
                await asyncio.wait([job.future for job in self._cancelled.values()])
            await self.rpcs.answer_next()
        self._in_rpcs = False
        self._woken.set()

    async def _settle(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        try:
            return await coroutine
        except asyncio.CancelledError as error:
            if self._stopping:
                raise
            raise RuntimeError("it was cancelled") from error
