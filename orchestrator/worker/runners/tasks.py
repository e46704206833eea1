"""What a worker keeps for each request that it has been sent."""

from __future__ import annotations

import weakref
from collections import ChainMap, deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from orchestrator.connectors.arena import Arena, Lease
from orchestrator.connectors.reader import Leases
from orchestrator.wire import messages as m
from orchestrator.wire.values import Output
from orchestrator.worker.runners.intake import WorkerRequest


class Held(Lease):
    """A worker's lease, whose end is reported."""

    __slots__ = ("_release",)

    def __init__(self, arena: Arena, slot: m.Slot, release: Callable[[int], None]) -> None:
        self._release = release
        super().__init__(arena, *slot)
        arena.readable[id(self)] = weakref.ref(self)

    def __del__(self) -> None:
        self.arena.readable.pop(id(self), None)
        self._release(self.offset)


class Shared(msgspec.Struct):
    """What all the items of one `for_each` have in common."""

    run: m.Run
    leases: Leases

    def complete(self, item: m.Run, leases: Leases) -> tuple[m.Run, Leases]:
        """The item's `Run` as if all had come with it, and the leases that it then needs."""
        run = msgspec.structs.replace(
            self.run,
            attempt_id=item.attempt_id,
            request_id=item.request_id,
            inputs=item.inputs,
            item=item.item,
        )
        return run, ChainMap(leases, self.leases) if self.leases else leases  # type: ignore[arg-type]


class Fed(msgspec.Struct):
    """The next chunk of a streamed input; or its end, perhaps with notes."""

    payload: m.Payload | None
    leases: Leases
    last: bool = False


class Task(msgspec.Struct, eq=False):
    attempt_id: int
    request: WorkerRequest
    usage: m.Usage
    brief: bool = False  # It came as a `BriefRun`.
    fed: deque[Fed] | None = None  # Only for an input that comes in chunks.
    generator: Iterator[Any] | None = None
    finishing: bool = False  # The generator's end is the task's end.
    notes: Output | None = None  # From chunks that had nothing else; they go with the next.
    queued: bool = True
    started: bool = False
    over: bool = False
    parked: bool = False
    sent: int = 0  # These four count units of a stream's window.
    acked: int = 0
    consumed: int = 0
    confirmed: int = 0


def with_notes(value: Any, earlier: Output | None) -> Output:
    output = value if type(value) is Output else Output(value)
    earlier = earlier or Output(None)
    meta, params = {**earlier.meta, **output.meta}, {**earlier.params, **output.params}
    return Output(output.value, meta, params)


def replay(value: m.Value | None, leases: Leases) -> Iterator[Fed]:
    if isinstance(value, m.Chunks):
        yield from (Fed(part, leases) for part in value.parts)
        yield Fed(value.notes, leases, last=True)
    else:
        assert isinstance(value, m.Payload)
        yield Fed(value, leases)
        yield Fed(None, leases, last=True)
