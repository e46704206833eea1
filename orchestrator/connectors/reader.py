"""Turns what arrived back into values. A payload says by itself how it travelled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from orchestrator.connectors import stores
from orchestrator.connectors.arena import Lease
from orchestrator.wire import codec
from orchestrator.wire.merge import merge
from orchestrator.wire.messages import Chunks, Items, Payload, Span, Value
from orchestrator.wire.values import Output

Leases = Mapping[int, Lease]
NO_LEASES: Leases = {}


def unpack(payload: Payload, leases: Leases = NO_LEASES, copy: bool = False) -> Any:
    """Decode a payload. Its arrays are views of shared memory, unless `copy` is set."""
    if not payload.buffers:
        return codec.decode(payload.header, ())
    views: dict[int, memoryview | None] = {}
    buffers: list[memoryview | bytearray] = []
    for parcel in payload.buffers:
        if not isinstance(parcel, Span):
            buffers.append(bytearray(parcel))
            continue
        if parcel.store is not None:
            buffers.append(stores.get(parcel))
            continue
        lease = leases[parcel.slot]
        if parcel.slot not in views:
            views[parcel.slot] = None if copy else lease.arena.view(lease)
        view, start = views[parcel.slot], parcel.start - parcel.slot
        buffers.append(
            lease.arena.copy(parcel) if view is None else view[start : start + parcel.length]
        )
    return codec.decode(payload.header or memoryview(buffers.pop()), buffers)


def read(value: Value, leases: Leases, copy: bool = False) -> Output:
    """A stage's whole result with its notes: chunks merged, and items gathered in a list."""
    if isinstance(value, Payload):
        decoded = unpack(value, leases, copy)
        return decoded if type(decoded) is Output else Output(decoded)
    parts = [read(part, leases, copy) for part in value.parts]
    values = [part.value for part in parts]
    whole = Output(values if isinstance(value, Items) else merge(values))
    if isinstance(value, Chunks) and value.notes is not None:
        parts.append(read(value.notes, leases, copy))
    for part in parts:
        whole.meta.update(part.meta)
        whole.params.update(part.params)
    if isinstance(value, Items) and whole.meta:
        whole.meta["items"] = [part.meta for part in parts]
    return whole
