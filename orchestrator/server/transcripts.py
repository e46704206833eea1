"""What a model has said aloud lately, so that a client can quote a spoken answer by its id."""

from __future__ import annotations

import time
from collections import OrderedDict

LIFETIME_S = 3600
_MOST_CHARACTERS = 2**23
_ENTRY_COST = 256  # Counted for each entry, so that empty transcripts are bounded too.


class Transcripts:
    """Keeps each transcript for `LIFETIME_S`. When there are too many, the oldest go sooner."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[float, str]] = OrderedDict()  # With their expiry.
        self._size = 0

    def add(self, audio_id: str, text: str) -> None:
        self._entries[audio_id] = time.monotonic() + LIFETIME_S, text
        self._size += len(text) + _ENTRY_COST
        self._evict()

    def get(self, audio_id: str) -> str | None:
        self._evict()
        return self._entries[audio_id][1] if audio_id in self._entries else None

    def _evict(self) -> None:
        while self._entries:
            expiry, text = next(iter(self._entries.values()))
            if self._size <= _MOST_CHARACTERS and time.monotonic() < expiry:
                return
            self._entries.popitem(last=False)
            self._size -= len(text) + _ENTRY_COST
