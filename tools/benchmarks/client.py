"""An HTTP client that costs far less than the servers it drives: bare sockets, kept alive."""

from __future__ import annotations

import re
import select
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress

PATIENCE_S = 60
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


class Client:
    def __init__(self, stack: ExitStack, port: int, path: str, kind: str, connections: int) -> None:
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/{kind}\r\n"
        self._request = f"{head}content-length: %d\r\n\r\n%b".encode()
        self._poller = stack.enter_context(select.epoll())
        self._lines = []
        for _ in range(connections):
            line = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._poller.register(line, select.EPOLLIN)
            self._lines.append(line)

    def post(self, body: bytes) -> tuple[int, bytes]:
        self._lines[0].sendall(self._request % (len(body), body))
        return _read(self._lines[0])

    def post_all(self, bodies: Iterable[bytes]) -> Iterator[tuple[int, int, bytes]]:
        """Yields (index, status, body). Each connection has one request in flight at a time."""
        unsent = enumerate(bodies)
        busy: dict[int, tuple[socket.socket, int]] = {}

        def send(line: socket.socket) -> None:
            if request := next(unsent, None):
                index, body = request
                line.sendall(self._request % (len(body), body))
                busy[line.fileno()] = line, index

        for line in self._lines:
            send(line)
        while busy:
            if not (ready := self._poller.poll(PATIENCE_S)):
                raise RuntimeError(f"no answer came in {PATIENCE_S} s")
            for number, _ in ready:
                line, index = busy.pop(number)
                yield index, *_read(line)
                send(line)


def _read(line: socket.socket) -> tuple[int, bytes]:
    answer = b""
    while more := line.recv(65536):
        answer += more
        head, ended, body = answer.partition(b"\r\n\r\n")
        if ended and len(body) >= int(_LENGTH.findall(head)[0]):
            return int(head[9:12]), body
    raise ConnectionError("the server closed a connection")


def free_port(address: str = "127.0.0.1") -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    """Returns as soon as the server listens."""
    deadline = time.monotonic() + PATIENCE_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.003)
    raise RuntimeError(f"{server.args!r} did not start: see the error above")
