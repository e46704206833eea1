"""Why a value cannot cross between processes."""

from __future__ import annotations

from orchestrator.errors import OmniError


class CodecError(OmniError):
    """A value cannot be encoded, or cannot be rebuilt in this process."""


class Unencodable(Exception):
    """Raised at a value that can't be encoded. Each container around it adds to the path."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.steps: list[tuple[int, str]] = []  # (the container's id, its step), innermost first


def subclass_error(kind: type, advice: str) -> Unencodable:
    """For a value whose class extends one that the codec knows."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    return Unencodable(f"is a {name}, which would not arrive as itself; {advice}")
