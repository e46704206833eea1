"""Turns what a stage raised into words for its caller, and says whose fault it is."""

from __future__ import annotations

import logging
import traceback
from pathlib import Path
from typing import Literal

import msgspec

from orchestrator.errors import ConfigError, InvalidRequest, RequestFailed
from orchestrator.redaction import redact
from orchestrator.wire.codec import CodecError
from orchestrator.wire.messages import Failed, StartFailed
from orchestrator.worker.loading import MissingPackage

_OUR_CODE = str(Path(__file__).parent.parent)
_STAGE_CODES = ("invalid_request", "stage_error", "timeout", "overloaded")
log = logging.getLogger("omni_run")


class Stopped(BaseException):
    """The worker has been told to end."""


class Fault(msgspec.Struct, array_like=True):
    """An error in words, as one rank of a group tells it to another."""

    code: str
    message: str  # For a caller; `summary` always names the error's type.
    summary: str
    traceback: str
    blame: Literal["config", "missing", "stage"]

    @property
    def kind(self) -> str:
        """The error's type, without its text."""
        return self.summary.partition(":")[0]

    def failed(self, attempt_id: int, shared: bool) -> Failed:
        if shared:
            # The error's text may quote any of the requests, and their callers may be strangers.
            message = f"{self.kind} in a call shared with other requests; the log has its text"
            return Failed(attempt_id, self.code, message, shared=True)
        details = self.traceback if self.code == "stage_error" else ""
        return Failed(attempt_id, self.code, self.message, details)

    def log(self) -> None:
        """For an error whose text no caller is given."""
        log.warning("%s", self.traceback.rstrip() or self.summary)

    def start_failed(self) -> StartFailed:
        if self.blame == "stage":
            return StartFailed("stage", self.summary, self.traceback)
        return StartFailed(self.blame, self.message)


class RankError(Exception):
    """The ranks of a group did not all fare alike in a call."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(f"{fault.summary}\n{fault.traceback}".rstrip())
        self.fault = fault


def fault(error: BaseException) -> Fault:
    if isinstance(error, RankError):
        return error.fault
    failed = failure(0, error, shared=False)
    found = Fault(failed.code, failed.message, summary(error), trace(error), "stage")
    if isinstance(error, ConfigError):
        found.message = _text(str(error))
        found.blame = "missing" if isinstance(error, MissingPackage) else "config"
    return found


def failure(attempt_id: int, error: BaseException, shared: bool) -> Failed:
    if shared or isinstance(error, RankError):
        return fault(error).failed(attempt_id, shared)
    if isinstance(error, InvalidRequest):
        return Failed(attempt_id, "invalid_request", _text(str(error)))
    if isinstance(error, RequestFailed) and error.code in _STAGE_CODES:
        code = _text(error.code)
        return Failed(attempt_id, code, _text(str(error.message)))
    if isinstance(error, CodecError):
        return Failed(attempt_id, "stage_error", _text(str(error)))
    return Failed(attempt_id, "stage_error", summary(error), trace(error))


def summary(error: BaseException) -> str:
    if isinstance(error, RankError):
        return error.fault.summary
    try:
        return _text(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:  # Its own __str__ is broken.
        return type(error).__name__


def trace(error: BaseException) -> str:
    """The traceback from the first frame that is not ours."""
    if isinstance(error, RankError):
        return error.fault.traceback
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(
        (_OUR_CODE, "<frozen")
    ):
        frames = frames.tb_next
    return _text("".join(traceback.format_exception(type(error), error, frames)))


def _text(text: str) -> str:
    """Without this host's secrets, and without surrogates, which could not be sent."""
    return redact(text).encode(errors="backslashreplace").decode()
