"""`results.jsonl` during a run. Lines are appended as prompts end, and sorted at the end.

Only each line's offset and size stay in memory. A line counts once it is whole, so whatever a kill
or a full disk leaves at the end of the file is dropped when the file is next sorted.
"""

from __future__ import annotations

import os
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

import msgspec

from orchestrator.batch.output.files import parse_or_none, write_atomically

_SYNC_INTERVAL_S = 1.0  # What a power cut can cost. A killed process loses nothing.


class StoredLine(msgspec.Struct, gc=False):
    """What resuming and printing need of a line."""

    index: int
    status: str
    outputs: list[dict[str, Any]]
    files: list[str] = []
    file_sizes: list[int] = []
    inputs: str | None = None
    reason: str = ""  # Why it was dropped.
    dropped_by: int | None = None
    dropped_items: list[dict[str, Any]] = []
    keep: list[int] = []  # The stages whose outputs `--keep` asked for when it ran.


class ResultsFile:
    """The lines by prompt index. They are in a temporary file until `adopt` or `sort_into`."""

    def __init__(self, count: int) -> None:
        self._offsets = array("q", [-1]) * count
        self._sizes = array("q", [0]) * count
        self._file: BinaryIO = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._path: Path | None = None
        self._latest: dict[int, bytes] = {}  # Just appended, and about to be read for printing.
        self._is_dropped = bytearray(count)
        self.dropped = 0  # How many lines have that status.
        self._end = 0
        self._last = -1
        self._in_order = True  # Up to `_end`, the file is its lines in order and nothing else.
        self._synced_at = monotonic()

    def count(self) -> int:
        return len(self._offsets) - self._offsets.count(-1)

    def is_dropped(self, index: int) -> bool:
        return bool(self._is_dropped[index])

    def has(self, index: int) -> bool:
        return self._offsets[index] >= 0

    def line(self, index: int) -> bytes:
        if index in self._latest:
            return self._latest[index]
        self._file.seek(self._offsets[index])
        return self._file.read(self._sizes[index])

    def adopt(self, path: Path) -> None:
        """Take over the finished results of an earlier run, without changing its file."""
        self._open(path)
        with open(path, "rb") as lines:
            offset = 0
            for line in lines:
                index = finished_index(line, path.parent)
                if 0 <= index < len(self._offsets) and not self.has(index):
                    self._record_line(index, offset, line)
                offset += len(line)

    def read(self, index: int) -> StoredLine:
        return parse_or_none(self.line(index), StoredLine) or StoredLine(index, "error", [])

    def forget(self, index: int) -> None:
        """Discard a result. Its line stays on disk until the file is next sorted."""
        self._offsets[index], self._in_order = -1, False
        self._set_dropped(index, False)

    def append(self, lines: dict[int, bytes]) -> None:
        """Uses one write for all, since each system call hands the GIL to the engine's thread."""
        data, written = b"".join(lines.values()), 0
        self._latest = lines
        self._file.seek(self._end)
        try:
            while written < len(data):  # A full disk first shows as a short write.
                written += self._file.write(data[written:])
        finally:
            for index, line in lines.items():
                if (written := written - len(line)) >= 0:
                    self._record_line(index, self._end, line)
        if self._path is not None and monotonic() - self._synced_at > _SYNC_INTERVAL_S:
            self._sync()

    def sort_into(self, path: Path) -> None:
        """Make `path` hold the lines in index order. If they already are, nothing is copied."""
        if self._path is not None:
            self._file.truncate(self._end)
            if self._in_order:
                self._sync()
                return
        try:
            # Windows cannot replace a file that is open.
            write_atomically(path, map(self.line, self._indices()), before_rename=self._file.close)
        finally:
            if self._file.closed:
                self._open(path)
        self._end, self._last, self._in_order = 0, -1, True
        for index in self._indices():
            self._record_place(index, self._end, self._sizes[index])

    def close(self) -> None:
        self._file.close()

    def _indices(self) -> Iterator[int]:
        return (index for index, offset in enumerate(self._offsets) if offset >= 0)

    def _record_line(self, index: int, offset: int, line: bytes) -> None:
        self._record_place(index, offset, len(line))
        if b'"dropped"' in line and (row := parse_or_none(line, StoredLine)):
            self._set_dropped(index, row.status == "dropped")

    def _set_dropped(self, index: int, is_dropped: bool) -> None:
        self.dropped += is_dropped - self._is_dropped[index]
        self._is_dropped[index] = is_dropped

    def _record_place(self, index: int, offset: int, size: int) -> None:
        if index < self._last or offset != self._end:
            self._in_order = False
        self._offsets[index], self._sizes[index] = offset, size
        self._last, self._end = index, offset + size

    def _open(self, path: Path) -> None:
        file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._file.close()
        self._file, self._path = file, path

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced_at = monotonic()


def finished_index(line: bytes, folder: Path) -> int:
    """The index of a whole result that has not failed and has all its files whole; else -1."""
    row = parse_or_none(line, StoredLine)
    if row is None or row.status not in ("ok", "dropped") or not line.endswith(b"\n"):
        return -1
    # Format version 1 has no sizes. Of its files, only saved `bytes` can rightly be empty.
    sizes = row.file_sizes or [int(not name.endswith(".bin")) for name in row.files]
    for name, size in zip(row.files, sizes, strict=False):
        if not os.path.isfile(folder / name) or os.path.getsize(folder / name) < size:
            return -1
    return row.index
