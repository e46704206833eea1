"""Keeps the results for a folder of media files when added or removed files shift the indices.

A result belongs to the file with its name and its content, whatever index it had.
"""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from orchestrator.batch.output.files import RESULTS, write_atomically
from orchestrator.batch.output.inputs import digest_inputs, lone_media_file
from orchestrator.batch.output.results import MEDIA_PATH, encode_line
from orchestrator.batch.output.results_file import finished_index
from orchestrator.batch.prompts import Prompt, PromptSpool


class Renumbering:
    """Pairs a folder's finished results with the prompts, and changes nothing before `move`."""

    def __init__(self, folder: Path, prompts: PromptSpool) -> None:
        self.removed: list[str] = []  # The files that have a result and are no longer prompts.
        self._folder = folder
        self._rows: dict[int, dict[str, Any]] = {}  # As they are on disk, by their new index.
        places = defaultdict[tuple[str | None, str | None], list[int]](list)
        for index, prompt in prompts.first(prompts.count):
            places[lone_media_file(prompt), digest_inputs(prompt)].append(index)
        names = {name for name, _ in places}
        lines = (folder / RESULTS).read_bytes() if (folder / RESULTS).exists() else b""
        finished = (line for line in lines.splitlines(True) if finished_index(line, folder) >= 0)
        for row in map(json.loads, finished):
            name = lone_media_file(Prompt(row["prompt"]))
            if indices := places.get((name, row.get("inputs"))):
                self._rows[indices.pop(0)] = row
            elif name not in names:
                self.removed.append(str(name))

    def lines(self) -> dict[int, bytes]:
        """The lines as they will be after `move`."""
        return {index: encode_line(_renumbered(row, index)) for index, row in self._rows.items()}

    def move(self, media: list[Path]) -> None:
        """Rewrite the lines and rename their files. The rest of the folder's `media` is removed.

        The results first go to unused indices. So wherever a kill comes, each line on disk names
        its own files, and the next resume pairs them again.
        """
        unused = 1 + max([-1, *self._rows, *(int(file.stem.partition("-")[0]) for file in media)])
        for offset in (unused, 0):
            moved = {n: _renumbered(row, n + offset) for n, row in self._rows.items()}
            for index, row in self._rows.items():
                names = row.get("files", ()), moved[index].get("files", ())
                for old, new in zip(*names, strict=True):
                    write_atomically(self._folder / new, [(self._folder / old).read_bytes()])
            write_atomically(self._folder / RESULTS, map(encode_line, moved.values()))
            for file in media:
                file.unlink()
            media = [self._folder / name for row in moved.values() for name in row.get("files", ())]
            self._rows = moved


def _renumbered(row: dict[str, Any], index: int) -> dict[str, Any]:
    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [renamed(item) for item in value]
        if value in row.get("files", ()) and MEDIA_PATH.fullmatch(value):
            return value.replace(f"/{row['index']:06d}", f"/{index:06d}")
        return value

    return dict(renamed(row), index=index, id=str(index))
