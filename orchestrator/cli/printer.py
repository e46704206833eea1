"""Prints results in prompt order. One that ends early is read back from disk in its turn."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from orchestrator.batch.output.folder import OutputFolder
from orchestrator.batch.output.results import PromptResult, read_entries
from orchestrator.cli.console import Console

_BUFFER_CHARACTERS = 2**16


class ResultPrinter:
    def __init__(self, console: Console, folder: OutputFolder, count: int) -> None:
        self._console, self._folder, self._count = console, folder, count
        self._next = 0
        self._texts: list[str] = []
        self._size = 0

    def offer(self, result: PromptResult) -> None:
        """Take a result that was just saved. If it is next in order, it need not be read back."""
        if result.index == self._next:
            self._buffer(result.entries)

    def print_ready(self, *, skip_gaps: bool = False) -> None:
        """Print up to the first prompt without a result; or, with `skip_gaps`, to the end."""
        results_file = self._folder.results_file
        while self._next < self._count and self._console.listening:
            if results_file.has(self._next):
                self._buffer(read_entries(results_file.line(self._next)))
            elif skip_gaps:
                self._next += 1
            else:
                break
        self._flush()

    def _buffer(self, entries: list[dict[str, Any]]) -> None:
        self._next += 1
        for entry in entries:
            self._texts.append(text := self._text(entry))
            self._size += len(text) + 1
        if self._size > _BUFFER_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        texts, self._texts, self._size = self._texts, [], 0
        if texts:
            self._console.result("\n".join(texts))

    def _text(self, entry: dict[str, Any]) -> str:
        if "path" in entry:
            return str(Path(self._folder.path or "", entry["path"]))
        value = entry.get("value")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
