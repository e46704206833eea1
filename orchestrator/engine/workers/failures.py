"""Reports failed workers to the log and to the user's `on_failure` callbacks."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from orchestrator.engine.status import WorkerFailure

log = logging.getLogger("omni_run")


class FailureNotifier:
    """Runs the callbacks in order, off the loop's thread, so they may block or use the engine."""

    def __init__(self, callbacks: list[Callable[[WorkerFailure], object]]) -> None:
        self._callbacks = callbacks
        self._last: threading.Thread | None = None

    def notify(self, failure: WorkerFailure) -> None:
        self._last = threading.Thread(
            target=self._call, args=(failure, self._last), name="omni-on-failure", daemon=True
        )
        self._last.start()

    def _call(self, failure: WorkerFailure, previous: threading.Thread | None) -> None:
        log.warning("%s", failure.message)
        if previous is not None:
            previous.join()
        for callback in list(self._callbacks):
            try:
                callback(failure)
            except Exception:
                log.exception("an on_failure callback raised")
