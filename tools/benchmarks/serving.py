"""Three pass-through stages over HTTP, beside mosec; and memory at ten times capacity.

One load generator drives both servers in turn, on the cores that they use too. Each connection
sends its next request when it has the answer to the last, and every answer is checked.
"""

from __future__ import annotations

import json
import re
import select
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic, sleep

import psutil

from .program import MIB
from .report import Row

_CONNECTIONS = 64
_CAPACITY = 32
_UPLOAD = 256 * 2**10
_PATIENCE_S = 60
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class _Server:
    process: psutil.Process
    port: int
    path: str

    def cpu_seconds(self) -> float:
        family = [self.process, *self.process.children(recursive=True)]
        return sum(sum(each.cpu_times()[:2]) for each in family)

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def run(quick: bool) -> Iterator[Row]:
    rounds, seconds = (1, 0.3) if quick else (5, 2.0)
    with _ours(["same"] * 3) as ours, _mosec() as mosec:
        busy = [
            [_speed(each, _CONNECTIONS, seconds) for each in (ours, mosec)] for _ in range(rounds)
        ]
        alone = [[_speed(each, 1, seconds / 2) for each in (ours, mosec)] for _ in range(rounds)]

    def middle(trials: list[list[tuple[float, float]]], figure: int) -> tuple[float, float]:
        return median(each[0][figure] for each in trials), median(
            each[1][figure] for each in trials
        )

    name = f"HTTP, 3 stages, {_CONNECTIONS} connections"
    yield Row(name, "requests/s", *middle(busy, 0), "mosec", at_least=1)
    yield Row(f"{name}: the server's CPU a request", "µs", *middle(busy, 1), "mosec")
    rates = middle(alone, 0)
    yield Row("HTTP, 3 stages, latency", "µs", 1e6 / rates[0], 1e6 / rates[1], "mosec")
    yield _overload(seconds * 3)


def _speed(server: _Server, connections: int, seconds: float) -> tuple[float, float]:
    """Requests a second, and microseconds of CPU for each."""
    began, cpu = monotonic(), server.cpu_seconds()
    statuses = load(server, connections, seconds)
    if statuses.keys() != {200}:
        raise RuntimeError(f"expected only 200, and got {dict(statuses)}")
    return statuses[200] / (monotonic() - began), (server.cpu_seconds() - cpu) / statuses[200] * 1e6


def _overload(seconds: float) -> Row:
    with _ours(["linger"], "--max-requests", str(_CAPACITY)) as server:
        load(server, _CAPACITY, seconds, _UPLOAD)
        at_capacity = server.peak_bytes()
        statuses = load(server, 10 * _CAPACITY, seconds, _UPLOAD)
        if statuses.keys() != {200, 429}:
            raise RuntimeError(f"expected 200 and 429, and got {dict(statuses)}")
        name = "HTTP, peak memory at 10 times capacity, 256 KiB uploads"
        peaks = server.peak_bytes() / MIB, at_capacity / MIB
        return Row(name, "MiB", *peaks, "at capacity", at_most=1.2)


def linger(text: str) -> str:
    sleep(0.005)
    return text[:16]


def load(server: _Server, connections: int, seconds: float, padding: int = 0) -> Counter[int]:
    """How many answers had each status."""
    statuses, sent, filler = Counter[int](), 0, b"x" * padding
    head = f"POST {server.path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    start = f'{head}content-length: {padding + 29}\r\n\r\n{{"prompt":"'.encode()
    with ExitStack() as stack, select.epoll() as poller:
        lines: dict[int, tuple[socket.socket, bytes, bytes]] = {}

        def send(line: socket.socket) -> None:
            nonlocal sent
            mark = b"%016d" % (sent := sent + 1)
            line.sendall(b'%b%b%b"}' % (start, mark, filler))
            lines[line.fileno()] = line, mark, b""

        for _ in range(connections):
            line = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poller.register(line, select.EPOLLIN)
            send(line)
        end = monotonic() + seconds
        while lines:
            if not (ready := poller.poll(_PATIENCE_S)):
                raise RuntimeError(f"no answer came in {_PATIENCE_S} s")
            for number, _ in ready:
                line, mark, answer = lines.pop(number)
                if not (more := line.recv(65536)):
                    raise RuntimeError("the server closed a connection")
                if (status := _status(answer + more, mark)) is None:
                    lines[number] = line, mark, answer + more
                    continue
                statuses[status] += 1
                if monotonic() < end:
                    send(line)
    return statuses


def _status(answer: bytes, mark: bytes) -> int | None:
    """None until the answer is whole."""
    head, ended, body = answer.partition(b"\r\n\r\n")
    if not ended or len(body) < int(_LENGTH.findall(head)[0]):
        return None
    if (status := int(head[9:12])) == 200 and mark not in body:
        raise RuntimeError(f"expected {mark!r} in the answer, and got {body!r}")
    return status


@contextmanager
def _ours(stages: list[str], *flags: str) -> Iterator[_Server]:
    files = {"same": Path(__file__).with_name("toys.py"), "linger": __name__}
    with TemporaryDirectory() as folder:
        entries = [{"stage_type": f"{files[name]}:{name}"} for name in stages]
        (path := Path(folder, "pipeline.yaml")).write_text(json.dumps({"stage_args": entries}))
        words = ["orchestrator", "serve", str(path), "--host", "127.0.0.1", *flags]
        with _started(words, "/v1/pipeline/generate") as server:
            yield server


@contextmanager
def _mosec() -> Iterator[_Server]:
    words = [f"{__package__}.mosec_peer", "--address", "127.0.0.1", "--log-level", "error"]
    with _started(words, "/inference") as server:
        yield server


@contextmanager
def _started(words: list[str], path: str) -> Iterator[_Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *words, "--port", str(port)]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.DEVNULL
    ) as child:
        try:
            server, deadline = (
                _Server(psutil.Process(child.pid), port, path),
                monotonic() + _PATIENCE_S,
            )
            while not _answers(server):
                if child.poll() is not None or monotonic() > deadline:
                    raise RuntimeError(f"{words[0]} did not start: see the error above")
                sleep(0.05)
            yield server
        finally:
            child.terminate()


def _answers(server: _Server) -> bool:
    with suppress(ConnectionError):
        return 200 in load(server, 1, 0)
    return False
