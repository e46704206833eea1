"""What both ends of a local worker's ZeroMQ queues agree on.

A worker has three PUSH/PULL queues on `ipc://`: `inbox` and `control` lead to it, and `reports`
leads back. Each frame is one msgpack value. See `messages.py` for what travels on which.
"""

from __future__ import annotations

from typing import Any

import zmq

QUEUES = ("inbox", "control", "reports")

# Ends every report. If a stage writes to one of ZeroMQ's descriptors by mistake, the orchestrator
# takes those bytes for the start of a frame, and would wait for ever for up to 255 more. The
# padding outlasts any such frame, and what is left of it reads as an impossible length. ZeroMQ then
# closes the connection, and the worker is replaced.
PADDING = b"\xff" * 272
_LARGEST_FRAME = 2**40


def open_socket(context: zmq.Context[Any], kind: int) -> zmq.Socket[bytes]:
    """A socket with no limit on its queues, which the scheduler's credits bound.

    It has no limit on its handshake either: a worker's interpreter may take minutes to start.
    """
    socket: zmq.Socket[bytes] = context.socket(kind)
    for option in (zmq.SNDHWM, zmq.RCVHWM, zmq.LINGER, zmq.SNDTIMEO, zmq.HANDSHAKE_IVL):
        socket.setsockopt(option, 0)
    socket.setsockopt(zmq.MAXMSGSIZE, _LARGEST_FRAME)
    return socket


def send(socket: zmq.Socket[bytes], frame: bytes) -> None:
    """Never blocks. If the connection has broken, the frame is dropped: the worker is ending."""
    try:  # noqa: SIM105 - `suppress` would cost each request a microsecond.
        socket.send(frame)
    except zmq.Again:
        pass
