"""The channel of an inline stage, which runs on a thread of the orchestrator's process."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from orchestrator.transport.poller import Waker
from orchestrator.transport.sockets import wait_readable
from orchestrator.wire.messages import Report, ToWorker


class InprocChannel:
    """A `WorkerChannel` that the orchestrator fills with `deliver`. Nothing is serialized."""

    def __init__(self, on_report: Callable[[Report], object]) -> None:
        self._on_report = on_report
        self._inbox = deque[ToWorker]()
        self._control = SimpleQueue[list[ToWorker]]()
        self._waker = Waker()

    def deliver(self, inbox: list[ToWorker], control: list[ToWorker]) -> None:
        if control:
            self._control.put(control)
        if inbox:
            self._inbox.extend(inbox)
            self._waker.wake()

    def send(self, report: Report) -> None:
        self._on_report(report)

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        waker = self._waker
        if not self._inbox and timeout != 0 and waker.fd in wait_readable((waker.fd, fd), timeout):
            waker.drain()
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def receive_control(self) -> list[ToWorker]:
        return self._control.get()

    def close(self) -> None:
        self._waker.close()
