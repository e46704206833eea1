"""The orchestrator's sockets, in a private folder, and the janitor that outlives them."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from math import ceil, inf
from typing import Any

import msgspec
import zmq

from orchestrator.runtime import janitor
from orchestrator.wire.messages import Report, ToWorker

_LONGEST_FOLDER = 60  # A socket's path has about 100 bytes in all.
_FRAMES_AT_ONCE = 64  # Then commands and deadlines get their turn.
_HUBS = weakref.WeakSet["Hub"]()


class Channel:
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


class Hub:
    def __init__(self) -> None:
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
        self._folder = tempfile.mkdtemp(prefix="omni-run-", dir=None if short else "/tmp")
        self.mark = f"{self._folder}:"  # How the mark of each of its workers begins.
        self._janitor: subprocess.Popen[bytes] | None = None
        self._lifeline = -1
        self._context = zmq.Context()
        self._reports, self.address = self.bind(zmq.PULL, "reports")
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        self._watched: list[tuple[Any, int]] = [
            (self._reports, zmq.POLLIN),
            (self._bell.fileno(), zmq.POLLIN),
        ]
        self.stuck: set[Channel] = set()
        self.encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Report).decode
        _HUBS.add(self)

    def bind(self, kind: int, name: str) -> tuple[zmq.Socket[bytes], str]:
        channel: zmq.Socket[bytes] = self._context.socket(kind)
        for option in (zmq.SNDHWM, zmq.RCVHWM, zmq.LINGER):  # Credits bound the queues.
            channel.setsockopt(option, 0)
        channel.bind(address := f"ipc://{self._folder}/{name}")
        return channel, address

    def lifeline(self) -> int:
        """The janitor's pipe. A new worker writes its id there, and closes it."""
        if self._janitor is None:
            reading, self._lifeline = os.pipe()
            self._janitor = subprocess.Popen(
                [sys.executable, "-I", "-S", janitor.__file__, self._folder, *search_path()],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            os.close(reading)
        return self._lifeline

    def forget(self, pid: int) -> None:
        with suppress(OSError):
            os.write(self._lifeline, b"-%d\n" % pid)

    def ring(self) -> None:
        """End the loop's wait, from any thread."""
        with suppress(OSError):  # Ringing already, or closed.
            self._rope.send(b"!")

    def wait(self, seconds: float) -> list[Report]:
        watched = self._watched
        stuck = list(self.stuck)
        if stuck:
            watched = watched + [(channel.socket, zmq.POLLOUT) for channel in stuck]
        timeout = -1 if seconds == inf else ceil(min(max(seconds, 0), 3600) * 1000)
        reports: list[Report] = []
        for ready, _ in zmq.zmq_poll(watched, timeout):
            if ready is self._reports:
                reports.append(self._decode(ready.recv()))
                while len(reports) < _FRAMES_AT_ONCE and ready.get(zmq.EVENTS):
                    reports.append(self._decode(ready.recv()))
            elif isinstance(ready, int):
                self._bell.recv(4096)
        for channel in stuck:
            self.stuck.remove(channel)
            channel.flush()
        return reports

    def cut_lifeline(self) -> None:
        if self._lifeline >= 0:
            os.close(self._lifeline)
            self._lifeline = -1

    def close(self) -> None:
        self._context.destroy(linger=0)
        self._bell.close()
        self._rope.close()
        self.cut_lifeline()
        if self._janitor is not None:
            self._janitor.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def search_path() -> list[str]:
    """Where this process finds modules, for another that may start in another folder."""
    return [os.path.abspath(entry) for entry in sys.path]


def _after_fork() -> None:
    """A forked child that held the pipe open would keep the workers alive."""
    for hub in _HUBS:
        hub.cut_lifeline()


os.register_at_fork(after_in_child=_after_fork)
