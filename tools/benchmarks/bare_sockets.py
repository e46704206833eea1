"""The peers of `hosts`: a ZeroMQ CURVE socket and a plain TCP one, which only send bytes back.

`python -m tools.benchmarks.bare_sockets KIND ADDRESS PORT` is the far end.
"""

from __future__ import annotations

import socket
import struct
import sys
from contextlib import ExitStack

import zmq
from zmq.utils import z85

_KEY = z85.encode(b"a benchmark has nothing to hide.")
_SIZE = struct.Struct("<Q")
_PATIENCE_S = 120


class Curve:
    """An encrypted socket. A message may go in several frames, so both ends work at once."""

    def __init__(self, stack: ExitStack, address: str, port: int = 0) -> None:
        """Connects to `port`, or listens if there is none."""
        context = stack.enter_context(zmq.Context())
        self._socket = own = stack.enter_context(context.socket(zmq.DEALER))
        own.linger = own.sndhwm = own.rcvhwm = 0
        own.curve_secretkey = _KEY
        if port:
            own.curve_publickey = own.curve_serverkey = zmq.curve_public(_KEY)
            own.connect(f"tcp://{address}:{port}")
        else:
            own.curve_server, own.rcvtimeo = True, _PATIENCE_S * 1000
            own.sndtimeo = own.rcvtimeo
            own.bind(f"tcp://{address}:0")
            self.port = int(own.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def there_and_back(self, data: memoryview, piece: int) -> int:
        pieces = [data[at : at + piece] for at in range(0, len(data), piece)]
        self._socket.send_multipart(pieces, copy=False)
        return sum(map(len, self._socket.recv_multipart(copy=False)))

    def echo(self) -> None:
        while True:
            self._socket.send_multipart(self._socket.recv_multipart(copy=False), copy=False)


class Tcp:
    def __init__(self, stack: ExitStack, address: str, port: int = 0) -> None:
        self._stack = stack
        self._buffer = memoryview(bytearray(2**26))
        self._socket: socket.socket | None = None
        if port:
            self._adopt(socket.create_connection((address, port)))
        else:
            self._server = stack.enter_context(socket.create_server((address, 0)))
            self._server.settimeout(_PATIENCE_S)
            self.port = self._server.getsockname()[1]

    def there_and_back(self, data: memoryview, piece: int) -> int:
        self._send(self._socket or self._adopt(self._server.accept()[0]), data)
        return len(self._receive())

    def echo(self) -> None:
        assert self._socket is not None
        while data := self._receive():
            self._send(self._socket, data)

    def _adopt(self, connection: socket.socket) -> socket.socket:
        self._socket = self._stack.enter_context(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _send(self, connection: socket.socket, data: memoryview) -> None:
        connection.sendall(_SIZE.pack(len(data)), socket.MSG_MORE)
        connection.sendall(data)

    def _receive(self) -> memoryview:
        assert self._socket is not None
        head = self._socket.recv(_SIZE.size, socket.MSG_WAITALL)
        size = _SIZE.unpack(head)[0] if head else 0
        return self._buffer[
            : size and self._socket.recv_into(self._buffer, size, socket.MSG_WAITALL)
        ]


KINDS: dict[str, type[Curve | Tcp]] = {"curve": Curve, "tcp": Tcp}

if __name__ == "__main__":
    KINDS[sys.argv[1]](ExitStack(), sys.argv[2], int(sys.argv[3])).echo()
