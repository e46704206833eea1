"""Whatever a worker prints goes to standard error, where results never do.

A worker is unbuffered, so that a crash loses none of its words, and `print` then writes word by
word. Lines are put together here, so that no other output comes between their parts.
"""

from __future__ import annotations

import codecs
import sys
from contextlib import suppress
from time import monotonic
from typing import IO

from orchestrator.redaction import redact
from orchestrator.transport.poller import wait_readable

_READ_BYTES = 65536
_LONGEST_LINE = 1 << 20
_PATIENCE_S = 1.0  # For a line's end, since one such as "Loading... " has none for a while.
_TAIL_CHARACTERS = 2000
_TAIL_LINES = 10


class Relay:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._tail = ""

    def last_lines(self) -> list[str]:
        return self._tail.strip().splitlines()[-_TAIL_LINES:]

    def run(self) -> None:
        """Until the pipe ends."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        held, due = "", 0.0
        with self._pipe:
            while data := self._pipe.read(_READ_BYTES):
                text = decoder.decode(data)
                self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
                if not held or "\n" in text:
                    due = monotonic() + _PATIENCE_S
                lines, end, held = (held + text).rpartition("\n")
                _show(lines + end)
                at_once = "\r" in held or len(held) > _LONGEST_LINE  # A bar redraws its one line.
                if held and (at_once or not self._more_comes_before(due)):
                    _show(held)
                    held = ""
        _show(held)

    def _more_comes_before(self, due: float) -> bool:
        if sys.platform == "win32":  # It can wait only for sockets.
            return False
        return bool(wait_readable([self._pipe.fileno()], max(0.0, due - monotonic())))


def _show(text: str) -> None:
    if text:
        with suppress(OSError, ValueError, AttributeError):  # Closed, or there is none.
            sys.stderr.write(redact(text))
            sys.stderr.flush()
