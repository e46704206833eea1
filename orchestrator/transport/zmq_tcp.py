"""The orchestrator's end of the workers that connect over TCP."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import msgspec

from orchestrator.connectors.arena import Lease
from orchestrator.connectors.pool import Pool
from orchestrator.engine.cluster.validation import vet
from orchestrator.engine.workers.replicas import Replica
from orchestrator.scheduler.dispatch import adopt
from orchestrator.transport import curve
from orchestrator.transport.fragments import (
    Assembler,
    Blob,
    HeapLanding,
    Landing,
    Malformed,
    Parcel,
    rewrite,
)
from orchestrator.transport.tcp_port import Port
from orchestrator.wire import messages as m

_FRAGMENTS_AT_ONCE = 8  # Then the loop does other work.
_ENCODE = msgspec.msgpack.Encoder().encode
_DECODE = msgspec.msgpack.Decoder(m.Report).decode
# msgspec raises TypeError for a key that can't be hashed; older ones believe a stated length.
UNREADABLE = (
    ValueError,
    msgspec.DecodeError,
    TypeError,
    OverflowError,
    RecursionError,
    MemoryError,
)

OnReport = Callable[[Replica, m.Report, float], None]


class Lines:
    def __init__(self, port: Port, pool: Pool) -> None:
        self.port = port
        self.pool = pool
        self.by_token: dict[bytes, TcpLine] = {}
        self.behind: dict[_Outlet, None] = {}
        self.retired = deque[bytes](maxlen=256)  # Their frames may still be on the way.

    def open(
        self, replica: Replica, shares_memory: bool, on_break: Callable[[], None] | None = None
    ) -> TcpLine:
        """If the line breaks its worker is killed, unless `on_break` sees to that."""
        line = TcpLine(self, replica, shares_memory, on_break)
        self.by_token[line.token] = line
        return line

    def on_frame(self, name: bytes, frame: memoryview, on_report: OnReport, now: float) -> None:
        if (line := self.by_token.get(name[1:])) is None or line.broken:
            if line is not None or name[1:] in self.retired:
                self.port.counts["late"] += 1
            else:
                self.port.count("dropped", ": it came from no worker that is at work")
            return
        try:
            report = line.take(name[:1], frame)
        except UNREADABLE as error:
            # What it meant is lost, so its requests must run again.
            self.port.count("dropped", f": {error!s:.200}")
            line.give_up()
            return
        if report is not None:
            on_report(line.replica, report, now)

    def flush(self) -> bool:
        """Send some more of what is large, and say whether any is left."""
        for outlet in list(self.behind):
            outlet.flush()
        return bool(self.behind)

    def close(self) -> None:
        for line in list(self.by_token.values()):
            line.close()


class TcpLine:
    def __init__(
        self,
        lines: Lines,
        replica: Replica,
        shares_memory: bool,
        on_break: Callable[[], None] | None,
    ) -> None:
        self._on_break = on_break
        self.token = os.urandom(16)
        self.replica = replica
        self.broken = False
        self.lines = lines
        self._epoch = replica.worker_id
        self._read = None if shares_memory else lines.pool.arena.peek
        self._outlets = {kind: _Outlet(self, kind) for kind in (curve.INBOX, curve.CONTROL)}
        self._assembler = Assembler(self._land)

    @property
    def settings(self) -> dict[str, Any]:
        port = self.lines.port
        return {"address": port.endpoint, "keys": port.keys.for_client(), "token": self.token.hex()}

    def launched(self) -> None:
        pass

    def send(self, inbox: list[m.ToWorker], control: list[m.ToWorker]) -> None:
        for kind, messages in ((curve.CONTROL, control), (curve.INBOX, inbox)):
            if messages and self._outlets:
                blob = Blob(self._read)
                self._outlets[kind].put(blob.frames(_ENCODE(rewrite(messages, blob.take))))

    def take(self, kind: bytes, frame: memoryview) -> m.Report | None:
        if kind in self._outlets and not frame:
            self._outlets[kind].open()
            return None
        if kind != curve.REPORTS:
            raise Malformed("a frame came on the wrong connection")
        if (arrival := self._assembler.feed(frame)) is None:
            return None
        report: m.Report = _DECODE(arrival.header)
        report.messages = arrival.restore(report.messages)
        if (worker := self.replica.worker) is not None:
            if isinstance(arrival.landing, _SlotLanding):
                adopt(worker, report, [arrival.landing.lease])
            vet(report, worker, shares_memory=self._read is None)
        return report

    def give_up(self) -> None:
        self.broken = True
        if self.replica.worker_id == self._epoch and self.replica.handle is not None:
            (self._on_break or self.replica.handle.kill)()

    def close(self) -> None:
        if self.lines.by_token.pop(self.token, None) is not None:
            self.lines.retired.append(self.token)
        for outlet in self._outlets.values():
            self.lines.behind.pop(outlet, None)
        self._outlets.clear()
        self._read = None
        self._assembler = Assembler()  # A blob that was on its way holds a slot.

    def _land(self, size: int) -> Landing:
        """In shared memory, local readers get it with no further copy."""
        pool = self.lines.pool  # The portable one is on a disk, which may fill halfway.
        lease = pool.take(size) if pool.spec.views and self.replica.worker is not None else None
        return HeapLanding(size) if lease is None else _SlotLanding(lease)


class _SlotLanding:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease

    def write(self, at: int, data: memoryview) -> None:
        self.lease.arena.write(self.lease.offset + at, data)

    def parcel(self, start: int, length: int) -> Parcel:
        return m.Span(self.lease.offset, self.lease.offset + start, length)


class _Outlet:
    """One connection to a worker. Frames wait here until it has connected, and for their turn."""

    def __init__(self, line: TcpLine, kind: bytes) -> None:
        self._line = line
        self._name = kind + line.token
        self._is_open = False
        self._waiting = deque[Iterator[bytes | memoryview]]()

    def open(self) -> None:
        self._is_open = True
        self.flush()

    def put(self, frames: Iterator[bytes | memoryview]) -> None:
        self._waiting.append(frames)
        if self._is_open:
            self.flush()

    def flush(self) -> None:
        lines, budget = self._line.lines, _FRAGMENTS_AT_ONCE
        while self._waiting and budget:
            for frame in islice(self._waiting[0], budget):
                budget -= 1
                if not lines.port.send(self._name, frame):
                    self._waiting.clear()
                    self._is_open = False
                    self._line.give_up()
                    break
            else:
                if budget:
                    self._waiting.popleft()
        if self._waiting:
            lines.behind[self] = None
        else:
            lines.behind.pop(self, None)
