"""Opens media files, and bounds the memory that decoding one may take."""

from __future__ import annotations

import base64
import io
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from orchestrator.config.resources.cgroups import host_memory
from orchestrator.errors import InvalidRequest

Charge = Callable[[int], None]
"""Counts bytes that are about to be allocated, and raises if there is no room for them."""

TimeRange = tuple[float, float]
"""A start and an end, in seconds."""

WHOLE: TimeRange = (0.0, math.inf)
_SECONDS = r"(\d{1,9}(?:\.\d*)?)"
_TIME_FRAGMENT = re.compile(rf"#t={_SECONDS}(?:,{_SECONDS})?\Z")


class DecodeBudget:
    """Accounts for the memory of one decoded value.

    A small file may unpack to gigabytes, so a decoder reserves its estimate before it starts, and
    again whenever the value grows. `copies` is how many of the value will exist at once.
    """

    def __init__(self, charge: Charge, copies: int = 1) -> None:
        self.charge = charge
        self.reserved = 0
        self._copies = copies

    @classmethod
    def from_host_memory(cls, name: str) -> DecodeBudget:
        """For a value that no server has set a limit for: half of this machine's memory."""
        limit, used = host_memory().total // 2, 0

        def charge(size: int) -> None:
            nonlocal used
            if (used := used + size) > limit:
                raise InvalidRequest(
                    f"{name} takes over {limit:,} bytes when decoded, half of this machine's "
                    "memory. Cut it into parts, or scale it down."
                )

        return cls(charge)

    def reserve(self, total: int) -> None:
        """Make sure that a value of `total` bytes is counted."""
        # Call it even with 0: the server's `charge` raises once the request has ended.
        self.charge(max(total - self.reserved, 0) * self._copies)
        self.reserved = max(total, self.reserved)


def is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)


def split_time_range(path: str) -> tuple[str, TimeRange]:
    """A path without its W3C media fragment, `#t=START` or `#t=START,END`, and those times."""
    if not (found := _TIME_FRAGMENT.search(path)) or os.path.exists(path):
        return path, WHOLE
    return path[: found.start()], (float(found[1]), float(found[2] or math.inf))


@contextmanager
def open_file(source: Any, name: str) -> Iterator[tuple[BinaryIO, str]]:
    """A path, bytes or a data: URL as a file, with `name` extended by the path if there is one."""
    if isinstance(source, str) and source[:5].lower() == "data:":
        source = from_data_url(source, name)
    if not isinstance(source, str | os.PathLike):
        yield io.BytesIO(source), name
        return
    # Opened here and not by FFmpeg, which would take some names for addresses and fetch them.
    given = os.fspath(source)
    path = os.path.expanduser(given)
    if not os.path.isfile(path):  # Opening a pipe would block.
        is_url = given.lower().startswith(("http://", "https://"))
        hint = " Only the server fetches URLs: download the file first." if is_url else ""
        raise InvalidRequest(f"{name}: there is no file {given[:200]!r}.{hint}")
    try:
        with open(path, "rb") as file:
            yield file, f"{name} ({given})"
    except OSError as error:
        raise InvalidRequest(f"{name}: {given!r} cannot be read: {error.strerror}.") from None


def from_data_url(url: str, name: str) -> bytes:
    """The URL's own media type is ignored: a file is read for what it holds."""
    head, _, data = url.partition(";base64,")
    if head == url:
        raise InvalidRequest(f"{name}: a data: URL must be data:TYPE;base64,DATA")
    return from_base64(data, name)


def from_base64(text: object, name: str) -> bytes:
    try:
        if isinstance(text, str):
            return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        pass
    raise InvalidRequest(f"{name} must be base64.")
