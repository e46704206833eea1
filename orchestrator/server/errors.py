"""Turns every failure into OpenAI's error object: a 4xx if the client is at fault, else 5xx."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from orchestrator.errors import (
    ConfigError,
    EngineDeadError,
    InvalidRequest,
    OmniError,
    RequestFailed,
    RpcError,
    StartupError,
)
from orchestrator.redaction import redact

log = logging.getLogger("omni_run")

_MAX_MESSAGE_LENGTH = 2000  # A message may quote what the client sent.
_STATUS_OF_CODE = {
    "session_lost": 410,
    "loop_limit": 422,  # Not a 5xx, after which OpenAI's clients would run all the rounds again.
    "overloaded": 429,
    "worker_died": 503,
    "aborted": 503,
    "timeout": 504,
}
_TYPE_OF_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        message = redact(message[: 4 * _MAX_MESSAGE_LENGTH])[:_MAX_MESSAGE_LENGTH]
        self.message = message.encode(errors="backslashreplace").decode()
        self.param = param and param[:200].encode(errors="backslashreplace").decode()
        self.headers = {**({"retry-after": "1"} if status in (429, 503) else {}), **(headers or {})}

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPE_OF_STATUS.get(self.status, usual)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_request", message, param)


@contextmanager
def client_error(param: str) -> Iterator[None]:
    """Turns an `InvalidRequest` into a 400 that names the request's field."""
    try:
        yield
    except InvalidRequest as error:
        raise invalid(str(error), param) from None


def not_found(message: str, param: str | None = None) -> ApiError:
    return ApiError(404, "not_found", message, param)


def too_large(message: str) -> ApiError:
    return ApiError(413, "too_large", message)


def overloaded(message: str) -> ApiError:
    return ApiError(429, "overloaded", message)


def draining() -> ApiError:
    return ApiError(503, "draining", "The server is shutting down.")


def conflict(message: str) -> ApiError:
    return ApiError(409, "conflict", message)


def to_api_error(error: Exception) -> ApiError:
    """The error that the client sees for an exception. A traceback goes only to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InvalidRequest | ConfigError):
        return invalid(str(error))
    if isinstance(error, RequestFailed):
        if error.code == "invalid_request":
            return invalid(error.message)
        if error.code == "stage_error":
            log.error("%s", f"{error.message}\n{error.traceback}".rstrip())
        return ApiError(
            _STATUS_OF_CODE.get(error.code, 500), error.code, _first_line(error.message)
        )
    if isinstance(error, RpcError) and _was_refused(error):
        return invalid(str(error))
    if isinstance(error, RpcError | StartupError):
        log.error("%s", error if isinstance(error, StartupError) else f"{error}\n{error.traceback}")
        return ApiError(500, "stage_error", str(error).partition("Traceback (most")[0].rstrip())
    if isinstance(error, EngineDeadError):
        return ApiError(503, "unavailable", _first_line(str(error)))
    if type(error) is OmniError:  # The call does not suit the engine's state.
        return conflict(str(error))
    log.error("The server failed on a request.", exc_info=error)
    return ApiError(500, "internal_error", "The server failed on this request. Its log says why.")


def _was_refused(error: RpcError) -> bool:
    """Whether the arguments were at fault. Each line but the first is one worker's failure."""
    return all(" raised InvalidRequest: " in line for line in str(error).splitlines()[1:])


def _first_line(message: str) -> str:
    """The later lines may be a traceback."""
    return message.partition("\n")[0]
