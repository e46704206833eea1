"""Decodes payloads into values. Each buffer is inline, in shared memory, or in a user's store."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.connectors import stores
from orchestrator.connectors.arena import Lease
from orchestrator.wire import codec
from orchestrator.wire.merge import merge
from orchestrator.wire.messages import Items, Payload, Span, Value
from orchestrator.wire.values import Output

Leases = Mapping[int, Lease]
NO_LEASES: Leases = {}


@dataclass
class ListOutput(Output):
    """The output of a `for_each` stage, with each item's own `Output` in `items`."""

    items: list[Output] = field(default_factory=list)


def unpack(payload: Payload, leases: Leases = NO_LEASES, copy: bool = False) -> Any:
    """Decode a payload. Its arrays are views of shared memory, unless `copy` is set."""
    if not payload.buffers:
        return codec.decode(payload.header, ())
    views = {} if copy else _open_views(payload, leases)
    buffers: list[memoryview | bytearray] = []
    for buffer in payload.buffers:
        if not isinstance(buffer, Span):
            buffers.append(bytearray(buffer))
        elif buffer.store is not None:
            buffers.append(stores.get(buffer))
        elif buffer.slot in views:
            view, start = views[buffer.slot]
            buffers.append(view[buffer.start - start :][: buffer.length])
        else:
            buffers.append(leases[buffer.slot].arena.copy(buffer))
    return codec.decode(payload.header or memoryview(buffers.pop()), buffers)


def _open_views(payload: Payload, leases: Leases) -> dict[int, tuple[memoryview, int]]:
    """For each slot that allows it, one view over the payload's buffers there, and its offset."""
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
    """A stage's whole result, with meta and params. Chunks are merged; items become a list."""
    if isinstance(value, Payload):
        decoded = unpack(value, leases, copy)
        return decoded if type(decoded) is Output else Output(decoded)
    parts = [read(part, leases, copy) for part in value.parts]
    values = [part.value for part in parts]
    if isinstance(value, Items):
        metas = [part.meta for part in parts]
        params = {name: each for part in parts for name, each in part.params.items()}
        return ListOutput(values, {"items": metas} if any(metas) else {}, params, parts)
    whole = Output(merge(values))
    if value.notes is not None:
        parts.append(read(value.notes, leases, copy))
    for part in parts:
        whole.meta.update(part.meta)
        whole.params.update(part.params)
    return whole
