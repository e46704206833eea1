"""A local worker's end of its ZeroMQ PUSH/PULL queues. `runtime/ipc.py` has the other end."""

from __future__ import annotations

import os
import sys

import msgspec
import zmq

from orchestrator.transport import sockets as ipc
from orchestrator.transport.curve import readable
from orchestrator.transport.zmq_waits import exit_when_disconnected, wait_for_message
from orchestrator.wire.messages import Report, ToWorker

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[ToWorker]).decode


class IpcLink:
    def __init__(self, fds: list[int], endpoints: list[str]) -> None:
        """Takes over the inherited listening sockets, and waits for the orchestrator on each."""
        self._context = zmq.Context()
        sockets, monitors = [], []
        for kind, fd, endpoint in zip((zmq.PULL, zmq.PULL, zmq.PUSH), fds, endpoints, strict=True):
            os.set_inheritable(fd, False)
            socket = ipc.open_socket(self._context, kind)
            socket.setsockopt(zmq.USE_FD, fd)
            monitors.append(socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED))
            socket.bind(endpoint)
            sockets.append(socket)
        self._inbox, self._control, self._reports = sockets
        for monitor in monitors:
            monitor.recv_multipart()
        exit_when_disconnected(monitors, _explain)
        self._reports.poll(flags=zmq.POLLOUT)  # Until its handshake ends, it would drop reports.

    def send(self, report: Report) -> None:
        ipc.send(self._reports, _encode(report) + ipc.PADDING)

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        inbox, messages = self._inbox, list[ToWorker]()
        if timeout is None and fd is None:
            messages = _decode(inbox.recv())
        elif timeout != 0:
            wait_for_message(inbox, fd, timeout)
        while readable(inbox):
            messages += _decode(inbox.recv())
        return messages

    def receive_control(self) -> list[ToWorker]:
        return _decode(self._control.recv())


def _explain() -> None:
    print(
        "the worker has lost its connection: either the orchestrator has gone, "
        "or the stage has written to a descriptor of omni-run's",
        file=sys.stderr,
    )
