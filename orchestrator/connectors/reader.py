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
    views = {} if copy else _open_views(payload, leases)
    buffers: list[memoryview | bytearray] = []
    for parcel in payload.buffers:
        if not isinstance(parcel, Span):
            buffers.append(bytearray(parcel))
        elif parcel.store is not None:
            buffers.append(stores.get(parcel))
        elif parcel.slot in views:
            view, start = views[parcel.slot]
            buffers.append(view[parcel.start - start :][: parcel.length])
        else:
            buffers.append(leases[parcel.slot].arena.copy(parcel))
    return codec.decode(payload.header or memoryview(buffers.pop()), buffers)


def _open_views(payload: Payload, leases: Leases) -> dict[int, tuple[memoryview, int]]:
    """By slot, a view of all that the payload has there and its start, where one can be had."""
    extents: dict[int, tuple[int, int]] = {}
    for span in payload.buffers:
        if isinstance(span, Span) and span.store is None and span.length:
            start, end = extents.get(span.slot, (span.start, 0))
            extents[span.slot] = min(start, span.start), max(end, span.start + span.length)
    opened = {}
    for slot, (start, end) in extents.items():
        views = (lease := leases[slot]).arena.views
        if views is not None and (view := views.open(lease, start, end)) is not None:
            opened[slot] = view, start
    return opened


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
