"""Operations on ZeroMQ sockets and descriptors that the channels share."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from math import ceil
from typing import Any

import zmq

_POLLIN = int(zmq.POLLIN)  # Arithmetic on the enum takes a microsecond.
# The queues need no high-water mark, as the scheduler limits what is in flight. A send then fails
# only when the connection is gone, and must not wait for another.
_COMMON_OPTIONS = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.SNDTIMEO: 0, zmq.LINGER: 0}

Socket = zmq.Socket[bytes]


def open_socket(context: zmq.Context[Any], kind: int, options: Mapping[Any, Any]) -> Socket:
    socket: Socket = context.socket(kind)
    for option, value in {**_COMMON_OPTIONS, **options}.items():
        socket.setsockopt(option, value)
    return socket


def send(socket: Socket, frame: bytes | memoryview, copy: bool = True) -> None:
    """Never blocks. If the connection has broken, the frame is dropped: a monitor reports that."""
    try:  # noqa: SIM105 - `suppress` would cost each request a microsecond.
        socket.send(frame, 0, copy)
    except zmq.Again:
        pass


def readable(socket: Socket) -> bool:
    events: Any = socket.get(zmq.EVENTS)
    return bool(events & _POLLIN)


def wait_readable(sources: Iterable[Socket | int | None], timeout: float | None) -> list[Any]:
    """Wait until any of these sockets or descriptors is readable, and return those that are."""
    watched = [(each, _POLLIN) for each in sources if each is not None]
    ready = zmq.zmq_poll(watched, -1 if timeout is None else ceil(max(timeout, 0) * 1000))
    return [each for each, _ in ready]


def next_event(monitor: Socket) -> tuple[int, int]:
    """A socket monitor's next event, and its value. pyzmq's own reader would import asyncio."""
    frame = monitor.recv_multipart()[0]
    return int.from_bytes(frame[:2], sys.byteorder), int.from_bytes(frame[2:], sys.byteorder)


def exit_when_disconnected(monitors: list[Socket], explain: Callable[[], None]) -> None:
    """At the first event on any of these socket monitors, call `explain` and end this process.

    Messages may have been lost with the connection, so the worker's requests must run again.
    """

    def watch() -> None:
        wait_readable(monitors, None)
        try:
            explain()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="omni-channel", daemon=True).start()
