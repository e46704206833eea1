"""Copies a worker's output to this process's standard error, with secrets redacted.

A worker runs unbuffered, so that a crash loses no output, and `print` then writes a line in several
pieces. The relay joins them again, so that lines from different workers don't interleave.
"""

from __future__ import annotations

import codecs
import sys
from contextlib import suppress
from time import monotonic
from typing import IO

from orchestrator.redaction import redact
from orchestrator.transport.sockets import wait_readable

_READ_BYTES = 65536
_LONGEST_LINE = 1 << 20
_LINE_END_WAIT_S = 1.0  # After this, an unfinished line such as "Loading... " is shown as it is.
_TAIL_CHARACTERS = 2000
_TAIL_LINES = 10


class OutputRelay:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._tail = ""

    def last_lines(self) -> list[str]:
        return self._tail.strip().splitlines()[-_TAIL_LINES:]

    def run(self) -> None:
        """Copy output until the pipe closes."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        partial, due = "", 0.0
        with self._pipe:
            while data := self._pipe.read(_READ_BYTES):
                text = decoder.decode(data)
                self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
                if not partial or "\n" in text:
                    due = monotonic() + _LINE_END_WAIT_S
                lines, end, partial = (partial + text).rpartition("\n")
                _show(lines + end)
                at_once = "\r" in partial or len(partial) > _LONGEST_LINE  # "\r": a progress bar.
                if partial and (at_once or not self._more_comes_before(due)):
                    _show(partial)
                    partial = ""
        _show(partial)

    def _more_comes_before(self, due: float) -> bool:
        if sys.platform == "win32":  # There, `select` takes only sockets.
            return False
        return bool(wait_readable([self._pipe.fileno()], due - monotonic()))


def _show(text: str) -> None:
    if text:
        with suppress(OSError, ValueError, AttributeError):  # Standard error is closed, or None.
            sys.stderr.write(redact(text))
            sys.stderr.flush()
