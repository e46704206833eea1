"""Results on standard output; progress, logs and whatever stages print on standard error."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from orchestrator.batch.control_characters import escape_controls
from orchestrator.errors import OmniError
from orchestrator.redaction import redact
from orchestrator.worker import debugger

_LOGGED_BAR_INTERVAL_S = 30


def table(rows: Sequence[Sequence[str]]) -> str:
    """The rows as indented lines, with their columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    return "\n".join(f"  {line}".rstrip() for line in lines)


class Console:
    """Writes to the terminal from any thread, without tearing the progress bar."""

    def __init__(self, out: TextIO, err: TextIO) -> None:
        self._out, self._err = out, err
        self._out_is_terminal = out.isatty()
        self._lock = threading.RLock()  # Workers' lines and logs come from other threads.
        self._bar: Any = None
        self._unfinished = ""  # A relayed line that has not ended. It waits while the bar is shown.
        self.listening = True  # False once the reader of standard output has gone.

    def result(self, text: str) -> None:
        self.results([text])

    def results(self, texts: Iterable[str]) -> None:
        """Print each as a line on standard output."""
        if not self.listening:
            return
        try:
            for text in texts:
                if self._out_is_terminal:
                    self._write_around_bar(self._out, escape_controls(text) + "\n")
                else:
                    self._out.write(text + "\n")
            self._out.flush()
        except OSError as error:
            self.listening = False
            if not isinstance(error, BrokenPipeError):
                raise OmniError(f"Standard output cannot be written: {error.strerror}.") from None

    def say(self, text: str) -> None:
        """Print a line on standard error, with secrets hidden."""
        with suppress(OSError):  # A closed terminal must not stop the run.
            self._write_around_bar(self._err, escape_controls(redact(text)) + "\n")

    def relay(self, text: str) -> None:
        """Print what a stage or a library has printed. Their progress bars need a bare \\r."""
        with self._lock:
            text, self._unfinished = self._unfinished + escape_controls(text, keep="\r"), ""
            if self._shown_bar is not None:
                lines, end, self._unfinished = text.rpartition("\n")
                text = lines + end
            if text:
                self._write_around_bar(self._err, redact(text))

    def _write_around_bar(self, stream: TextIO, text: str) -> None:
        with self._lock:
            if (bar := self._shown_bar) is not None:
                bar.clear(nolock=True)
            stream.write(text)
            stream.flush()
            if bar is not None:
                bar.refresh(nolock=True)

    @property
    def _shown_bar(self) -> Any:
        return None if debugger.prompt.locked() else self._bar

    @contextmanager
    def progress(self, total: int, done: int) -> Iterator[Any]:
        """A tqdm bar. On a terminal it stays below everything else that is printed."""
        from orchestrator.api.progress import ProgressBar

        ProgressBar.set_lock(self._lock)
        live = self._err.isatty()
        with ProgressBar(
            total=total,
            initial=done,
            unit="prompt",
            postfix={"failed": 0},
            file=self._err if live else _LineWriter(self),
            miniters=1,
            mininterval=0.1 if live else _LOGGED_BAR_INTERVAL_S,
            dynamic_ncols=live,
        ) as bar:
            self._bar = bar if live else None
            try:
                yield bar
            finally:
                with self._lock:
                    with suppress(OSError):
                        self.relay("\n" if self._unfinished else "")
                    self._bar = None


class _LineWriter:
    """A stream that prints each write as a line: a log record, or a progress bar in a log file."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def write(self, text: str) -> None:
        if text := text.strip():
            self._console.say(text)

    def flush(self) -> None:
        pass


class _Relay:
    """Replaces both `sys.stdout` and `sys.stderr`, and writes through `Console.relay`."""

    def __init__(self, console: Console, stream: TextIO) -> None:
        self._console, self._stream = console, stream

    def write(self, text: str) -> int:
        self._console.relay(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self._console.relay("".join(lines))

    def isatty(self) -> bool:
        """False, as in a worker process, so that libraries print no colour codes."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def open_console() -> Iterator[Console]:
    """Keeps standard output for results: all else that is written to it goes to standard error."""
    with ExitStack() as stack:
        nowhere = stack.enter_context(open(os.devnull, "w"))
        out, err = sys.stdout or nowhere, sys.stderr or nowhere
        if (out, err) == (sys.__stdout__, sys.__stderr__):
            out = stack.enter_context(_take_descriptor(out, err))
        console = Console(out, err)
        relay: Any = _Relay(console, err)
        stack.enter_context(redirect_stdout(relay))
        stack.enter_context(redirect_stderr(relay))
        logger, notices = logging.getLogger("omni_run"), logging.StreamHandler(_LineWriter(console))
        logger.addHandler(notices)
        stack.callback(logger.removeHandler, notices)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        yield console


@contextmanager
def _take_descriptor(out: TextIO, err: TextIO) -> Iterator[TextIO]:
    """Point descriptor 1 at standard error, and yield a stream to the real standard output.

    An inline stage's C code and child processes write to the descriptor, not to `sys.stdout`.
    """
    out.flush()
    kept = os.fdopen(os.dup(out.fileno()), "w", encoding=out.encoding, errors="backslashreplace")
    os.dup2(err.fileno(), out.fileno())
    try:
        yield kept
    finally:
        with suppress(OSError):
            out.flush()
        os.dup2(kept.fileno(), out.fileno())
        with suppress(OSError):  # Closing flushes, which fails if the pipe has no reader.
            kept.close()
