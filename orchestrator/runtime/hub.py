"""What the loop waits on, and the local workers' sockets, which lie in a private folder."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from math import ceil, inf
from typing import Any

import msgspec
import zmq

from orchestrator.wire.messages import Report, ToWorker

_FRAMES_AT_ONCE = 64  # Then commands and deadlines get their turn.


class Bell:
    """Ends a wait, from any thread or from a signal's handler."""

    def __init__(self) -> None:
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        self.fd = self._bell.fileno()

    def ring(self) -> None:
        with suppress(OSError):  # Ringing already, or closed.
            self._rope.send(b"!")

    def hush(self) -> None:
        self._bell.recv(4096)

    def close(self) -> None:
        self._bell.close()
        self._rope.close()


class Hub:
    def __init__(self, folder: str, bell: Bell) -> None:
        self.context = zmq.Context()
        self.bell = bell
        self.stuck: set[_Channel] = set()
        self.encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Report).decode
        self._folder = folder
        self._reports: zmq.Socket[bytes] | None = None
        self._watched: list[tuple[Any, int]] = [(self.bell.fd, zmq.POLLIN)]

    def watch(self, channel: zmq.Socket[bytes]) -> None:
        """Its messages end the wait. Reading them is left to its owner."""
        self._watched.append((channel, zmq.POLLIN))

    def reports_address(self) -> str:
        if self._reports is None:
            self._reports, self._address = self.bind(zmq.PULL, "reports")
            self.watch(self._reports)
        return self._address

    def bind(self, kind: int, name: str) -> tuple[zmq.Socket[bytes], str]:
        """Raises OSError, as the rest of a worker's launch does."""
        channel: zmq.Socket[bytes] | None = None
        try:
            channel = self.context.socket(kind)
            for option in (zmq.SNDHWM, zmq.RCVHWM, zmq.LINGER):  # Credits bound the queues.
                channel.setsockopt(option, 0)
            channel.bind(address := f"ipc://{self._folder}/{name}")
        except zmq.ZMQError as error:
            if channel is not None:
                channel.close()
            raise OSError(error.errno, error.strerror) from None
        return channel, address

    def wait(self, seconds: float, busy: bool = True) -> list[Report]:
        """Unless `busy`, it takes one frame: asking for another costs more than it would find."""
        watched = self._watched
        stuck = list(self.stuck)
        if stuck:
            watched = watched + [(channel.socket, zmq.POLLOUT) for channel in stuck]
        timeout = -1 if seconds == inf else ceil(min(max(seconds, 0), 3600) * 1000)
        reports: list[Report] = []
        for ready, _ in zmq.zmq_poll(watched, timeout):
            if (channel := self._reports) is not None and ready is channel:
                reports.append(self._decode(channel.recv()))
                while busy and len(reports) < _FRAMES_AT_ONCE and channel.get(zmq.EVENTS):
                    reports.append(self._decode(channel.recv()))
            elif isinstance(ready, int):
                self.bell.hush()
        for each in stuck:
            self.stuck.remove(each)
            each.flush()
        return reports

    def close(self) -> None:
        self.context.destroy(linger=0)


class IpcLine:
    def __init__(self, hub: Hub, epoch: int) -> None:
        self._inbox = _Channel(hub, f"{epoch}i")
        try:
            self._control = _Channel(hub, f"{epoch}c")
        except OSError:
            self._inbox.close()
            raise
        addresses = [hub.reports_address(), self._inbox.address, self._control.address]
        self.settings = {"addresses": addresses}

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None:
        if control:
            self._control.send(control)
        if inbox:
            self._inbox.send(inbox)

    def close(self) -> None:
        self._inbox.close()
        self._control.close()


class _Channel:
    """A PUSH socket to one worker. Sending never blocks: frames wait here until it connects."""

    def __init__(self, hub: Hub, name: str) -> None:
        self._hub = hub
        self.socket, self.address = hub.bind(zmq.PUSH, name)
        self._frames: list[bytes] = []

    def send(self, messages: list[ToWorker]) -> None:
        self._frames.append(self._hub.encode(messages))
        self.flush()

    def flush(self) -> None:
        try:
            while self._frames:
                self.socket.send(self._frames[0], zmq.DONTWAIT)
                del self._frames[0]
        except zmq.Again:
            self._hub.stuck.add(self)

    def close(self) -> None:
        self._hub.stuck.discard(self)
        self.socket.close()
        with suppress(FileNotFoundError):
            os.unlink(self.address.removeprefix("ipc://"))
