"""What the ranks say to each other, on the standard input and output of ranks 1 and up."""

from __future__ import annotations

from typing import IO, Any, Literal

import msgspec

from orchestrator.wire import messages as m
from orchestrator.worker.blame import Fault

# Whatever a rank's interpreter prints while it starts comes before this line.
GREETING = b"omni-run: the rank is listening\n"
_LENGTH_BYTES = 8
_encode_into = msgspec.msgpack.Encoder().encode_into


class _Message(msgspec.Struct, array_like=True, omit_defaults=True, tag=True):
    pass


# From rank 0. It also passes on `Assign`, `Procedure` and `Stop`.


class Join(_Message):
    """Join the process group through the store at this port, and construct the stage."""

    port: int
    load: m.Load


class Arrival(_Message):
    """A request, before its first call."""

    run: m.Run
    slots: tuple[m.Slot, ...]
    session: int


class Part(_Message):
    """The next chunk of a streamed input; or its end, perhaps with notes."""

    payload: m.Payload | None
    slots: tuple[m.Slot, ...]
    last: bool


class Call(_Message):
    """Call a method of the stage; or "next", for a request's generator; or "settle"."""

    method: str
    attempt_ids: tuple[int, ...] = ()
    arrivals: tuple[Arrival, ...] = ()
    part: Part | None = None
    session: int = 0
    cancelled: tuple[int, ...] = ()
    paused: tuple[int, ...] = ()


class Forget(_Message):
    """The request has ended. This alone gets no `Reply`."""

    attempt_id: int


Order = m.Assign | Join | Call | Forget | m.RpcRequest | m.Stop


# To rank 0.

Shape = Literal["returned", "began to yield", "yielded", "stopped yielding"]


class Reply(_Message):
    """How a call went on one rank."""

    fault: Fault | None = None
    shape: Shape = "returned"
    ended: dict[int, Fault | None] = {}  # The attempts that a step ended, or that a batch failed.
    value: m.Payload | None = None  # Only a procedure's travels.


class Freed(_Message):
    """The rank has let go of these slots of shared memory."""

    slots: list[int]


def write(pipes: list[IO[bytes]], message: Order | Reply | Freed) -> None:
    data = bytearray()
    _encode_into(message, data, _LENGTH_BYTES)
    data[:_LENGTH_BYTES] = (len(data) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES, "little")
    for pipe in pipes:
        try:
            pipe.write(data)
            pipe.flush()
        except OSError:  # Its reader has died, which another thread sees to.
            continue


def read(pipe: IO[bytes], decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    """The next message, or None once the writer has gone."""
    length = int.from_bytes(pipe.read(_LENGTH_BYTES), "little")
    data = pipe.read(length)
    return decoder.decode(data) if length and len(data) == length else None
