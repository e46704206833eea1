"""A peer: mosec behind a keep-alive client, with msgpack bodies."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import msgspec

from .client import Client, free_port, wait_for
from .line import Line

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode


class Mosec(Line):
    batch = 1
    connections = 64

    def __init__(self, stages: Sequence[str], folder: str, stack: ExitStack) -> None:
        port = free_port()
        # Without -Wignore, mosec warns about every large tensor.
        command = [sys.executable, "-Wignore", "-m", f"{__package__}.mosec_server", "msgpack"]
        command += [str(self.batch), ",".join(stages), "--address", "127.0.0.1"]
        command += ["--port", str(port), "--log-level", "error", "--timeout", "60000"]
        server = stack.enter_context(subprocess.Popen(command))
        stack.callback(server.terminate)
        wait_for(server, port)
        self._client = Client(stack, port, "/inference", "msgpack", self.connections)

    def one(self, prompt: Any) -> Any:
        return _value(*self._client.post(_encode(prompt)))

    def lazily(self, prompts: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for index, status, body in self._client.post_all(map(_encode, prompts)):
            yield index, _value(status, body)


class Batching(Mosec):
    batch = 64
    connections = 512


def _value(status: int, body: bytes) -> Any:
    if status != 200:
        raise RuntimeError(f"expected 200 from mosec, and got {status}: {body!r}")
    return _decode(body)
