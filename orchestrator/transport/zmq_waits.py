"""The ways in which a worker waits on ZeroMQ sockets, over `ipc://` and TCP alike."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from math import ceil

import zmq


def wait_for_message(inbox: zmq.Socket[bytes], fd: int | None, timeout: float | None) -> None:
    """Returns when `inbox` or `fd` is readable, or after `timeout` seconds."""
    watched = [(each, zmq.POLLIN) for each in (inbox, fd) if each is not None]
    zmq.zmq_poll(watched, -1 if timeout is None else ceil(timeout * 1000))


def exit_when_disconnected(monitors: list[zmq.Socket[bytes]], explain: Callable[[], None]) -> None:
    """At the first event on any of these socket monitors, call `explain` and end this process.

    Messages may have been lost with the connection, so the worker's requests must run again.
    """

    def watch() -> None:
        zmq.zmq_poll([(each, zmq.POLLIN) for each in monitors], -1)
        try:
            explain()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="omni-link", daemon=True).start()
