"""Reads a worker's inbox on a thread, for a worker whose own thread runs an event loop."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from orchestrator.transport.channel import WorkerChannel
from orchestrator.transport.poller import Waker
from orchestrator.wire.messages import Report, Stop, ToWorker


class ThreadedInbox:
    """A `WorkerChannel` around another. Its `receive` can't also wait for a descriptor."""

    def __init__(self, channel: WorkerChannel) -> None:
        self._channel = channel
        self._frames = SimpleQueue[list[ToWorker] | Exception]()
        self._thread: threading.Thread | None = None
        self._waker = Waker()
        self._closing = False

    def start(self, notify: Callable[[], object]) -> None:
        """From here on, the thread calls `notify` whenever there is more to `receive`."""
        self._thread = threading.Thread(
            target=self._read, args=(notify,), name="omni-inbox", daemon=True
        )
        self._thread.start()

    def _read(self, notify: Callable[[], object]) -> None:
        try:
            while not self._closing:
                if messages := self._channel.receive(None, self._waker.fd):
                    self._frames.put(messages)
                    notify()
                if any(type(each) is Stop for each in messages):
                    return
        except Exception as error:
            self._frames.put(error)
            notify()

    def send(self, report: Report) -> None:
        self._channel.send(report)

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        try:
            frame = self._frames.get(timeout=timeout)
        except Empty:
            return []
        if isinstance(frame, Exception):
            raise frame
        return frame

    def receive_control(self) -> list[ToWorker]:
        return self._channel.receive_control()

    def close(self) -> None:
        """End the thread. The channel inside stays open."""
        self._closing = True
        self._waker.wake()
        if self._thread is not None:
            self._thread.join()
        self._waker.close()
