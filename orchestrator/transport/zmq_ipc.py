"""Both ends of a local worker's channel: three ZeroMQ PUSH/PULL queues on `ipc://`.

Each frame is one msgpack value: a list of messages on the way to the worker, and a `Report` back.

The orchestrator makes three listening Unix sockets in its private folder, the worker inherits them
and binds its ZeroMQ sockets to them, and the orchestrator connects. With the roles this way round,
a PUSH socket queues from the first moment, so the loop never waits for a worker. The orchestrator
also never calls accept(), where ZeroMQ aborts the whole process if it is out of file descriptors.

The worker says `Hello` once all three are connected. The socket files are then removed, so nobody
else can connect, and ZeroMQ can't reconnect and hide what a broken connection has lost.
"""

from __future__ import annotations

import logging
import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import msgspec
import zmq

from orchestrator.transport import sockets
from orchestrator.wire.messages import Report, ToWorker

if TYPE_CHECKING:  # A worker need not load it.
    from orchestrator.transport.poller import Poller

log = logging.getLogger("omni_run")

_QUEUES = ("inbox", "control", "reports")
# The handshake has no time limit, because a worker's interpreter may take minutes to start.
_OPTIONS = {zmq.HANDSHAKE_IVL: 0, zmq.MAXMSGSIZE: 2**40}
_MAX_SOCKETS = 2**14  # Three for each of the 4,096 workers that a pipeline may have, and more.
_REPORTS_AT_ONCE = 64  # Then other workers, commands and deadlines get their turn.

# Ends every report. If a stage writes to one of ZeroMQ's descriptors by mistake, the orchestrator
# takes those bytes for the start of a frame, and would wait for ever for up to 255 more. The
# padding outlasts any such frame, and what is left of it reads as an impossible length. ZeroMQ then
# closes the connection, and the worker is replaced.
_PADDING = b"\xff" * 272
_UNPADDED = slice(-len(_PADDING))

_encode = msgspec.msgpack.Encoder().encode
_decode_report = msgspec.msgpack.Decoder(Report).decode
_decode_messages = msgspec.msgpack.Decoder(list[ToWorker]).decode


class IpcTransport:
    """What the channels of one engine share: a ZeroMQ context, and a folder for socket files."""

    def __init__(self, poller: Poller, folder: str) -> None:
        self.poller = poller
        self.context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._folder = folder
        self._folder_fd = os.open(folder, os.O_PATH)

    def path(self, name: str) -> str:
        """Where a socket's file goes.

        An endpoint is UTF-8 text of about 100 bytes. A folder whose name may not be, such as a
        deep one, is reached through its descriptor.
        """
        self._restore_folder()
        path = f"{self._folder}/{name}"
        fits = path.isascii() and len(path) <= zmq.IPC_PATH_MAX_LEN
        return path if fits else f"/proc/self/fd/{self._folder_fd}/{name}"

    def _restore_folder(self) -> None:
        """Systems clear old temporary files, and a server may replace a worker after weeks."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._folder), os.fstat(self._folder_fd)):
                return
        os.mkdir(self._folder, 0o700)  # It fails if somebody else has taken the name.
        stale, self._folder_fd = self._folder_fd, os.open(self._folder, os.O_PATH)
        os.close(stale)

    def close(self) -> None:
        self.context.destroy(linger=0)
        os.close(self._folder_fd)


class IpcChannel:
    """The orchestrator's end. It calls `kill` if the worker sends anything but a report."""

    def __init__(self, transport: IpcTransport, worker_id: int, kill: Callable[[], None]) -> None:
        self._poller = transport.poller
        self._kill = kill
        self._paths = [transport.path(f"{worker_id}-{queue}") for queue in _QUEUES]
        with ExitStack() as closers:
            closers.callback(self._remove_files)
            self._listeners = [
                closers.enter_context(socket.socket(socket.AF_UNIX)) for _ in self._paths
            ]
            for listener, path in zip(self._listeners, self._paths, strict=True):
                listener.bind(path)
                listener.listen()
            try:
                self._inbox, self._control, self._reports = self._sockets = [
                    closers.enter_context(sockets.open_socket(transport.context, kind, _OPTIONS))
                    for kind in (zmq.PUSH, zmq.PUSH, zmq.PULL)
                ]
            except zmq.ZMQError as error:
                raise OSError(error.errno, error.strerror) from None
            self._closers = closers.pop_all()
        self.settings: dict[str, Any] = {
            "fds": [listener.fileno() for listener in self._listeners],
            "endpoints": [f"ipc://{path}" for path in self._paths],
        }

    def launched(self) -> None:
        for listener in self._listeners:
            listener.close()
        for each, endpoint in zip(self._sockets, self.settings["endpoints"], strict=True):
            each.connect(endpoint)
        self._poller.register(self._reports.fileno(), self._read)
        self._closers.callback(self._poller.unregister, self._reports.fileno())

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None:
        if control:
            sockets.send(self._control, _encode(control))
        if inbox:
            sockets.send(self._inbox, _encode(inbox))

    def _read(self) -> bool:
        """Pass the reports that have come to the poller. Returns whether more may be waiting."""
        for _ in range(_REPORTS_AT_ONCE):
            if not sockets.readable(self._reports):
                return False
            frame = memoryview(self._reports.recv())
            try:
                self._poller.reports.append(_decode_report(frame[_UNPADDED]))
            except msgspec.DecodeError:
                log.error(
                    "a stage has written to a descriptor of omni-run's, so its worker is killed"
                )
                self._poller.unregister(self._reports.fileno())
                self._kill()
                return False
            if self._paths:
                self._remove_files()
        return True

    def _remove_files(self) -> None:
        while self._paths:
            with suppress(FileNotFoundError):
                os.unlink(self._paths.pop())

    def close(self) -> None:
        self._closers.close()


class IpcWorkerChannel:
    """The worker's end. If a connection breaks, it ends the process."""

    def __init__(self, fds: list[int], endpoints: list[str]) -> None:
        """Takes over the inherited listening sockets, and waits for the orchestrator on each."""
        self._context = zmq.Context()
        queues, monitors = [], []
        for kind, fd, endpoint in zip((zmq.PULL, zmq.PULL, zmq.PUSH), fds, endpoints, strict=True):
            os.set_inheritable(fd, False)
            queue = sockets.open_socket(self._context, kind, {**_OPTIONS, zmq.USE_FD: fd})
            monitors.append(queue.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED))
            queue.bind(endpoint)
            queues.append(queue)
        self._inbox, self._control, self._reports = queues
        for monitor in monitors:
            monitor.recv_multipart()
        sockets.exit_when_disconnected(monitors, _explain_exit)
        self._reports.poll(flags=zmq.POLLOUT)  # Until its handshake ends, it would drop reports.

    def send(self, report: Report) -> None:
        sockets.send(self._reports, _encode(report) + _PADDING)

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        inbox, messages = self._inbox, list[ToWorker]()
        if timeout is None and fd is None:
            messages = _decode_messages(inbox.recv())
        elif timeout != 0:
            sockets.wait_readable((inbox, fd), timeout)
        while sockets.readable(inbox):
            messages += _decode_messages(inbox.recv())
        return messages

    def receive_control(self) -> list[ToWorker]:
        return _decode_messages(self._control.recv())


def _explain_exit() -> None:
    print(
        "the worker has lost its connection: either the orchestrator has gone, "
        "or the stage has written to a descriptor of omni-run's",
        file=sys.stderr,
    )
