"""Writes files on a thread of its own, so that a slow or full disk never holds up a request.

What the disk does not take in time is dropped, in whole pieces, and the user is told.
"""

from __future__ import annotations

import logging
import os
import threading
from contextlib import suppress
from queue import SimpleQueue

from orchestrator.errors import ConfigError

BACKLOG_BYTES = 32 * 2**20
_GATHER_S = 0.05  # A write for each turn of the engine's loop would compete with it for the GIL.
_STALLED_S = 5.0
_WRITE_BYTES = 2**20
log = logging.getLogger("omni_run")


class BackgroundWriter:
    def __init__(self, keyword: str, path: str, flags: int) -> None:
        """`keyword` is the setting that gave the path, for the error if it cannot be opened."""
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            # Without O_NONBLOCK, opening a pipe that nobody reads would wait for ever.
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | flags, 0o666)
        except OSError as error:
            reason = f"{path} cannot be written: {error.strerror}"
            raise ConfigError(f"{keyword}: {reason}. Give another path.") from None
        os.set_blocking(self._fd, True)
        self._path = path
        self._pieces = SimpleQueue[bytes]()  # An empty piece only wakes the thread.
        self._queued_bytes = self._written_bytes = 0  # Each is changed by one thread only.
        self._dropping = self._broken = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="omni-writer", daemon=True)
        self._thread.start()

    def write(self, piece: bytes, vital: bool = False) -> None:
        """Queue a piece. A `vital` one is small, and is kept however far the disk is behind."""
        if self._broken or not piece:
            return
        if vital or self._queued_bytes - self._written_bytes < BACKLOG_BYTES:
            self._queued_bytes += len(piece)
            self._pieces.put(piece)
        elif not self._dropping:
            self._dropping = True
            log.warning("%s will have gaps: its disk is too slow.", self._path)

    def close(self) -> None:
        """Wait for the rest to be written, for as long as the disk makes progress."""
        self._closing.set()
        self._pieces.put(b"")
        written = None
        while self._thread.is_alive() and written != self._written_bytes:
            written = self._written_bytes
            self._thread.join(_STALLED_S)
        if self._thread.is_alive():
            log.warning("%s is incomplete: its disk does not answer.", self._path)

    def _run(self) -> None:
        try:
            while not (self._closing.is_set() and self._pieces.empty()):
                first = self._pieces.get()
                self._closing.wait(_GATHER_S)
                rest = [self._pieces.get() for _ in range(self._pieces.qsize())]
                left = memoryview(b"".join([first, *rest]))
                while left:
                    count = os.write(self._fd, left[:_WRITE_BYTES])
                    self._written_bytes += count
                    left = left[count:]
        except OSError as error:
            self._broken, self._pieces = True, SimpleQueue()
            log.warning("%s ends here: %s. The run goes on.", self._path, error.strerror)
        with suppress(OSError):
            os.close(self._fd)
