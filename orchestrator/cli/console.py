"""Results on standard output; progress, logs and whatever stages print on standard error."""

from __future__ import annotations

import logging
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from orchestrator.errors import OmniError
from orchestrator.redaction import redact

# What a terminal would obey rather than show. Tabs and line ends are harmless.
_COMMANDS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_CONTROLS = re.compile(f"\r(?!\n)|{_COMMANDS.pattern}")
_LOGGED_BAR_INTERVAL_S = 30


def inert(text: str) -> str:
    return text if text.isprintable() else _CONTROLS.sub(_spelled, text)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def _spelled(found: re.Match[str]) -> str:
    return f"\\x{ord(found[0]):02x}"


class Console:
    def __init__(self, out: TextIO, err: TextIO) -> None:
        self._out, self._err = out, err
        self._out_is_terminal = out.isatty()
        self._lock = threading.RLock()  # Workers' lines and logs come from other threads.
        self._bar: Any = None
        self._unfinished = ""  # A line of others' output, which waits while the bar is shown.
        self.listening = True  # False once the reader of standard output has gone.

    def result(self, text: str) -> None:
        if not self.listening:
            return
        try:
            if self._out_is_terminal:
                self._write_around_bar(self._out, inert(text) + "\n")
            else:
                self._out.write(text + "\n")
                self._out.flush()
        except OSError as error:
            self.listening = False
            if not isinstance(error, BrokenPipeError):
                raise OmniError(f"Standard output cannot be written: {error.strerror}.") from None

    def say(self, text: str) -> None:
        with suppress(OSError):  # A run outlives whoever was watching it.
            self._write_around_bar(self._err, inert(redact(text)) + "\n")

    def relay(self, text: str) -> None:
        """What stages and libraries print, which may quote a prompt. Their bars need a bare \\r."""
        with self._lock:
            text, self._unfinished = self._unfinished + _COMMANDS.sub(_spelled, text), ""
            if self._bar is not None:
                lines, end, self._unfinished = text.rpartition("\n")
                text = lines + end
            if text:
                self._write_around_bar(self._err, redact(text))

    def _write_around_bar(self, stream: TextIO, text: str) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.clear(nolock=True)
            stream.write(text)
            stream.flush()
            if self._bar is not None:
                self._bar.refresh(nolock=True)

    @contextmanager
    def progress(self, total: int, done: int) -> Iterator[Any]:
        """A tqdm bar. On a terminal it stays below everything else that is printed."""
        from tqdm import tqdm

        tqdm.set_lock(self._lock)  # Its default is a semaphore between processes.
        live = self._err.isatty()
        with tqdm(
            total=total,
            initial=done,
            unit="prompt",
            postfix={"failed": 0},
            file=self._err if live else _Log(self),
            miniters=1,
            mininterval=0.1 if live else _LOGGED_BAR_INTERVAL_S,
            dynamic_ncols=live,
        ) as bar:
            self._bar = bar if live else None
            try:
                yield bar
            finally:
                with self._lock, suppress(OSError):
                    try:
                        self.relay("\n" if self._unfinished else "")
                    finally:
                        self._bar = None


class _Log:
    """Gives each state of the bar a line of its own, as a log file has no way to redraw one."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def write(self, text: str) -> None:
        if text := text.strip():
            self._console.say(text)

    def flush(self) -> None:
        pass


class _Relay:
    """Stands in for both `sys.stdout` and `sys.stderr`."""

    def __init__(self, console: Console, stream: TextIO) -> None:
        self._console, self._stream = console, stream

    def write(self, text: str) -> int:
        self._console.relay(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self._console.relay("".join(lines))

    def isatty(self) -> bool:
        """As in a worker, so that libraries leave out their colours."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Notices(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.say(self.format(record))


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
        logger, notices = logging.getLogger("omni_run"), _Notices(console)
        logger.addHandler(notices)
        stack.callback(logger.removeHandler, notices)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        yield console


@contextmanager
def _take_descriptor(out: TextIO, err: TextIO) -> Iterator[TextIO]:
    """An inline stage's C code and child processes write to the descriptor, not to sys.stdout."""
    out.flush()
    kept = os.fdopen(os.dup(out.fileno()), "w", encoding=out.encoding, errors="backslashreplace")
    os.dup2(err.fileno(), out.fileno())
    try:
        yield kept
    finally:
        with suppress(OSError):
            out.flush()
        os.dup2(kept.fileno(), out.fileno())
        with suppress(OSError):  # It still holds what a closed pipe refused.
            kept.close()
