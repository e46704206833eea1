"""Opens media files, and bounds the memory that decoding one may take."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from orchestrator.errors import InvalidRequest

Charge = Callable[[int], None]
"""Counts bytes that are about to be allocated, and raises if there is no room for them."""


class Budget:
    """The memory of one decoded value. A small file may unpack to gigabytes, so a decoder asks
    for its estimate before it starts, and again whenever the value grows."""

    def __init__(self, charge: Charge) -> None:
        self._charge = charge
        self.reserved = 0

    @classmethod
    def of_machine(cls, name: str) -> Budget:
        """For a value that no server has set a limit for: a quarter of this machine's memory."""
        import psutil

        limit = psutil.virtual_memory().total // 4

        def charge(size: int) -> None:
            if budget.reserved + size > limit:
                raise InvalidRequest(
                    f"{name} takes over {limit:,} bytes when decoded, a quarter of this machine's "
                    "memory. Cut it into parts, or scale it down."
                )

        budget = cls(charge)
        return budget

    def reserve(self, total: int) -> None:
        """Make sure that `total` bytes in all are counted for this value."""
        if total > self.reserved:
            self._charge(total - self.reserved)
            self.reserved = total


def is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)


@contextmanager
def open_file(source: Any, kind: str, name: str) -> Iterator[tuple[BinaryIO, str]]:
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
        raise InvalidRequest(f"{name}: there is no {kind} file {given[:200]!r}.{hint}")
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
