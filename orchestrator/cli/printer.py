"""Results on standard output, in prompt order. Those ahead of their turn wait on disk."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from orchestrator.cli.console import Console
from orchestrator.cli.folder import OutputFolder
from orchestrator.cli.results import Result, read_entries

_GATHERED = 2**16  # Characters. Results that are ready together are written together.


class Printer:
    def __init__(self, console: Console, folder: OutputFolder, count: int) -> None:
        self._console, self._folder, self._count = console, folder, count
        self._next = 0

    def print_ready(self, newest: Result | None = None, *, skip_gaps: bool = False) -> None:
        journal = self._folder.journal
        texts: list[str] = []
        size = 0
        while (index := self._next) < self._count and self._console.listening:
            if not journal.has(index):
                if not skip_gaps:
                    break
            elif newest is not None and newest.index == index:
                texts += map(self._text, newest.entries)
            else:
                line = journal.line(index)
                texts += map(self._text, read_entries(line))
                size += len(line)
            self._next += 1
            if size > _GATHERED and texts:
                self._console.result("\n".join(texts))
                texts, size = [], 0
        if texts:
            self._console.result("\n".join(texts))

    def _text(self, entry: dict[str, Any]) -> str:
        if "path" in entry:
            return str(Path(self._folder.path or "", entry["path"]))
        value = entry.get("value")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
