"""Reports failed workers to the log and to the user's `on_failure` callbacks."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.redaction import redact

log = logging.getLogger("omni_run")


@dataclass(frozen=True)
class WorkerFailure:
    """A worker has died, hung or failed to start again."""

    stage_id: int
    name: str
    replica: int
    pid: int | None
    message: str
    given_up: bool
    """True if the replica has used up `max_restarts`, and stays down."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", redact(self.message))


class FailureNotifier:
    """Runs the callbacks in order, off the loop's thread, so they may block or use the engine."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[WorkerFailure], object]] = []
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
        for callback in list(self.callbacks):
            try:
                callback(failure)
            except Exception:
                log.exception("an on_failure callback raised")
