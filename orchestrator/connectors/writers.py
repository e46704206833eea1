"""Encodes values into payloads. There is a writer for each kind of connector between stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.config.graph import ConnectorSpec
from orchestrator.connectors import stores
from orchestrator.connectors.arena import Arena, Lease
from orchestrator.wire import codec
from orchestrator.wire.messages import Load, Payload, Span

Packed = tuple[Payload, tuple[Lease, ...]]  # Keep the leases until the payload has been sent.
Borrower = Callable[[int], Lease | None]  # Gives a slot of at least this size, if there is room.
Placed = tuple[Sequence[bytes | Span], tuple[Lease, ...]]  # Each buffer, or where it was put.

_ALIGNMENT = 64
_MESSAGE_LIMIT = 2**32 - 1  # msgpack's, for one run of bytes.


class PayloadWriter:
    """Sends every payload inside its message. A subclass overrides `put` for the large ones."""

    threshold: float = float("inf")

    def pack(self, value: Any, root: str) -> Packed:
        """Encode `value` as it is now: the stage is free to change it afterwards."""
        return self.place(*codec.encode(value, root))

    def place(self, header: bytes, buffers: Sequence[memoryview]) -> Packed:
        """The payload for an encoded value."""
        if not buffers and len(header) < self.threshold:
            return Payload(header), ()
        if len(header) >= self.threshold:
            header, buffers = b"", [*buffers, memoryview(header)]
        elif sum(map(len, buffers)) < self.threshold:
            return Payload(header, tuple(map(_inline, buffers))), ()
        sent, leases = self.put(buffers)
        return Payload(header, tuple(sent)), leases

    def put(self, buffers: Sequence[memoryview]) -> Placed:
        return [_inline(buffer) for buffer in buffers], ()


class SharedMemoryWriter(PayloadWriter):
    """Copies a large payload into a slot; or not at all, if it is an input that is passed on."""

    def __init__(self, threshold: int, borrow: Borrower, arena: Arena | None) -> None:
        self.threshold = max(threshold, 1)
        self._borrow = borrow
        self._arena = arena

    def put(self, buffers: Sequence[memoryview]) -> Placed:
        spans, leases = self._passed_on(buffers)
        starts, size = {}, 0
        for index, buffer in enumerate(buffers):
            if index not in spans and len(buffer):
                starts[index] = size
                size += -(-len(buffer) // _ALIGNMENT) * _ALIGNMENT
        if size >= self.threshold and (lease := self._borrow(size)) is not None:
            try:
                for index, start in starts.items():
                    lease.arena.write(lease.offset + start, buffers[index])
            except OSError:  # The portable pool's disk is full.
                pass
            else:
                leases[lease.offset] = lease
                for index, start in starts.items():
                    spans[index] = Span(lease.offset, lease.offset + start, len(buffers[index]))
        sent = [spans.get(index) or _inline(buffer) for index, buffer in enumerate(buffers)]
        return sent, tuple(leases.values())

    def _passed_on(self, buffers: Sequence[memoryview]) -> tuple[dict[int, Span], dict[int, Lease]]:
        """Finds the buffers that are unchanged inputs: their spans by index, and leases by slot."""
        spans: dict[int, Span] = {}
        leases: dict[int, Lease] = {}
        if self._arena is None or not self._arena.readable or (views := self._arena.views) is None:
            return spans, leases
        found = [
            (place[1], index, place[0])
            for index, buffer in enumerate(buffers)
            if len(buffer) >= self.threshold and (place := views.locate(buffer)) is not None
        ]
        end = 0
        for start, index, lease in sorted(found):
            if start >= end:  # Overlapping parts would arrive as aliases, which a copy's never are.
                end = start + len(buffers[index])
                spans[index], leases[lease.offset] = Span(lease.offset, start, end - start), lease
        return spans, leases


class StoreWriter(PayloadWriter):
    """Puts the large buffers into a user's own connector."""

    def __init__(self, threshold: int, store: str) -> None:
        self.threshold = max(threshold, 1)
        self._store = store

    def put(self, buffers: Sequence[memoryview]) -> Placed:
        return [
            stores.put(self._store, each) if len(each) >= self.threshold else _inline(each)
            for each in buffers
        ], ()


INLINE = PayloadWriter()


def writer_for(spec: ConnectorSpec, borrow: Borrower, arena: Arena | None = None) -> PayloadWriter:
    return SharedMemoryWriter(spec.threshold, borrow, arena) if spec.kind == "shm" else INLINE


def worker_writer(load: Load, borrow: Borrower, arena: Arena) -> PayloadWriter:
    if load.store is not None:
        return StoreWriter(load.connector.threshold, load.store)
    return writer_for(load.connector, borrow, arena) if arena.fd >= 0 else INLINE


def _inline(buffer: memoryview) -> bytes:
    if len(buffer) > _MESSAGE_LIMIT:
        raise codec.CodecError(
            f"an array of {len(buffer):,} bytes is too large to send without shared memory: "
            "raise runtime.shm_limit, or split it"
        )
    return bytes(buffer)
