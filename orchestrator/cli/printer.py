"""Results on standard output, in prompt order. Those ahead of their turn wait on disk."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from orchestrator.batch.output.folder import OutputFolder
from orchestrator.batch.output.results import Result, read_entries
from orchestrator.cli.console import Console

_GATHERED = 2**16  # Characters. Results that are ready together are written together.


class Printer:
    def __init__(self, console: Console, folder: OutputFolder, count: int) -> None:
        self._console, self._folder, self._count = console, folder, count
        self._next = 0
        self._texts: list[str] = []
        self._size = 0

    def offer(self, result: Result) -> None:
        """If it is this result's turn, it need not be read back."""
        if result.index == self._next:
            self._gather(result.entries)

    def print_ready(self, *, skip_gaps: bool = False) -> None:
        journal = self._folder.journal
        while self._next < self._count and self._console.listening:
            if journal.has(self._next):
                self._gather(read_entries(journal.line(self._next)))
            elif skip_gaps:
                self._next += 1
            else:
                break
        self._write()

    def _gather(self, entries: list[dict[str, Any]]) -> None:
        self._next += 1
        for entry in entries:
            self._texts.append(text := self._text(entry))
            self._size += len(text) + 1
        if self._size > _GATHERED:
            self._write()

    def _write(self) -> None:
        texts, self._texts, self._size = self._texts, [], 0
        if texts:
            self._console.result("\n".join(texts))

    def _text(self, entry: dict[str, Any]) -> str:
        if "path" in entry:
            return str(Path(self._folder.path or "", entry["path"]))
        value = entry.get("value")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
