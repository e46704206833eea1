"""A worker's end of its three channels."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol

import msgspec
import zmq

from orchestrator.wire.messages import Report, Run, ToWorker


class Link(Protocol):
    def send(self, report: Report) -> None: ...

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        """All that is in the inbox. Waits for some, or until `timeout` ends or `fd` is readable."""

    def receive_control(self) -> list[ToWorker]: ...


def open_link(settings: dict[str, Any]) -> Link:
    if "addresses" in settings:
        return SocketLink(*settings["addresses"])
    from orchestrator.worker.tcp_link import TcpLink

    return TcpLink(**settings)


class SocketLink:
    def __init__(self, reports: str, inbox: str, control: str) -> None:
        self._context = zmq.Context()
        self._inbox = self._connect(zmq.PULL, inbox)
        self._control = self._connect(zmq.PULL, control)
        self._reports = self._connect(zmq.PUSH, reports)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(list[ToWorker]).decode

    def _connect(self, kind: int, address: str) -> zmq.Socket[bytes]:
        channel: zmq.Socket[bytes] = self._context.socket(kind)
        channel.setsockopt(zmq.SNDHWM, 0)  # Credits bound the queues.
        channel.setsockopt(zmq.RCVHWM, 0)
        channel.connect(address)
        return channel

    def send(self, report: Report) -> None:
        self._reports.send(self._encode(report))

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        inbox = self._inbox
        messages: list[ToWorker] = []
        if timeout is None and fd is None:
            messages = self._decode(inbox.recv())
            if len(messages) == 1 and type(messages[0]) is Run:
                return messages  # Under a backlog, they come several to a frame.
        elif timeout != 0:
            wait_readable(inbox, fd, timeout)
        while inbox.get(zmq.EVENTS):
            messages += self._decode(inbox.recv())
        return messages

    def receive_control(self) -> list[ToWorker]:
        messages: list[ToWorker] = self._decode(self._control.recv())
        return messages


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
            wait_readable(self._bell.fileno(), fd, timeout)
            with suppress(BlockingIOError):
                self._bell.recv(4096)
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def receive_control(self) -> list[ToWorker]:
        return self._control.get()

    def close(self) -> None:
        self._bell.close()
        self._rope.close()


def wait_readable(channel: Any, fd: int | None, timeout: float | None) -> None:
    watched = [(each, zmq.POLLIN) for each in (channel, fd) if each is not None]
    zmq.zmq_poll(watched, -1 if timeout is None else int(timeout * 1000) + 1)
