"""How the event loop sleeps until a worker reports, another thread wakes it, or a deadline comes.

`zmq_poll` asks every socket for its state on every call, which would make a request's cost grow
with the number of workers. So the descriptors of the local workers' report queues are in an epoll
set instead. ZeroMQ's descriptors are edge-triggered: a queue that was not read until empty will not
signal again, so the poller remembers it and reads on in the next wait. The TCP port has only three
sockets, however many workers use it, and these do go through `zmq_poll`.
"""

from __future__ import annotations

import os
import select
import socket
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

from orchestrator.connectors.pool import portable
from orchestrator.transport.sockets import wait_readable
from orchestrator.wire.messages import Report

_LONGEST_WAIT_S = 3600.0
_ON_TIME_S = 0.002  # Waits are rounded up to a millisecond.
_LONGEST_CATCH_UP_S = 0.2
_SPIN_S = 0.002

Reader = Callable[[], bool | None]  # Returns true if it has left something unread.


class Waker:
    """Makes `fd` readable, to end a wait on it from any thread or from a signal handler."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.fd = self._reader.fileno()

    def wake(self) -> None:
        try:  # noqa: SIM105 - `suppress` would cost each request a microsecond.
            self._writer.send(b"!")
        except OSError:  # Full of earlier wake-ups, or closed.
            pass

    def drain(self) -> None:
        """Discard the pending wake-ups. Call it only while `fd` is readable."""
        self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class Poller:
    def __init__(self, waker: Waker) -> None:
        self.reports: list[Report] = []  # The readers append to it, and `wait` returns it.
        self._readers: dict[int, Reader] = {waker.fd: waker.drain}
        self._unread: list[int] = []
        self._zmq_sockets: list[Any] = []
        self._waker = waker
        self._last_woke = monotonic()
        self._epoll = None if portable() else select.epoll()
        if self._epoll is not None:
            self._epoll.register(waker.fd, select.EPOLLIN)

    def watch(self, zmq_socket: Any) -> None:
        """End a wait when this socket has a message. Its owner must read it."""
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

        With `spin`, busy-poll for up to 2 ms before sleeping. That takes a core, but saves the time
        that the kernel needs to wake a thread, which is much of a small request's latency.

        A loop that wakes late was probably stopped, as by Ctrl-Z, and ZeroMQ's threads with it.
        They get a moment to deliver what has arrived, so that no deadline is judged without it.
        """
        self._poll(due - monotonic(), spin)
        now = monotonic()
        if self._last_woke < due < now - _ON_TIME_S:
            sleep(min(now - due, _LONGEST_CATCH_UP_S))
            self._poll(0)
        reports, self.reports, self._last_woke = self.reports, [], now
        return reports, now

    def _poll(self, seconds: float, spin: bool = False) -> None:
        seconds = min(max(seconds, 0), _LONGEST_WAIT_S)
        if self._unread:
            seconds = 0
            readers = self._readers
            self._unread = [fd for fd in self._unread if fd in readers and readers[fd]()]
        if self._zmq_sockets:
            ours = self._waker.fd if self._epoll is None else self._epoll.fileno()
            if ours not in wait_readable([ours, *self._zmq_sockets], seconds):
                return
            seconds = 0
        if self._epoll is None:
            self._waker.drain()
            return
        ready = _busy_poll(self._epoll) if spin and seconds else None
        for fd, _ in ready or self._epoll.poll(seconds, len(self._readers)):
            if self._readers[fd]() and fd not in self._unread:
                self._unread.append(fd)

    def close(self) -> None:
        self._readers.clear()
        if self._epoll is not None:
            self._epoll.close()


def _busy_poll(epoll: select.epoll) -> list[tuple[int, int]]:
    until = monotonic() + _SPIN_S
    while not (ready := epoll.poll(0, 64)) and monotonic() < until:
        os.sched_yield()
    return ready
