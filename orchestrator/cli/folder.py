"""The output folder, which is sound whenever the run is killed.

Lines are appended to `results.jsonl` as prompts end, each after its media, and every other write
is a rename of a finished file. Only each line's offset stays in memory; from these the file is put
in prompt order at the end. With no folder named, lines wait in a temporary file, and a folder is
made for the first media.
"""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count as counting
from pathlib import Path
from typing import Any, BinaryIO

from orchestrator.cli.manifest import Manifest, read_identity
from orchestrator.cli.media import FORMATS
from orchestrator.cli.results import MEDIA_PATH, Result
from orchestrator.errors import ConfigError

RESULTS, MANIFEST, _PARTIAL = "results.jsonl", "run.json", ".omni-run.partial"
_CURE = "Name another folder, or replace them with --overwrite."


class OutputFolder:
    """`claim` checks and locks the folder; nothing in it changes before `begin`."""

    def __init__(self, manifest: Manifest, count: int) -> None:
        self.path: Path | None = None
        self.kept = 0  # Finished prompts of an earlier run.
        self._manifest = manifest
        self._offsets = array("q", [-1]) * count
        self._sizes = array("q", [0]) * count
        self._journal: BinaryIO = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._end = 0
        self._lock: int | None = None
        self._made = False
        self._stale: list[Path] = []

    def claim(self, path: Path, *, overwrite: bool) -> None:
        try:
            self._made = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            self._take(path)
            if not os.access(path, os.W_OK):
                raise ConfigError(f"The folder {path} is read-only. Name another with -o.")
            stored = (path / MANIFEST).read_bytes() if (path / MANIFEST).exists() else None
            if overwrite:
                self._stale = list(_media_in(path)) if stored and read_identity(stored) else []
            elif stored is None:
                if clash := next(_in_the_way(path), None):
                    raise ConfigError(f"{path} holds results of its own, such as {clash}. {_CURE}")
            elif difference := self._manifest.difference(stored):
                raise ConfigError(f"{path} holds {difference}. {_CURE}")
            else:
                self._resume(path)
        except FileExistsError:
            raise ConfigError(f"{path} is a file. Give -o a folder.") from None
        except OSError as error:
            raise ConfigError(f"The folder {path} cannot be used: {error.strerror}.") from None

    def begin(self) -> None:
        """Drop what is not kept. The old lines go first, so that none outlives its media."""
        if self.path is None:
            return
        if not self.kept:
            (self.path / RESULTS).unlink(missing_ok=True)
        for file in self._stale:
            file.unlink(missing_ok=True)
            with suppress(OSError):
                file.parent.rmdir()
        self._stale.clear()
        self._write(MANIFEST, [self._manifest.encode()])
        self._put_in_order()

    def has(self, index: int) -> bool:
        return self._offsets[index] >= 0

    def line(self, index: int) -> bytes:
        return os.pread(self._journal.fileno(), self._sizes[index], self._offsets[index])

    def add(self, result: Result) -> None:
        if result.files and self.path is None:
            self._take(_new_folder())
            self.begin()
        for name, data in result.files.items():
            self._write(name, [data])
        written = 0
        while written < len(result.line):  # A full disk first shows as a short write.
            rest = result.line[written:]
            written += os.pwrite(self._journal.fileno(), rest, self._end + written)
        self._offsets[result.index], self._sizes[result.index] = self._end, written
        self._end += written

    def finish(self, summary: dict[str, Any]) -> None:
        if self.path is not None:
            self._journal.truncate(self._end)
            self._put_in_order()
            self._write(MANIFEST, [self._manifest.encode(summary)])

    def close(self) -> None:
        self._journal.close()
        if self._made and self.path is not None:
            with suppress(OSError):  # It is empty only if the pipeline never started.
                self.path.rmdir()
        if self._lock is not None:
            os.close(self._lock)

    def _take(self, path: Path) -> None:
        """Locks the folder itself: that leaves no file behind, and ends with the process."""
        self._lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"Another omni-run is writing to {path}. Wait for it, or name another folder."
            ) from None
        except OSError:
            pass  # Some network file systems lock nothing.
        self.path = path

    def _resume(self, path: Path) -> None:
        if not (path / RESULTS).exists():
            return
        self._use_journal(path)
        with open(path / RESULTS, "rb") as lines:
            for line in lines:
                index, whole = _examine(line, path)
                if whole and 0 <= index < len(self._offsets) and not self.has(index):
                    self._offsets[index], self._sizes[index] = self._end, len(line)
                    self.kept += 1
                self._end += len(line)
        self._stale = [file for file in _media_in(path) if self._is_unfinished(file)]

    def _is_unfinished(self, file: Path) -> bool:
        index = int(file.stem.partition("-")[0])
        return index < len(self._offsets) and not self.has(index)

    def _use_journal(self, path: Path) -> None:
        journal = open(path / RESULTS, "r+b", buffering=0)  # noqa: SIM115
        self._journal.close()
        self._journal = journal

    def _put_in_order(self) -> None:
        assert self.path is not None
        self._write(RESULTS, map(self.line, filter(self.has, range(len(self._offsets)))))
        self._use_journal(self.path)
        self._end = 0
        for index in filter(self.has, range(len(self._offsets))):
            self._offsets[index] = self._end
            self._end += self._sizes[index]

    def _write(self, name: str, blocks: Iterable[bytes]) -> None:
        assert self.path is not None
        target = self.path / name
        target.parent.mkdir(exist_ok=True)
        partial = target.with_name(_PARTIAL)
        try:
            with open(partial, "wb") as file:
                file.writelines(blocks)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def _examine(line: bytes, folder: Path) -> tuple[int, bool]:
    """A line's index, and whether it is a whole, successful result whose files are all there."""
    try:
        row = json.loads(line)
        index, paths = row["index"], [out["path"] for out in row["outputs"] if "path" in out]
        whole = line.endswith(b"\n") and row["status"] == "ok" and type(index) is int
        return index, whole and all((folder / path).is_file() for path in paths)
    except (ValueError, KeyError, TypeError):
        return -1, False


def _media_in(folder: Path) -> Iterator[Path]:
    """The files that are named as ours are."""
    for kind in FORMATS:
        if (folder / kind).is_dir():
            for file in (folder / kind).iterdir():
                if MEDIA_PATH.fullmatch(f"{kind}/{file.name}"):
                    yield file


def _in_the_way(folder: Path) -> Iterator[Path]:
    if (folder / RESULTS).exists():
        yield folder / RESULTS
    yield from _media_in(folder)


def _new_folder() -> Path:
    stem = time.strftime("omni-run-%Y%m%d-%H%M%S")
    for attempt in counting(1):
        path = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
