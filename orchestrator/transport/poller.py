"""What the loop waits on: its bell, the local workers' report queues, and the TCP port.

`zmq_poll` asks every socket for its state on every call, which would make a request's cost grow
with the number of workers. So the local queues' descriptors are in an epoll set instead. Such a
descriptor signals only a change, so a queue must be read until it is empty, or be remembered.
"""

from __future__ import annotations

import select
import socket
from collections.abc import Callable
from math import ceil, inf
from time import monotonic, sleep
from typing import Any

import zmq

from orchestrator.connectors.pool import portable
from orchestrator.engine.busy_polling import busy_poll
from orchestrator.wire.messages import Report

_LONGEST_WAIT_S = 3600.0
_ON_TIME_S = 0.002  # Waits are rounded up to a millisecond.
_LONGEST_CATCH_UP_S = 0.2

Reader = Callable[[], bool | None]  # Returns true if it has left something unread.


class Bell:
    """Ends a wait, from any thread or from a signal's handler."""

    def __init__(self) -> None:
        self._bell, self._rope = socket.socketpair()
        self._bell.setblocking(False)
        self._rope.setblocking(False)
        self.fd = self._bell.fileno()

    def ring(self) -> None:
        try:  # noqa: SIM105 - `suppress` would cost each request a microsecond.
            self._rope.send(b"!")
        except OSError:  # Ringing already, or closed.
            pass

    def hush(self) -> None:
        """Only while it rings."""
        self._bell.recv(4096)

    def close(self) -> None:
        self._bell.close()
        self._rope.close()


class Hub:
    def __init__(self, bell: Bell) -> None:
        self.reports: list[Report] = []  # The readers add to it.
        self._readers: dict[int, Reader] = {bell.fd: bell.hush}
        self._unread: list[int] = []
        self._zmq_sockets: list[Any] = []
        self._bell = bell
        self._woke = monotonic()
        self._epoll = None if portable() else select.epoll()
        if self._epoll is not None:
            self._epoll.register(bell.fd, select.EPOLLIN)

    def watch(self, zmq_socket: Any) -> None:
        """Its messages end the wait. Reading them is left to its owner."""
        self._zmq_sockets.append(zmq_socket)

    def register(self, fd: int, reader: Reader) -> None:
        """Call `reader` in the next wait, and then whenever the descriptor is readable."""
        assert self._epoll is not None
        self._epoll.register(fd, select.EPOLLIN)
        self._readers[fd] = reader
        self._unread.append(fd)

    def unregister(self, fd: int) -> None:
        assert self._epoll is not None
        if self._readers.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def wait(self, due: float, spin: bool = False) -> tuple[list[Report], float]:
        """Wait for an event, or until the time `due`. Returns the local reports, and the time.

        A loop that wakes late was probably stopped, as by Ctrl-Z, and ZeroMQ's threads with it.
        They get a moment to deliver what has arrived, so that no deadline is judged without it.
        """
        self._poll(due - monotonic(), spin)
        now = monotonic()
        if self._woke < due < now - _ON_TIME_S:
            sleep(min(now - due, _LONGEST_CATCH_UP_S))
            self._poll(0)
        reports, self.reports, self._woke = self.reports, [], now
        return reports, now

    def _poll(self, seconds: float, spin: bool = False) -> None:
        seconds = -1 if seconds == inf else min(max(seconds, 0), _LONGEST_WAIT_S)
        if self._unread:
            seconds = 0
            readers = self._readers
            self._unread = [fd for fd in self._unread if fd in readers and readers[fd]()]
        if self._zmq_sockets:
            if not self._wait_with_zmq(seconds):
                return
            seconds = 0
        if self._epoll is None:
            self._bell.hush()
            return
        ready = busy_poll(self._epoll) if spin and seconds else None
        for fd, _ in ready or self._epoll.poll(seconds, len(self._readers)):
            if self._readers[fd]() and fd not in self._unread:
                self._unread.append(fd)

    def _wait_with_zmq(self, seconds: float) -> bool:
        """Whether there is anything to read besides the sockets given to `watch`."""
        ours = self._bell.fd if self._epoll is None else self._epoll.fileno()
        watched = [(each, zmq.POLLIN) for each in (ours, *self._zmq_sockets)]
        ready = zmq.zmq_poll(watched, -1 if seconds < 0 else ceil(seconds * 1000))
        return any(each == ours for each, _ in ready)

    def close(self) -> None:
        self._readers.clear()
        if self._epoll is not None:
            self._epoll.close()
