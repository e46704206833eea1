"""Notices that the files which a call read have changed, so its replay would read other data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npy", ".npz")

Stamps = dict[Path, tuple[int, int]]


class SourceFiles:
    """The files and folders that a call's arguments name.

    Unless the call is `read_only`, some may be its outputs, such as a log. Those may change.
    """

    def __init__(self, paths: Iterable[str] = (), read_only: bool = True) -> None:
        self._at_call = {path: _stamps(path) for path in map(Path, paths)}
        self._read_only = read_only
        self._read_again: dict[tuple[int, Path], Stamps] = {}  # By position and path.
        self._outputs = defaultdict[int, set[Path]](set)  # By position.

    @property
    def paths(self) -> Iterable[Path]:
        return self._at_call.keys()

    def changed(self, position: int) -> list[Path]:
        """The paths whose files differ from what this stage's workers have read."""
        return [path for path in self.paths if self._changed_files(position, path)]

    def note_read_again(self, position: int, path: Path) -> None:
        self._read_again[position, path] = _stamps(path)

    def note_written(self, position: int, files: set[Path]) -> None:
        """This stage has written these files itself."""
        if not self._read_only:
            for stamps in self._at_call.values():
                self._outputs[position] |= stamps.keys() & files

    def note_returned(self, position: int) -> None:
        """What changed during the call is its output. Workers can't report native code's writes."""
        for path in self.paths:
            self.note_written(position, self._changed_files(position, path))

    def _changed_files(self, position: int, path: Path) -> set[Path]:
        read = self._read_again.get((position, path), self._at_call[path])
        return {file for file, _ in read.items() - _stamps(path).items()} - self._outputs[position]


def _stamps(path: Path) -> Stamps:
    """The size and time of each file of weights. A trainer's logs and checkpoints don't count."""
    try:
        files = [path]
        if path.is_dir():
            in_parts = (path / "model_index.json").exists()  # As diffusers saves a pipeline.
            files = [
                each
                for each in path.glob("*/*" if in_parts else "*")
                if each.suffix in _WEIGHTS_SUFFIXES or each.name == "adapter_config.json"
            ]
        return {each: (each.stat().st_size, each.stat().st_mtime_ns) for each in files}
    except OSError:
        return {}
