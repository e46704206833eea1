"""Ctrl-C and its like. The first becomes a `KeyboardInterrupt` that never lands in the middle of
a write. The second ends the process, which costs the folder and the workers no more than a kill.
"""

from __future__ import annotations

import os
import signal
import threading
from contextlib import suppress
from time import monotonic
from typing import Any

INTERRUPTED = 130
_ECHO_S = 0.05  # Wrappers such as `timeout` send one signal twice: to us, and to our group.


class Interrupts:
    def __init__(self) -> None:
        self._before: dict[int, Any] = {}
        self._first_at: float | None = None
        self.held = _Hold()
        """A block that the first signal waits for."""

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in signal.Signals:
            # A closed terminal, and Ctrl-Break on Windows. Under `nohup` the first stays ignored.
            also = number.name in ("SIGHUP", "SIGBREAK") and not signal.getsignal(number)
            if also or number.name in ("SIGINT", "SIGTERM"):
                self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, *_: object) -> None:
        if self._first_at is None:
            self._first_at = monotonic()
            self.held.interrupt()
        elif monotonic() - self._first_at > _ECHO_S:
            with suppress(OSError):
                os.write(2, b"\nomni-run: stopped at once. Finished results are kept.\n")
            os._exit(INTERRUPTED)


class _Hold:
    def __init__(self) -> None:
        self._depth = 0
        self._pending = False

    def interrupt(self) -> None:
        if not self._depth:
            raise KeyboardInterrupt
        self._pending = True

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, failure: object, *_: object) -> None:
        self._depth -= 1
        if self._pending and not self._depth and failure is None:
            self._pending = False
            raise KeyboardInterrupt
