"""Turns an exception of a stage into text that can be sent, and says whose fault it is."""

from __future__ import annotations

import signal
import traceback
from pathlib import Path
from typing import Literal

import msgspec

from orchestrator.errors import ConfigError, InvalidRequest, RequestFailed
from orchestrator.redaction import redact
from orchestrator.wire.codec import CodecError
from orchestrator.wire.messages import Failed, StartFailed, Usage
from orchestrator.worker.logs import log

_OUR_FRAMES = (str(Path(__file__).parent.parent), "<frozen")
_CODES_A_STAGE_MAY_RAISE = ("invalid_request", "stage_error", "timeout", "overloaded")


class WorkerStopped(BaseException):
    """The worker has been told to stop."""


class MissingPackage(ConfigError):
    """The code needs a package that is not installed."""


class MissingName(InvalidRequest):
    """A template reads a name that is not there. It may be a typo, so it never becomes a drop."""


class ErrorInfo(msgspec.Struct, array_like=True):
    """An exception as text, with no secrets in it and no reference to the stage's frames."""

    code: str
    message: str  # For the request's caller.
    summary: str  # The exception's type and text.
    traceback: str = ""
    foreseen: bool = False  # The message explains it, so the caller gets no traceback.
    blame: Literal["config", "missing", "stage"] = "stage"  # If it happened at start-up.
    droppable: bool = True  # Whether `on_error: drop` applies to it.

    @property
    def type_name(self) -> str:
        return self.summary.partition(":")[0]

    def to_failed(self, attempt_id: int, shared: bool, usage: Usage | None = None) -> Failed:
        if shared:
            # The error's text may quote any of the requests, and their callers may be strangers.
            text = f"{self.type_name} in a call shared with other requests; the log has its text"
            return Failed(attempt_id, self.code, text, "", True, usage)
        details = "" if self.foreseen else self.traceback
        return Failed(attempt_id, self.code, self.message, details, False, usage, self.droppable)

    def to_start_failed(self) -> StartFailed:
        if self.blame == "stage":
            return StartFailed("stage", self.summary, self.traceback)
        return StartFailed(self.blame, self.summary.partition(": ")[2])

    def log(self) -> None:
        """For an error whose text no caller is given."""
        log.warning("%s", self.traceback.rstrip() or self.summary)


class RankError(Exception):
    """A call failed on some ranks of a group, or did not end the same way on all."""

    def __init__(self, info: ErrorInfo) -> None:
        super().__init__(f"{info.summary}\n{info.traceback}".rstrip())
        self.info = info


def describe_error(error: BaseException, always_trace: bool = True) -> ErrorInfo:
    """Without `always_trace`, a foreseen error gets no traceback, which is slow to format."""
    if isinstance(error, RankError):
        return error.info
    try:
        text = sendable(str(error))
    except Exception:  # Its own __str__ is broken.
        text = ""
    summary = f"{type(error).__name__}: {text}".removesuffix(": ")
    if isinstance(error, InvalidRequest):
        info = ErrorInfo("invalid_request", text, summary, foreseen=True)
        info.droppable = not isinstance(error, MissingName)
    elif isinstance(error, RequestFailed) and error.code in _CODES_A_STAGE_MAY_RAISE:
        code, message = sendable(error.code), sendable(str(error.message))
        info = ErrorInfo(code, message, summary, foreseen=True)
    elif isinstance(error, CodecError):
        info = ErrorInfo("stage_error", text, summary, foreseen=True)
    else:
        info = ErrorInfo("stage_error", summary, summary)
    if isinstance(error, ConfigError):
        info.blame = "missing" if isinstance(error, MissingPackage) else "config"
    if always_trace or not info.foreseen:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OUR_FRAMES):
            frames = frames.tb_next
        info.traceback = sendable("".join(traceback.format_exception(type(error), error, frames)))
    return info


def describe_exit(status: int) -> str:
    """How a process with this `returncode` ended, in words that follow "its worker"."""
    if status >= 0:
        return f"exited with code {status}"
    name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
    why = ", sent by a user or for being out of memory" if name == "SIGKILL" else ""
    return f"was killed by {name}{why}"


def sendable(text: str) -> str:
    """Without this host's secrets, and without surrogates, which msgpack can't encode."""
    return redact(text).encode(errors="backslashreplace").decode()
