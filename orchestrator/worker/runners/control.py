"""The thread that reads the control channel while the stage computes. It only sets flags.

A `Recall` races with the computing thread, which may be starting the very task that it asks back.
To start a task without a lock, that thread writes `last_started` and then reads `pending`, while
this one writes `pending` and then reads `last_started`. At least one sees the other's write.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from orchestrator.transport.channel import WorkerChannel
from orchestrator.wire import messages as m
from orchestrator.worker.errors import WorkerStopped
from orchestrator.worker.runners.outbox import Outbox
from orchestrator.worker.runners.task import Task


class ControlListener:
    def __init__(self, channel: WorkerChannel, outbox: Outbox, tasks: dict[int, Task]) -> None:
        self.last_started = 0  # The highest attempt id that has started. Tasks start in order.
        self.pending = False  # If set, a task must go through `check` before it starts.
        self.on_stop: Callable[[], object] = lambda: None
        self.thread = threading.Thread(target=self._listen, name="omni-control", daemon=True)
        self._channel = channel
        self._outbox = outbox
        self._tasks = tasks
        self._lock = threading.Lock()
        self._withdrawn: set[int] = set()  # Attempts that must not start.
        self._stopping = False

    def check(self, task: Task) -> None:
        """Mark a starting task as cancelled if it has been withdrawn. Raises after a `Stop`."""
        with self._lock:
            if self._stopping:
                raise WorkerStopped
            task.request.cancelled |= task.attempt_id in self._withdrawn
            self._withdrawn = {each for each in self._withdrawn if each > task.attempt_id}
            self.pending = bool(self._withdrawn)

    def _listen(self) -> None:
        while not self._stopping:
            for message in self._channel.receive_control():
                with self._lock:
                    self.pending = True
                    self._handle(message)

    def _handle(self, message: m.ToWorker) -> None:
        if isinstance(message, m.Recall):
            for attempt_id in message.attempt_ids:
                if attempt_id > self.last_started:
                    self._withdrawn.add(attempt_id)
                    self._outbox.put(m.Cancelled(attempt_id))
            self._outbox.flush()
        elif isinstance(message, m.Cancel):
            if (task := self._tasks.get(message.attempt_id)) is not None:
                task.request.cancelled = True
            else:  # Its `Run` may still be unread.
                self._withdrawn.add(message.attempt_id)
        else:
            self._stopping = True
            for task in list(self._tasks.values()):
                task.request.cancelled = True
            self.on_stop()
