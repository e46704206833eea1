"""A worker's end of its three channels. Processes use `ipc_link.py` or `tcp_link.py`."""

from __future__ import annotations

import select
import socket
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Protocol

from orchestrator.wire.messages import Report, ToWorker


class Link(Protocol):
    def send(self, report: Report) -> None: ...

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        """All that is in the inbox. Waits for some, or until `timeout` ends or `fd` is readable."""

    def receive_control(self) -> list[ToWorker]: ...


class ThreadLink:
    """For an inline stage: the same messages, handed between threads as they are."""

    def __init__(self, send: Callable[[Report], object]) -> None:
        self._send = send
        self._inbox = deque[ToWorker]()
        self._control = SimpleQueue[list[ToWorker]]()
        self._bell, self._rope = socket.socketpair()
        self._bell.setblocking(False)
        self._rope.setblocking(False)

    def deliver(self, messages: list[ToWorker], control: bool) -> None:
        if control:
            self._control.put(messages)
            return
        self._inbox.extend(messages)
        with suppress(OSError):  # Already ringing, or the worker has ended.
            self._rope.send(b"!")

    def send(self, report: Report) -> None:
        self._send(report)

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        if not self._inbox and timeout != 0:
            wait_readable([each for each in (self._bell.fileno(), fd) if each is not None], timeout)
            with suppress(BlockingIOError):
                self._bell.recv(4096)
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def receive_control(self) -> list[ToWorker]:
        return self._control.get()

    def close(self) -> None:
        self._bell.close()
        self._rope.close()


def wait_readable(fds: list[int], timeout: float | None) -> list[int]:
    """Until any is readable. Returns those that are."""
    if sys.platform == "win32":
        return select.select(fds, [], [], timeout)[0]
    poller = select.poll()  # Unlike `select`, it takes a descriptor of any number.
    for each in fds:
        poller.register(each, select.POLLIN)
    return [each for each, _ in poller.poll(timeout and timeout * 1000)]
