"""Prints results in prompt order. One that ends early is read back from disk in its turn."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.batch.output.folder import OutputFolder
from orchestrator.cli.console import Console


class ResultPrinter:
    def __init__(self, console: Console, folder: OutputFolder, count: int) -> None:
        self._console, self._folder, self._count = console, folder, count
        self._next = 0

    def print_ready(self, *, skip_gaps: bool = False) -> None:
        """Print up to the first prompt without a result; or, with `skip_gaps`, to the end."""
        self._console.results(map(self._text, self._ready_outputs(skip_gaps)))

    def _ready_outputs(self, skip_gaps: bool) -> Iterator[dict[str, Any]]:
        results_file = self._folder.results_file
        for index in range(self._next, self._count):
            if results_file.has(index):
                self._next = index + 1
                yield from results_file.read(index).outputs
            elif not skip_gaps:
                break

    def _text(self, entry: dict[str, Any]) -> str:
        if "path" in entry:
            return str(Path(self._folder.path or "", entry["path"]))
        value = entry.get("value")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
