"""The orchestrator's end of a local worker's ZeroMQ PUSH/PULL queues.

The orchestrator makes three listening Unix sockets in its private folder, the worker inherits them
and binds its ZeroMQ sockets to them, and the orchestrator connects. With the roles this way round,
a PUSH socket queues from the first moment, so the loop never waits for a worker. The orchestrator
also never calls accept(), where ZeroMQ aborts the whole process if it is out of file descriptors.

The worker says `Hello` once all three are connected. The socket files are then removed, so nobody
else can connect, and ZeroMQ can't reconnect and hide what a broken connection has lost.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
import zmq

from orchestrator.engine.workers.failures import log
from orchestrator.transport import sockets as ipc
from orchestrator.transport.curve import readable
from orchestrator.transport.poller import Hub
from orchestrator.wire.messages import Report, ToWorker

_MOST_SOCKETS = 2**14  # Three for each of the 4,096 workers that a pipeline may have, and more.
_REPORTS_AT_ONCE = 64  # Then other workers, commands and deadlines get their turn.
_UNPADDED = slice(-len(ipc.PADDING))
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Report).decode


class IpcTransport:
    """What the channels of one engine share: a ZeroMQ context, and a folder for socket files."""

    def __init__(self, hub: Hub, folder: str) -> None:
        self.hub = hub
        self.context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, _MOST_SOCKETS)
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
    """The queues to and from one worker. If it sends what is no report, `kill` is called."""

    def __init__(self, transport: IpcTransport, epoch: int, kill: Callable[[], None]) -> None:
        self._hub = transport.hub
        self._kill = kill
        self._paths = [transport.path(f"{epoch}-{queue}") for queue in ipc.QUEUES]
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
                    closers.enter_context(ipc.open_socket(transport.context, kind))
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
        self._hub.register(self._reports.fileno(), self._read)
        self._closers.callback(self._hub.unregister, self._reports.fileno())

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None:
        if control:
            ipc.send(self._control, _encode(control))
        if inbox:
            ipc.send(self._inbox, _encode(inbox))

    def _read(self) -> bool:
        """Pass the reports that have come to the hub. Returns whether more may be waiting."""
        for _ in range(_REPORTS_AT_ONCE):
            if not readable(self._reports):
                return False
            try:
                self._hub.reports.append(_decode(memoryview(self._reports.recv())[_UNPADDED]))
            except msgspec.DecodeError:
                log.error(
                    "a stage has written to a descriptor of omni-run's, so its worker is killed"
                )
                self._hub.unregister(self._reports.fileno())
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
