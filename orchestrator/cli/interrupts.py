"""Handles Ctrl-C, SIGTERM and a closed terminal.

The first signal raises `KeyboardInterrupt`, but never in the middle of a write to the output
folder. The second ends the process at once, which the folder and the workers survive as they
survive `kill -9`.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic

INTERRUPTED = 130
_DUPLICATE_S = 0.05  # Wrappers such as `timeout` send one signal twice: to us, and to our group.


class Interrupts(ExitStack):
    """Installs the signal handlers. Leaving its `with` block restores the previous ones."""

    def __init__(self) -> None:
        super().__init__()
        self._first_at: float | None = None
        self._deferring = self._pending = False
        if threading.current_thread() is not threading.main_thread():
            return  # Only the main thread can set handlers.
        for number in signal.Signals:
            # A closed terminal, and Ctrl-Break on Windows. Under `nohup`, SIGHUP stays ignored.
            also = number.name in ("SIGHUP", "SIGBREAK") and not signal.getsignal(number)
            if also or number.name in ("SIGINT", "SIGTERM"):
                self.callback(signal.signal, number, signal.signal(number, self._handle))

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A first signal that arrives during this block raises only once the block has ended."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt

    def _handle(self, *_: object) -> None:
        if self._first_at is None:
            self._first_at, self._pending = monotonic(), self._deferring
            if not self._deferring:
                raise KeyboardInterrupt
        elif monotonic() - self._first_at > _DUPLICATE_S:
            with suppress(OSError):
                os.write(2, b"\nomni-run: stopped at once. Finished results are kept.\n")
            os._exit(INTERRUPTED)
