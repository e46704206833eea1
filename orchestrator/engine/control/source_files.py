"""Detects that the files which a call read have changed, so that a replay would load other data."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npy", ".npz")


class SourceFiles:
    """The files and folders that a call's arguments name, as they were when one stage read them.

    Unless the call is `read_only`, some may be its outputs, such as a log, which may change.
    """

    def __init__(self, paths: Iterable[str] = (), read_only: bool = True) -> None:
        self.stamps = {path: _stamps(path) for path in map(Path, paths)}
        self._read_only = read_only
        self._outputs = set[Path]()

    def changed(self) -> list[Path]:
        return [path for path in self.stamps if self._changed_files(path)]

    def note_read_again(self, path: Path) -> None:
        self.stamps[path] = _stamps(path)

    def note_written(self, files: set[Path]) -> None:
        """The stage has written these files itself, so they are outputs."""
        if not self._read_only:
            self._outputs.update(*(stamps.keys() & files for stamps in self.stamps.values()))

    def note_returned(self) -> None:
        """Take what changed during the call for output: workers can't see native code's writes."""
        for path in self.stamps:
            self.note_written(self._changed_files(path))

    def _changed_files(self, path: Path) -> set[Path]:
        stale = self.stamps[path].items() - _stamps(path).items()
        return {file for file, _ in stale} - self._outputs


def _stamps(path: Path) -> dict[Path, tuple[int, int]]:
    """The size and time of a file, or of a folder's weights. A trainer's logs there don't count."""
    try:
        files = [path]
        if path.is_dir():
            is_diffusers_pipeline = (path / "model_index.json").exists()
            files = [
                each
                for each in path.glob("*/*" if is_diffusers_pipeline else "*")
                if each.suffix in _WEIGHTS_SUFFIXES or each.name == "adapter_config.json"
            ]
        return {each: (each.stat().st_size, each.stat().st_mtime_ns) for each in files}
    except OSError:
        return {}
