"""Turns what a stage raised into words for its caller, and says whose fault it is."""

from __future__ import annotations

import logging
import traceback
from pathlib import Path

from orchestrator.errors import InvalidRequest, RequestFailed
from orchestrator.wire.codec import CodecError
from orchestrator.wire.messages import Failed

_OUR_CODE = str(Path(__file__).parent.parent)
_STAGE_CODES = ("invalid_request", "stage_error", "timeout", "overloaded")
log = logging.getLogger("omni_run")


class Stopped(BaseException):
    """The worker has been told to end."""


def failure(ticket: int, error: BaseException, shared: bool) -> Failed:
    if isinstance(error, InvalidRequest):
        return Failed(ticket, "invalid_request", _text(str(error)), shared=shared)
    if isinstance(error, RequestFailed) and error.code in _STAGE_CODES:
        return Failed(ticket, error.code, _text(error.message), shared=shared)
    if isinstance(error, CodecError):
        return Failed(ticket, "stage_error", _text(str(error)))
    return Failed(ticket, "stage_error", summary(error), trace(error), shared)


def summary(error: BaseException) -> str:
    try:
        return _text(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:  # Its own __str__ is broken.
        return type(error).__name__


def trace(error: BaseException) -> str:
    """The traceback from the first frame that is not ours."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(
        (_OUR_CODE, "<frozen")
    ):
        frames = frames.tb_next
    return _text("".join(traceback.format_exception(type(error), error, frames)))


def _text(text: str) -> str:
    """A file name in a message may hold surrogates, which could not be sent."""
    return text.encode(errors="backslashreplace").decode()
