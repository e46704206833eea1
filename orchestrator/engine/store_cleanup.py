"""Deletes values from users' own connectors when no request needs them any more.

Each stored value gets a stand-in for a lease on shared memory. The scheduler holds that for as long
as it needs the value, and when its last reference goes, a thread here calls `Connector.delete`.
"""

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


class _StoredValue:
    size = 0

    def __init__(self, offset: int) -> None:
        self.offset = offset


class StoreCleaner:
    def __init__(self, pipeline: Pipeline, prefix: str) -> None:
        from orchestrator.worker.loader import resolve

        self._specs = {prefix + name: spec for name, spec in store_specs(pipeline).items()}
        stores.open_connectors(self._specs, partial(resolve, beside=pipeline.folder))
        self._slots = count(-1, -1)
        self._spans: dict[weakref.ref[_StoredValue], m.Span] = {}
        self._released = SimpleQueue[weakref.ref[_StoredValue] | None]()
        self._thread = start_thread(self._delete, "omni-stores")

    def track(
        self, on_report: Callable[..., None], replica: Replica, report: m.Report, now: float
    ) -> None:
        """Track the values that a report has stored, a cancelled request's too, and pass it on."""
        values = []
        for span in payload_buffers(report.messages):
            if isinstance(span, m.Span) and span.store is not None:
                span.slot = next(self._slots)
                values.append(value := _StoredValue(span.slot))
                self._spans[weakref.ref(value, self._released.put)] = span
        if values and replica.worker is not None:
            replica.worker.adopt(report, values)
        on_report(replica, report, now)

    def close(self) -> None:
        for value in list(self._spans):
            self._released.put(value)
        self._released.put(None)
        self._thread.join(_CLOSE_S)
        for name in self._specs:
            stores.OPEN.pop(name, None)

    def _delete(self) -> None:
        while (value := self._released.get()) is not None:
            if (span := self._spans.pop(value, None)) is not None:
                try:
                    stores.OPEN[span.store or ""].delete(span.key)
                except Exception:
                    log.exception("a connector's delete raised")
