"""The media that a session has uploaded, decoded once and kept for its steps."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from orchestrator.media.admission import InputMedia, check_media, is_for_listening
from orchestrator.media.probe import kinds_in
from orchestrator.server.errors import client_error, conflict, invalid, overloaded, too_large
from orchestrator.server.payloads.values import ValueReader
from orchestrator.server.sessions.protocol import UploadMessage
from orchestrator.wire.values import Audio, Video

_MAX_FILES = 64
_FULL_SESSIONS = 8  # All sessions together may hold as much as this many full ones.


@dataclass
class UploadBudget:
    """The limit for each session's uploads, and the bytes that all sessions hold."""

    each: int
    used: int = 0


@dataclass(eq=False)
class DecodedUpload:
    kind: str
    value: Any
    size: int
    pins: int = 0


class Uploads:
    """One session's uploads: an LRU cache that never evicts what a running step has pinned."""

    def __init__(self, budget: UploadBudget) -> None:
        self._budget = budget
        self._files: dict[str, DecodedUpload] = {}

    def add(self, name: str, new: DecodedUpload) -> list[str]:
        """Returns the names of the evicted uploads. If it raises, nothing has changed."""
        limit = self._budget.each
        if new.size > limit:
            raise too_large(f"Decoded, {name!r} takes over {limit:,} bytes (--max-upload-bytes).")
        if name in self._files and self._files[name].pins:
            raise conflict(f"The step is using {name!r}. Choose another name.")
        staying = {key: each for key, each in self._files.items() if key != name}
        unpinned = (key for key, each in list(staying.items()) if not each.pins)
        evicted = []
        while _size(staying) + new.size > limit or len(staying) >= _MAX_FILES:
            if (oldest := next(unpinned, None)) is None:
                raise overloaded("The step's uploads leave no room. Try again when it is done.")
            del staying[oldest]
            evicted.append(oldest)
        growth = _size(staying) + new.size - _size(self._files)
        if self._budget.used + growth > _FULL_SESSIONS * limit:
            raise overloaded("The server holds too many uploads. Try again shortly.")
        self._budget.used += growth
        self._files = {**staying, name: new}
        return evicted

    @contextmanager
    def pinned(self, names: Sequence[str]) -> Iterator[list[DecodedUpload]]:
        for name in names:
            if name not in self._files:
                raise invalid(f"There is no upload {name!r}. Upload it again.", "uploads")
        found = [self._files.setdefault(name, self._files.pop(name)) for name in names]
        for each in found:
            each.pins += 1
        try:
            yield found
        finally:
            for each in found:
                each.pins -= 1

    def clear(self) -> None:
        self._budget.used -= _size(self._files)
        self._files = {}


def decode_upload(upload: UploadMessage, read: InputMedia, values: ValueReader) -> DecodedUpload:
    """Decodes an upload for a pipeline that reads these kinds of media. It blocks.

    A browser takes a file's kind from its suffix, so `upload.kind` only chooses among those
    that the file holds.
    """
    held = kinds_in(io.BytesIO(upload.data))
    if not held:
        raise invalid("data cannot be read as an image, as sound or as video.", "data")
    kind = upload.kind if upload.kind in held else held[0]
    if "audio" in held and is_for_listening(read):
        kind = "audio"
    with client_error("data"):
        check_media([kind], read)
    value = values.media(kind, upload.data, "data")
    return DecodedUpload(kind, value, _bytes_held(value))


def _bytes_held(value: Any) -> int:
    if isinstance(value, Audio):
        return value.samples.nbytes
    if isinstance(value, Video):
        return value.frames.nbytes + (value.audio.samples.nbytes if value.audio else 0)
    return int(value.width * value.height * 4)  # Pillow pads RGB.


def _size(files: dict[str, DecodedUpload]) -> int:
    return sum(each.size for each in files.values())
