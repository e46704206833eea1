"""`EngineClient`: the one way in to a running pipeline, for any thread.

The engine's state belongs to one thread, its loop. The client puts requests and commands in the
loop's mailbox, and reads the frozen values that the loop publishes there or sends in reply. A
request's outputs do not come back through the client: the loop pushes them to the request's sink.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue
from typing import Any, TypeVar

from orchestrator.config.graph import ConnectorSpec
from orchestrator.connectors.writers import writer_for
from orchestrator.engine import commands
from orchestrator.engine.config import EngineConfig
from orchestrator.engine.loop import EngineLoop
from orchestrator.engine.mailbox import Mailbox
from orchestrator.engine.status import EngineStatus
from orchestrator.errors import EngineDeadError, InvalidRequest, OmniError
from orchestrator.metrics.monitor import Monitor
from orchestrator.scheduler.interface import Submission

T = TypeVar("T")

# The garbage collector may call `stop` on one of these threads, which must not wait for the loop.
_OWN_THREADS = {
    f"omni-{name}"
    for name in ("loop", "waiter", "relay", "inline", "watchdog", "sampler", "writer", "stores")
}
_process_id = os.getpid()  # Comparing this is cheaper than asking for it at every request.


def _after_fork() -> None:
    global _process_id
    _process_id = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class EngineClient(Mailbox):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__()
        self.config = config
        self.call_names = map(f"{os.urandom(4).hex()}-{{}}".format, count())  # For request ids.
        # Encodes a value on the caller's thread; a large one goes into shared memory.
        spec = ConnectorSpec(threshold=config.pipeline.shm_threshold_bytes)
        self.pack = writer_for(spec, lambda size: self.call(commands.lease_memory(size))).pack
        self._loop = EngineLoop(config, self)
        self._thread = threading.Thread(target=self._loop.run, name="omni-loop", daemon=True)
        self._monitor: Monitor | None = None
        self._pid = _process_id

    def start(self) -> None:
        """Return once every stage is ready; or, with `check_only`, imported."""
        try:
            self._thread.start()
            if (error := self._loop.started.get()) is not None:
                raise error
            if not self.config.check_only:
                self._monitor = Monitor(self.status, [stage.traits for stage in self.info.stages])
        except BaseException:
            self.stop()
            raise

    def close(self) -> None:
        """Read the workers' peak memory one last time, and `stop`."""
        try:
            if self._monitor is not None and not self._on_own_thread():
                self._monitor.sampler.refresh()
        finally:
            self.stop()

    def stop(self) -> None:
        """Abort what is in flight, or the start, and stop the workers."""
        if self._pid == _process_id:
            self.closing = True
            self.waker.wake()
            if self._thread.ident is not None and not self._on_own_thread():
                self._thread.join()
                if self._monitor is not None:
                    self._monitor.sampler.close()

    def _on_own_thread(self) -> bool:
        return threading.current_thread().name in _OWN_THREADS

    # Sending work to the loop.

    def submit(self, requests: list[Submission]) -> None:
        """Queue requests. This makes no system call if the loop is about to wake anyway."""
        self.queue.extend(requests)
        if not self.woken:
            self.woken = True  # If Ctrl-C comes right here, the caller's abort wakes the loop.
            self.waker.wake()
        if self.ended is not None or self._pid != _process_id:
            self.check_open()

    def post(self, command: commands.Command[Any]) -> bool:
        """Have the loop run a command, without waiting. False if the engine has ended."""
        return self._pid == _process_id and self.put(command)

    def call(self, command: commands.Command[T]) -> T | None:
        """Have the loop run a command, and wait for its result. None if the engine has ended.

        The loop can't wait for itself, so a finalizer that runs on its thread only posts.
        """
        reply = SimpleQueue[T | None]()  # Not a `Future`, whose lock Ctrl-C could leave held.
        replying = commands.Command(
            lambda engine: reply.put(command.run(engine)), cancel=lambda reason: reply.put(None)
        )
        waits = self.post(replying) and threading.current_thread() is not self._thread
        return reply.get() if waits else None

    def control(self, command: commands.ControlCommand[T]) -> Future[T]:
        """Start a control operation. It runs to its end, even if nobody waits for it."""
        future = Future[T]()
        future.set_running_or_notify_cancel()
        if not self.post(commands.start_operation(command, future)):
            self.check_open()
        return future

    def abort(self, request_id: str | Iterable[str]) -> None:
        many = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        ids: list[Any] = list(request_id) if many else [request_id]
        if not all(isinstance(each, str) for each in ids):
            raise InvalidRequest(f"abort takes a request's id or a list of ids, not {request_id!r}")
        self.call(commands.abort(ids))

    # Checks that cost no round trip.

    def check_open(self) -> None:
        if self._pid != _process_id:
            raise EngineDeadError("an engine can't be used after a fork: make one in this process")
        if self.ended is not None:
            raise EngineDeadError(self.ended)

    def check_awake(self) -> None:
        self.check_open()
        if self.sleeping:
            raise OmniError("the pipeline is asleep. Call wake_up() first.")

    # Snapshots, each of which takes a round trip to the loop.

    def status(self, with_totals: bool = False) -> EngineStatus:
        if threading.current_thread() is self._thread:  # In a finalizer, or a log handler.
            return self._loop.parts.status(with_totals)
        if (status := self.call(commands.status(with_totals))) is not None:
            return status
        if self._pid == _process_id:
            self.finished.wait()
        return self.last_status

    def metrics(self, read_memory_now: bool = False) -> dict[str, Any]:
        assert self._monitor is not None
        return self._monitor.report(read_memory_now)

    def check_health(self) -> None:
        stages = zip(self.info.pipeline.stages, self.status().scheduler.stages, strict=True)
        self.check_open()
        if lost := [f"{s.label}: {each.unavailable}" for s, each in stages if each.unavailable]:
            raise EngineDeadError("\n".join(lost))
