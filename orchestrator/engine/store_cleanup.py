"""The orchestrator's part in users' own connectors: it deletes what nobody needs any more."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from itertools import count
from queue import SimpleQueue

from orchestrator.config.graph import Pipeline
from orchestrator.connectors import stores
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.process import start_thread
from orchestrator.engine.workers.replicas import Replica, store_specs
from orchestrator.transport.fragments import payload_buffers
from orchestrator.wire import messages as m

_CLOSE_S = 10.0


class _Claim:
    """To the scheduler it is a lease like any other."""

    size = 0

    def __init__(self, offset: int) -> None:
        self.offset = offset


class Stored:
    def __init__(self, pipeline: Pipeline, prefix: str) -> None:
        from orchestrator.worker.loading import resolve

        self._specs = {prefix + name: spec for name, spec in store_specs(pipeline).items()}
        stores.open_connectors(self._specs, partial(resolve, beside=pipeline.folder))
        self._slots = count(-1, -1)
        self._kept: dict[weakref.ref[_Claim], m.Span] = {}
        self._unwanted = SimpleQueue[weakref.ref[_Claim] | None]()
        self._thread = start_thread(self._delete, "omni-stores")

    def before(
        self, on_report: Callable[..., None], replica: Replica, report: m.Report, now: float
    ) -> None:
        """Claim what a report has put. Even a cancelled request's must be deleted."""
        claims = []
        for span in payload_buffers(report.messages):
            if isinstance(span, m.Span) and span.store is not None:
                span.slot = next(self._slots)
                claims.append(claim := _Claim(span.slot))
                self._kept[weakref.ref(claim, self._unwanted.put)] = span
        if claims and replica.worker is not None:
            replica.worker.adopt(report, claims)
        on_report(replica, report, now)

    def close(self) -> None:
        for claim in list(self._kept):
            self._unwanted.put(claim)
        self._unwanted.put(None)
        self._thread.join(_CLOSE_S)
        for name in self._specs:
            stores.OPEN.pop(name, None)

    def _delete(self) -> None:
        while (claim := self._unwanted.get()) is not None:
            if (span := self._kept.pop(claim, None)) is not None:
                try:
                    stores.OPEN[span.store or ""].delete(span.key)
                except Exception:
                    log.exception("a connector's delete raised")
