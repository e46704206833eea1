"""The floor: a pyzmq chain as one would write it by hand, worker to worker, with no orchestrator.

It has no retries, aborts or supervision. An array crosses an edge by one copy into that edge's
shared memory, which stays mapped; so only one array may be in flight.
"""

from __future__ import annotations

import mmap
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from types import GeneratorType
from typing import Any

import msgspec
import zmq

from . import toys
from .line import Line

_WINDOW = 512  # Requests in flight under load: enough to keep it full, below the high-water mark.
_EDGE_BYTES = 64 * 2**20
_END = "end of the stream"


class Message(msgspec.Struct, array_like=True, gc=False):
    index: int
    value: Any
    words: int = 0  # If not 0, the value is this many int64 in the edge's shared memory.


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Message).decode


class Chain(Line):
    def __init__(self, stages: Sequence[str], folder: str, stack: ExitStack) -> None:
        addresses = [f"ipc://{folder}/{edge}" for edge in range(len(stages) + 1)]
        edges = [os.memfd_create("edge") for _ in addresses]
        for edge in edges:
            stack.callback(os.close, edge)
            os.ftruncate(edge, _EDGE_BYTES)
        for at, stage in enumerate(stages):
            ends = edges[at : at + 2]
            command = [sys.executable, "-m", __name__, stage, *addresses[at : at + 2]]
            worker = subprocess.Popen([*command, *map(str, ends)], pass_fds=ends)
            stack.enter_context(worker)
            stack.callback(worker.kill)
        self._pull, self._push = _sockets(addresses[-1], addresses[0])

    def one(self, prompt: Any) -> Any:
        self._push.send(_encode(Message(0, prompt)))
        return _decode(self._pull.recv()).value

    def stream(self, prompt: Any) -> Iterator[Any]:
        self._push.send(_encode(Message(0, prompt)))
        while (chunk := _decode(self._pull.recv()).value) != _END:
            yield chunk

    def lazily(self, prompts: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        unread, in_flight = enumerate(prompts), 0
        while True:
            # Sending in bursts wakes the first worker less often than one send per result.
            for index, prompt in islice(unread, _WINDOW - in_flight):
                self._push.send(_encode(Message(index, prompt)))
                in_flight += 1
            if not in_flight:
                return
            for _ in range(min(in_flight, _WINDOW // 2)):
                message = _decode(self._pull.recv())
                in_flight -= 1
                yield message.index, message.value


def _sockets(source: str, target: str) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.RECONNECT_IVL, 2)  # The default would add 100 ms to the start.
    pull, push = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    pull.bind(source)
    push.connect(target)
    return pull, push


def _work(stage: str, source: str, target: str, *edges: str) -> None:
    function = vars(toys)[stage]
    pull, push = _sockets(source, target)
    incoming, outgoing = (mmap.mmap(int(edge), _EDGE_BYTES) for edge in edges)
    while True:
        message = _decode(pull.recv())
        value = function(_view(incoming, message.words) if message.words else message.value)
        if isinstance(value, (str, int)):
            push.send(_encode(Message(message.index, value)))
        elif isinstance(value, GeneratorType):
            for chunk in value:
                push.send(_encode(Message(message.index, chunk)))
            push.send(_encode(Message(message.index, _END)))
        else:
            _view(outgoing, value.size)[:] = value
            push.send(_encode(Message(message.index, None, value.size)))


def _view(memory: mmap.mmap, words: int) -> Any:
    import numpy

    return numpy.frombuffer(memory, numpy.int64, words)


if __name__ == "__main__":
    _work(*sys.argv[1:])
