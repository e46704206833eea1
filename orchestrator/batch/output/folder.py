"""The output folder, which can be resumed whenever the run is killed.

Lines are appended to `results.jsonl` as prompts end, each after its media files. Every other write
is the rename of a finished file. Without `-o`, a folder is made when the first media is saved.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from orchestrator.batch.output import version1
from orchestrator.batch.output.files import (
    MANIFEST,
    PARTIAL,
    REPORT,
    RESULTS,
    STATS,
    locked,
    write_atomically,
)
from orchestrator.batch.output.inputs import digest_inputs
from orchestrator.batch.output.manifest import Manifest, read_stored
from orchestrator.batch.output.renumbering import Renumbering
from orchestrator.batch.output.results import MEDIA_PATH, PromptResult
from orchestrator.batch.output.results_file import ResultsFile, finished_index
from orchestrator.batch.prompts import Prompt, PromptSpool
from orchestrator.config.fingerprint import listed
from orchestrator.errors import ConfigError, OmniError
from orchestrator.media.encoding import FORMATS

_REMEDY = "Name another folder, or replace them with --overwrite."


class OutputFolder:
    """A run calls the public methods in the order in which they stand here."""

    def __init__(self, manifest: Manifest, prompts: PromptSpool) -> None:
        self.path: Path | None = None
        self.manifest = manifest
        self.results_file = ResultsFile(manifest.count)
        self._prompts = prompts
        self._lock = ExitStack()
        self._renumbering: Renumbering | None = None
        self._made = False
        self._overwriting = False

    def claim(self, path: Path, *, overwrite: bool) -> None:
        """Lock the folder, and work out which of its results are kept. Nothing changes yet."""
        try:
            self._made = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            if not os.access(path, os.W_OK):
                raise ConfigError(f"The folder {path} is read-only. Name another with -o.")
            self._lock_folder(path)
            stored = (path / MANIFEST).read_bytes() if (path / MANIFEST).exists() else None
            if overwrite:
                self._overwriting = stored is not None and read_stored(stored) is not None
            elif stored is None:
                named = [path / name for name in (RESULTS, REPORT) if (path / name).exists()]
                if file := next(chain(named, _media_in(path)), None):
                    raise ConfigError(f"{path} holds results of its own, such as {file}. {_REMEDY}")
            elif difference := self.manifest.resume(stored):
                raise ConfigError(f"{path} holds {difference}. {_REMEDY}")
            else:
                self._resume(path)
                self.manifest.check_keep(self.results_file)
            self.manifest.check_sources(kept=self.results_file.count())
        except FileExistsError:
            raise ConfigError(f"{path} is a file. Give -o a folder.") from None
        except OSError as error:
            kind = OmniError if error.errno == errno.ENOSPC else ConfigError
            raise kind(f"The folder {path} cannot be used: {error.strerror}.") from None

    def begin(self, *, logging_stats: bool = False) -> None:
        """Remove what is not kept. Lines go before media, so that no line names a missing file."""
        if (path := self.path) is None:
            return
        self.manifest.check_loaded()
        (path / REPORT).unlink(missing_ok=True)
        if self._renumbering is not None:
            self._renumbering.move([*_media_in(path)])
        if (path / RESULTS).exists():
            self.results_file.sort_into(path / RESULTS)
        for file in filter(self._is_stale, _media_in(path)):
            file.unlink()
        for kind in FORMATS:
            with suppress(OSError):
                (path / kind / PARTIAL).unlink(missing_ok=True)
                if self._overwriting:
                    (path / kind).rmdir()
        if self._overwriting:
            _clear_stats(path / STATS, in_use=logging_stats)
        self.manifest.write()
        self.results_file.sort_into(path / RESULTS)

    def add(self, results: Sequence[PromptResult]) -> None:
        if self.path and results:
            self.manifest.update()
        for name, data in (each for result in results for each in result.files.items()):
            if (path := self.path) is None:
                self._lock_folder(path := _new_folder())
                self.begin()
            (path / name).parent.mkdir(exist_ok=True)
            write_atomically(path / name, [data])
        self.results_file.append({result.index: result.line for result in results})

    def finish(self, figures: dict[str, Any]) -> None:
        if self.path is not None:
            self.results_file.sort_into(self.path / RESULTS)
            self.manifest.finish(figures)

    def close(self) -> None:
        self.results_file.close()
        self._lock.close()
        if self._made and self.path is not None:
            with suppress(OSError):  # This fails unless it is empty, as after a failed start.
                self.path.rmdir()

    def _lock_folder(self, path: Path) -> None:
        self._lock.enter_context(locked(path))
        self.path = self.manifest.output = path

    def _resume(self, path: Path) -> None:
        self.results_file.close()
        self.results_file = ResultsFile(self.manifest.count)  # The stored run may have had more.
        if self.manifest.needs_renumbering:
            self._renumber(path)
        elif (path / RESULTS).exists():
            self.results_file.adopt(path / RESULTS)
        if self.manifest.earlier and self.manifest.earlier.format_version == 1:
            self._upgrade_results(path)
            return
        for index, prompt in self._finished(self.results_file):
            inputs = digest_inputs(prompt)
            if inputs and inputs != self.results_file.read(index).inputs:
                self.results_file.forget(index)

    def _renumber(self, path: Path) -> None:
        self._renumbering = found = Renumbering(path, self._prompts)
        if found.removed and not self.manifest.keep_results:
            raise ConfigError(
                f"{path} holds results for {listed(found.removed)}, no longer among the prompts. "
                "Drop those and keep the others with --keep-results, or name another folder."
            )
        self.results_file.append(found.lines())

    def _finished(self, file: ResultsFile) -> Iterator[tuple[int, Prompt]]:
        return self._prompts.first(self.manifest.count, skip=lambda index: not file.has(index))

    def _upgrade_results(self, path: Path) -> None:
        """The new lines wait in a temporary file, until `begin` puts them in place."""
        with closing(self.results_file) as old:
            self.results_file = ResultsFile(self.manifest.count)
            for index, prompt in self._finished(old):
                if name := version1.other_media_file(old.line(index), prompt):
                    if self.manifest.keep_results:
                        continue
                    raise ConfigError(
                        f"{path} holds a result for {listed([name])} where another file now comes. "
                        "Resume once with the files as they were, and then change them; or run "
                        "those that have moved again with --keep-results."
                    )
                line = version1.upgrade_line(old.line(index), prompt)
                if finished_index(line, path) == index:
                    self.results_file.append({index: line})

    def _is_stale(self, file: Path) -> bool:
        """Whether to remove a media file: omni-run wrote it, and no kept line names it."""
        index = int(file.stem.partition("-")[0])
        if self._overwriting or self.manifest.earlier is None:
            return self._overwriting
        return index < self.manifest.count and not self.results_file.has(index)


def _media_in(folder: Path) -> Iterator[Path]:
    """The files whose names are like those of saved outputs."""
    for kind in FORMATS:
        if (folder / kind).is_dir():
            with os.scandir(folder / kind) as entries:
                for entry in entries:
                    if MEDIA_PATH.fullmatch(f"{kind}/{entry.name}"):
                        yield Path(entry.path)


def _clear_stats(folder: Path, *, in_use: bool) -> None:
    """Files `in_use` are emptied and not removed, since the pipeline has already opened them."""
    for file in folder.glob("stage-[0-9]*.jsonl"):
        if in_use:
            os.truncate(file, 0)
        else:
            file.unlink()
    with suppress(OSError):
        folder.rmdir()


def _new_folder() -> Path:
    stem = time.strftime("omni-run-%Y%m%d-%H%M%S")
    for attempt in count(1):
        path = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
