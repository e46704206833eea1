"""The errors that users catch. Each says whose fault it is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from orchestrator.redaction import redact


class OmniError(Exception):
    """The base of all of omni-run's errors. Secrets in their text are hidden."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


class ConfigError(OmniError):
    """The pipeline file or the arguments are wrong."""


class StartupError(OmniError):
    """A stage did not come up. `traceback` is the stage's own, if its code raised."""

    def __init__(self, message: str, stage_id: int | None = None, traceback: str = "") -> None:
        super().__init__(message)
        self.message: str = self.args[0]
        self.stage_id = stage_id
        self.traceback = redact(traceback)

    def __str__(self) -> str:
        return f"{self.message}\n{self.traceback}".rstrip()


class InvalidRequest(OmniError, ValueError):
    """A prompt or its parameters are wrong. A stage raises it to blame its input."""


class RequestFailed(OmniError):
    """Why one request ended without its results."""

    def __init__(
        self, code: str, message: str, stage_id: int | None = None, traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message: str = self.args[0]
        self.stage_id = stage_id
        self.traceback = redact(traceback)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message, self.stage_id, self.traceback)

    def __repr__(self) -> str:
        return f"RequestFailed({self.code!r}, {self.message!r}, stage_id={self.stage_id})"


class RpcError(OmniError):
    """A call on the workers failed. The message names each of them."""

    traceback = ""
    """That of the first worker whose code raised."""


class EngineDeadError(OmniError):
    """The engine is closed, or one of its stages has been given up."""


def nearest(wrong: str, valid: Iterable[str], likeness: float = 0.6) -> str | None:
    """The valid name that was most likely meant, if any is alike enough."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(wrong, valid, n=1, cutoff=likeness)), None)


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else all of them."""
    names = sorted(valid)
    if (meant := nearest(wrong, names)) is not None:
        return f"Did you mean {meant!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."
